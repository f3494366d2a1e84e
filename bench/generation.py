"""Whole decoders through the real engine, scheduling and sampling included."""

import json
import random
import subprocess
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import treadle
from treadle._quantized import WeightFormat

from bench.case import EngineCase, Run, WrongOutput
from bench.suites import Row

GPU_DECODE_STEPS = 64
#: transformers' steps take several times as long, and are all alike.
PEER_DECODE_STEPS = 16
HUB_NAMES = {"SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def llama_config(shape: Row) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": shape["layers"],
        "hidden_size": shape["hidden"],
        "intermediate_size": shape["mlp"],
        "num_attention_heads": shape["query_heads"],
        "num_key_value_heads": shape["kv_heads"],
        "head_dim": shape["head_dim"],
        "vocab_size": shape["vocabulary"],
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }


# `source` is a hub name, or a config's text for random weights. A model's rows follow one another.
@lru_cache(maxsize=1)
def _treadle_model(
    source: str,
    device: str,
    cache_tokens: int,
    quantize: WeightFormat | None,
    batch_invariant: bool,
) -> treadle.Model:
    options: treadle.ModelOptions = {"reuse_prefixes": False, "cache_tokens": cache_tokens}
    if batch_invariant:
        options["batch_invariant"] = True
    if quantize:
        options["quantize"] = quantize
    # The largest models leave no room for the one before them.
    _treadle_model.cache_clear()
    if source.startswith("{"):
        return treadle.Model.with_random_weights(json.loads(source), device, **options)
    return treadle.Model(source, device, **options)


@lru_cache(maxsize=1)
def _transformers_model(source: str, device: str) -> Any:
    import transformers

    auto: Any = transformers.AutoModelForCausalLM
    if not source.startswith("{"):
        return auto.from_pretrained(source, dtype=torch.float32).to(device)
    with torch.device(device):
        config = transformers.LlamaConfig.from_dict(json.loads(source))
        return auto.from_config(config, dtype=torch.bfloat16).eval()


def _check_against_transformers(model: treadle.Model, source: str, device: str) -> None:
    ids = model.tokenizer.encode("A treadle is the pedal that lifts the warp threads of a")
    tokens = model.generate(ids, max_tokens=16, temperature=0, ignore_end_tokens=True).tokens
    with torch.no_grad():
        inputs = torch.tensor([ids + tokens[:-1]], device=device)
        logits = _transformers_model(source, device)(inputs).logits[0, len(ids) - 1 :]
    if (expected := logits.argmax(-1).tolist()) != tokens:
        raise WrongOutput(f"greedy tokens {tokens}, where transformers has {expected}")


def time_requests(
    model: treadle.Model, prompts: list[list[int]], steps: int, **options: Any
) -> float:
    """Seconds for a decode step of the whole batch, or with no steps for the prefill."""
    settings: Any = {"temperature": 0, "ignore_end_tokens": True} | options
    begin = time.perf_counter()
    # The last request starts last. The others outlast it, so each of its steps has the full batch.
    others = [model.submit(prompt, max_tokens=2**20, **settings) for prompt in prompts[:-1]]
    last = model.submit(prompts[-1], max_tokens=steps + 1, **settings).result()
    elapsed = time.perf_counter() - begin
    for other in others:
        other.cancel()
    if len(last.tokens) != steps + 1 or any(len(other.result().tokens) < steps for other in others):
        raise WrongOutput("a request ended early")
    return last.decode_seconds / steps if steps else elapsed


def _time_transformers(model: Any, prompts: list[list[int]], steps: int) -> float:
    times = []

    class Clock:
        """A streamer: transformers hands it the prompt, then each step's tokens, on the host."""

        def put(self, _: object) -> None:
            times.append(time.perf_counter())

        def end(self) -> None:
            pass

    inputs = torch.tensor(prompts, device=model.device)
    model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        do_sample=False,
        min_new_tokens=steps + 1,
        max_new_tokens=steps + 1,
        pad_token_id=0,
        streamer=Clock(),
    )
    return (times[-1] - times[1]) / steps if steps else times[1] - times[0]


def _time_llama_bench(row: Row, steps: int) -> float:
    command = [row["llama_bench"], "-m", row["gguf"], "-t", str(torch.get_num_threads())]
    command += [
        "-p",
        str(0 if steps else row["context"]),
        "-n",
        str(steps),
        "-r",
        "1",
        "-o",
        "json",
    ]
    (report,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return float(report["avg_ns"]) * 1e-9 / max(steps, 1)


def warmed(run: Run) -> Run:
    run()
    return run


def make_case(row: Row, device: str) -> EngineCase:
    """Takes a row as `suites.load_rows` expands it: one batch size, and prefill or decode."""
    shape = row["model"]
    is_random = "layers" in shape or "config" in shape
    if is_random:
        source = json.dumps(shape.get("config") or llama_config(shape))
        cache_tokens = 2 * max(shape["prefill"], max(shape["decode_batches"]) * shape["context"])
        cache_tokens += max(shape["decode_batches"]) * 4 * GPU_DECODE_STEPS
    else:
        source, cache_tokens = HUB_NAMES.get(shape["name"], shape["name"]), 0
    steps = shape.get("decode", GPU_DECODE_STEPS) if row["decodes"] else 0
    rng = random.Random(0)
    ids = range(10, min(shape.get("vocabulary", 10_000), 10_000))
    prompts = [rng.choices(ids, k=row["context"]) for _ in range(row["batch"])]

    def own() -> Run:
        model = _treadle_model(
            source, device, cache_tokens, shape.get("quantize"), shape.get("batch_invariant", False)
        )
        if not is_random:
            _check_against_transformers(model, source, device)
        return warmed(lambda: time_requests(model, prompts, steps))

    def transformers() -> Run:
        model = _transformers_model(source, device)
        return warmed(lambda: _time_transformers(model, prompts, min(steps, PEER_DECODE_STEPS)))

    peers: dict[str, Callable[[], Run]] = {"transformers": transformers}
    if row.get("llama_bench") and not is_random:
        peers["llama.cpp"] = lambda: warmed(lambda: _time_llama_bench(row, steps))
    return EngineCase(row["batch"] * (1 if steps else row["context"]), own, peers)
