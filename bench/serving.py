"""The server against the engine's own speed, on a checkpoint of random weights.

python -m bench.serving FOLDER --tokenizer SMOLLM2/tokenizer.json [--shape llama-3.1-8b]

It writes the checkpoint to FOLDER unless one is there, and prints a line of JSON for each row.
"""

import argparse
import contextlib
import json
import math
import random
import struct
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import treadle

from bench.load import Body, make_bodies, measure

#: Layers, and the sizes of the hidden state, the MLP, the heads and the K/V heads.
SHAPES = {"llama-3.1-8b": (32, 4096, 14336, 32, 8), "tiny": (2, 128, 256, 4, 2)}
VOCABULARY = 128256
#: A prime, so that rows differ although the values repeat.
DISTINCT_WEIGHTS = 16_777_213
BF16_ONE = 0x3F80


def extended_tokenizer(path: Path) -> Any:
    """Adds merges of the tokenizer's own words, up to the vocabulary's size."""
    tokenizer = json.loads(path.read_text(encoding="utf-8"))
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    words = [word for word in vocabulary if word.isalpha() and len(word) <= 6]
    endings = [word for word in words if word.isascii() and len(word) <= 3]
    draw = random.Random(0)
    while len(vocabulary) < VOCABULARY:
        pair = [draw.choice(words), draw.choice(endings)]
        if "".join(pair) not in vocabulary:
            vocabulary["".join(pair)] = len(vocabulary)
            merges.append(" ".join(pair) if isinstance(merges[0], str) else pair)
    return tokenizer


def write_weights(path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    header: dict[str, Any] = {}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    rng = np.random.default_rng(0)
    values = (0.02 * rng.standard_normal(DISTINCT_WEIGHTS, np.float32)).view(np.uint16)[1::2]
    twice = np.tile(values, 2)
    data = np.memmap(path, np.uint16, "r+", 8 + len(text), (end // 2,))

    def fill(name: str, shift: int) -> None:
        first, last = (offset // 2 for offset in header[name]["data_offsets"])
        for start in range(first, last, DISTINCT_WEIGHTS):
            part = data[start : min(start + DISTINCT_WEIGHTS, last)]
            part[:] = BF16_ONE if len(shapes[name]) == 1 else twice[shift : shift + len(part)]

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, shapes, rng.integers(DISTINCT_WEIGHTS, size=len(shapes))))


def write_checkpoint(folder: Path, shape: str, tokenizer: Path) -> None:
    layers, hidden, mlp, heads, kv_heads = SHAPES[shape]
    kv_size = hidden // heads * kv_heads
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv_size, hidden),
        "self_attn.v_proj": (kv_size, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    shapes = {f"model.layers.{i}.{name}": layer[name] for i in range(layers) for name in layer}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, hidden))
    shapes["model.norm"] = (hidden,)
    folder.mkdir(parents=True, exist_ok=True)
    write_weights(folder / "model.safetensors", {f"{name}.weight": shapes[name] for name in shapes})
    (folder / "tokenizer.json").write_text(json.dumps(extended_tokenizer(tokenizer)))
    config = {
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 8192,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config))


def engine_rates(folder: Path, options: dict[str, Any], loads: list[list[Body]]) -> list[float]:
    """Tokens a second for the same prompts, without HTTP and without schemas."""
    model = treadle.Model(folder, **options)
    model.warm_up()
    rates = []
    for bodies in loads:
        start = time.perf_counter()
        settings: Any = {"max_tokens": bodies[0]["max_tokens"], "ignore_end_tokens": True}
        running = [model.submit(body["prompt"], temperature=0, **settings) for body in bodies]
        tokens = sum(len(generation.result().tokens) for generation in running)
        rates.append(tokens / (time.perf_counter() - start))
    return rates


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[str]:
    with subprocess.Popen([*command, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            notes = ""
            for line in server.stderr or []:
                if line.startswith("Listening on"):
                    yield line.split()[-1]
                    return
                notes += line
            raise RuntimeError(notes)
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", type=Path, required=True, help="SmolLM2's tokenizer.json")
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--command", default="build/test/treadle")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--quantize")
    parser.add_argument("--cache-dtype")
    parser.add_argument("--max-batch", type=int)
    parser.add_argument("--streams", type=int, default=512)
    parser.add_argument("--schema-streams", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=256, help="of each prompt, and each answer")
    given = parser.parse_args()
    if not (given.folder / "config.json").exists():
        write_checkpoint(given.folder, given.shape, given.tokenizer)

    names = ["device", "quantize", "cache_dtype", "max_batch"]
    options = {name: value for name in names if (value := getattr(given, name))}
    loads = {
        "streams": make_bodies(given.streams, given.tokens, given.tokens, False, 1000),
        "schemas": make_bodies(given.schema_streams, given.tokens, given.tokens, True, 2000),
    }
    # This also fills the caches of kernels and files.
    own_rates = engine_rates(given.folder, options, list(loads.values()))

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    start = time.perf_counter()
    with serving([given.command, "serve", str(given.folder), *flags]) as url:
        measure(url, make_bodies(1, 16, 1, False, 0), 1)
        print(json.dumps({"row": "first answer", "seconds": time.perf_counter() - start}))
        # A model's first constraint also arranges its vocabulary.
        measure(url, make_bodies(1, 16, 4, True, 1), 1)
        for (row, bodies), own in zip(loads.items(), own_rates, strict=True):
            result = measure(url, bodies, len(bodies))
            share = result["tokens_per_second"] / own
            print(
                json.dumps({"row": row, "engine_tokens_per_second": own, "share": share} | result)
            )


if __name__ == "__main__":
    main()
