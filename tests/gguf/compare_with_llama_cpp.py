"""Checks token ids, logits and embeddings against llama.cpp's programs. See scripts/check-gguf."""

import argparse
import json
import logging
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import treadle
from gguf import GGMLQuantizationType as Type
from gguf_bytes import string, typed
from gguf_converter import convert
from huggingface_hub import hf_hub_download

sys.path.append(str(Path(__file__).parents[1] / "tokenizer"))
from tokenizer_texts import CODE, WORDS, make_texts

TYPES = "Q8_0 Q6_K Q5_K_M Q5_1 Q5_0 Q4_K_M Q4_1 Q4_0 IQ4_XS IQ4_NL Q3_K_M Q2_K"
PROMPT = (
    "A loom holds the warp threads under tension, while the weaver passes the weft between them. "
    "Pressing a treadle lifts some of the threads, and so opens the shed through which the"
)
MIXED_TEXT = "\n".join([*make_texts(300, seed=5), "the end"]).replace("\0", "")
# llama.cpp normalises Hangul, some marks and some control characters unlike the models' own
# tokenizers, which Treadle follows.
PLAIN_TEXT = "\n".join([*CODE, PROMPT, *WORDS[: WORDS.index("カタカナ")]])
RULES = Path(__file__).parents[2] / "src/engine/gguf/pre_rules.cpp"
# With f32 weights and an f32 cache, llama.cpp rounds nothing.
EXACT = ["--flash-attn", "off", "-ctk", "f32", "-ctv", "f32"]
LOGIT_TOLERANCE = 2e-3
EMBEDDING_TOLERANCE = 1e-3  # llama.cpp looks GELU up in a table of f16.


class LlamaCpp:
    def __init__(self, programs: Path, work: Path) -> None:
        self.programs, self.work = programs, work

    def run(self, program: str, *arguments: str | Path) -> str:
        result = subprocess.run([self.programs / program, *arguments], capture_output=True)
        if result.returncode != 0:
            raise RuntimeError(f"{program} failed: {result.stderr[-400:].decode(errors='replace')}")
        return result.stdout.decode(errors="replace")

    def tokenize(self, file: Path, text: str) -> list[int]:
        (self.work / "text").write_bytes(text.encode())
        options = ["--ids", "--no-escape", "--log-disable"]
        return json.loads(
            self.run("llama-tokenize", "-m", file, "-f", self.work / "text", *options)
        )

    def quantize(self, source: Path, name: str, kind: str) -> Path:
        self.run("llama-quantize", "--allow-requantize", source, self.work / name, kind)
        return self.work / name

    def last_logits(self, file: Path, *options: str) -> np.ndarray:
        saving = ["--save-logits", "--logits-output-dir", self.work, "-c", "256", "-t", "1"]
        self.run("llama-debug", "-m", file, "-p", PROMPT, *saving, *options)
        return np.fromfile(self.work / f"llamacpp-{file.stem}.bin", np.float32)


def entry(key: str, value: str) -> bytes:
    return string(f"tokenizer.ggml.{key}") + typed(value)


def check_rules(llama: LlamaCpp, file: Path) -> bool:
    """Gives Llama 3's vocabulary each rule that Treadle has."""
    names = " ".join(re.findall(r'^    \{"([^"]+)",', RULES.read_text(), re.MULTILINE)).split()
    changed, differing = llama.work / "rule.gguf", []
    # For some rules llama.cpp only approximates the model's own pattern, which shows on these.
    text = re.sub("[\u0301\u1680\u2003\u2028\u202f\u3000]", " ", MIXED_TEXT)
    names.remove("pixtral")  # Build 9222 gives it Llama 3's rule, and later ones Tekken's.
    for name in names:
        changed.write_bytes(
            file.read_bytes().replace(entry("pre", "llama-bpe"), entry("pre", name))
        )
        if treadle.Tokenizer.from_file(changed).encode(text) != llama.tokenize(changed, text):
            differing.append(name)
    print(f"{len(names)} rules; those that differ: {differing}")
    return not differing


def check_vocabulary(llama: LlamaCpp, file: Path) -> bool:
    try:
        tokenizer = treadle.Tokenizer.from_file(file)
    except treadle.UnsupportedError as error:
        print(f"{file.name}: refused: {error}")
        return True
    cases = []
    if (listed := file.with_suffix(".gguf.inp")).exists():
        separator = "\n__ggml_vocab_test__\n"
        texts = listed.read_bytes().decode().removesuffix(separator).split(separator)
        lines = file.with_suffix(".gguf.out").read_text().splitlines()
        for text, line in zip(texts, lines, strict=True):
            cases.append(
                tokenizer.encode(text, add_special_tokens=False) == [*map(int, line.split())]
            )
    content = file.read_bytes()
    is_normalised = any(entry("model", kind) in content for kind in ("bert", "t5"))
    text = PLAIN_TEXT if is_normalised else MIXED_TEXT
    expected = llama.tokenize(file, text)
    is_same = tokenizer.encode(text) == expected
    print(
        f"{file.name}: {sum(cases)} of {len(cases)} listed texts; "
        f"{len(expected)} ids of a mixed text {'are the same' if is_same else 'DIFFER'}"
    )
    return all(cases) and is_same


def divergence(reference: np.ndarray, other: np.ndarray) -> float:
    first, second = (row - np.logaddexp.reduce(row.astype(float)) for row in (reference, other))
    return float(np.sum(np.exp(first) * (first - second)))


def last_logits(file: Path, **options: Any) -> np.ndarray:
    model = treadle.Model(file, device="cpu", cache_tokens=256, **options)
    return np.asarray(model.logits(model.tokenizer.encode(PROMPT)))[-1]


def check_type(llama: LlamaCpp, source: Path, kind: str) -> bool:
    """The reference is llama.cpp on the values that it dequantises from the file."""
    file = llama.quantize(source, "model.gguf", kind)
    expected = llama.last_logits(llama.quantize(file, "exact.gguf", "F32"), *EXACT)
    llama.run("llama-gguf-split", "--split-max-tensors", "100", file, llama.work / "part")
    found = last_logits(
        min(llama.work.glob("part-00001-*")), round_activations=False, cache_dtype="f32"
    )
    error = np.abs(found - expected).max()
    print(
        f"{kind}: largest difference {error:.1e}; KL divergence with default settings "
        f"{divergence(expected, last_logits(file)):.1e}, "
        f"llama.cpp's {divergence(expected, llama.last_logits(file)):.1e}"
    )
    return error < LOGIT_TOLERANCE


def check_embedder(llama: LlamaCpp) -> bool:
    file = convert(fetch("sentence-transformers/all-MiniLM-L6-v2"), llama.work / "bert.gguf")
    options = ["--embd-output-format", "array", "-t", "1", "--flash-attn", "off"]
    expected = json.loads(llama.run("llama-embedding", "-m", file, "-p", PROMPT, *options))
    error = np.abs(np.asarray(treadle.Model(file, device="cpu").embed([PROMPT])) - expected).max()
    print(f"BERT: largest difference {error:.1e}")
    return error < EMBEDDING_TOLERANCE


def fetch(name: str) -> Path:
    treadle.Model(name, device="cpu", cache_tokens=256)
    return Path(hf_hub_download(name, "model.safetensors")).parent


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/check-gguf")
    parser.add_argument("programs", type=Path, help="the folder of llama-quantize and the others")
    parser.add_argument("vocabularies", type=Path, help="a folder of ggml-vocab-*.gguf")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a SmolLM2")
    parser.add_argument("--types", nargs="*", default=TYPES.split(), help="for llama-quantize")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as work:
        llama = LlamaCpp(arguments.programs, Path(work))
        files = sorted(arguments.vocabularies.glob("ggml-vocab-*.gguf"))
        results = [check_vocabulary(llama, file) for file in files]
        results.append(check_rules(llama, arguments.vocabularies / "ggml-vocab-llama-bpe.gguf"))
        results.append(check_embedder(llama))
        source = convert(fetch(arguments.model), llama.work / "source.gguf", Type.BF16)
        results += [check_type(llama, source, kind) for kind in arguments.types]
    print(f"{sum(results)} of {len(results)} checks passed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
