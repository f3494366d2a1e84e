"""The suites, their rows and the peers that each is judged against. Imports no array library."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import sweep_attention, sweep_products

Row = dict[str, Any]

FOLDER = Path(__file__).parent


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    #: The module of this package whose `make_case` builds the rows.
    builder: str
    #: One of results.UNITS.
    unit: str
    #: A row's ratio is against the fastest of these peers.
    baseline: tuple[str, ...] = ()
    baseline_title: str = ""
    device: str = "cuda"
    #: The list in the workload files, where it is not `name`.
    source: str = ""
    #: A config that is forced on Treadle in every row.
    force: str = ""
    #: Whether to run only the peers of `baseline`, not all that the builder knows.
    baseline_only: bool = False
    charted: bool = True
    #: A sweep has no list of rows: this draws them, given a seed and their number.
    draw_rows: Callable[[int, int], list[Row]] | None = None
    #: The formats of weight on which each row of the list runs. Later ones vary the first.
    formats: tuple[str, ...] = ()
    #: The suite has only those rows of its list whose m, or number of tokens, is among these.
    tokens: range | None = None
    #: Treadle's activations are rounded outside the timing, as its peer's are.
    rounds_beforehand: bool = False

    def runs(self, peer: str) -> bool:
        return not self.baseline_only or peer in self.baseline


_FA3 = (("fa3",), "FlashAttention-3")
_BEST_ATTENTION = (("cudnn", "efficient", "fa2", "fa3"), "the best of cuDNN, FA3 and torch's own")
_CUBLAS = (("cublas",), "cuBLAS")
_BEST_INT4 = (("humming", "torch"), "the best of Humming and torch")
_EAGER = (("transformers",), "transformers' torch code")
_DEEPGEMM = (("deepgemm",), "DeepGEMM")
_GROUPED_MM = (("torch",), "torch's grouped products")
_NO_DRAFTS = (("plain",), "the same model without drafts")

FEW_TOKENS = range(1, 65)
MANY_TOKENS = range(65, 2**31)

SUITES = {
    suite.name: suite
    for suite in (
        Suite("prefill", "Prefill attention", "attention", "TFLOP/s", *_FA3),
        Suite("decode", "Paged decode attention", "attention", "GB/s", *_FA3),
        Suite(
            "encoder",
            "Encoder attention with rotation",
            "encoder",
            "TFLOP/s",
            ("rope+cudnn", "rope+fa2", "rope+fa3"),
            "the best of cuDNN, FA2 and FA3",
        ),
        Suite(
            "attention-dense",
            "Attention with masks, f32 and peaked scores",
            "dense_attention",
            "TFLOP/s",
            *_BEST_ATTENTION,
        ),
        Suite(
            "attention-sweep",
            "Attention, drawn shapes",
            "dense_attention",
            "TFLOP/s",
            *_BEST_ATTENTION,
            draw_rows=sweep_attention.draw_rows,
        ),
        Suite(
            "padded",
            "Padded batches through transformers",
            "padded_models",
            "tok/s",
            ("sdpa",),
            "torch's SDPA",
        ),
        Suite("matmul-skinny", "Matrix products, 1 to 32 rows", "matmul", "GB/s", *_CUBLAS),
        Suite(
            "matmul-large",
            "Matrix products, large",
            "matmul",
            "TFLOP/s",
            *_CUBLAS,
            baseline_only=True,
        ),
        Suite(
            "matmul-shapes",
            "Matrix products, awkward shapes and layouts",
            "matmul",
            "TFLOP/s",
            *_CUBLAS,
            baseline_only=True,
            charted=False,
        ),
        Suite(
            "matmul-sweep",
            "Matrix products, drawn shapes",
            "matmul",
            "TFLOP/s",
            *_CUBLAS,
            baseline_only=True,
            draw_rows=sweep_products.draw_rows,
        ),
        Suite(
            "matmul-f32",
            "Matrix products in TF32 and exact f32",
            "matmul",
            "TFLOP/s",
            *_CUBLAS,
            baseline_only=True,
            charted=False,
        ),
        Suite(
            "int4",
            "int4 products, 1 to 64 rows",
            "quantized",
            "GB/s",
            *_BEST_INT4,
            formats=("int4",),
            tokens=FEW_TOKENS,
        ),
        Suite(
            "int4-large",
            "int4 products, large",
            "quantized",
            "TFLOP/s",
            ("humming",),
            "Humming",
            source="int4",
            baseline_only=True,
            formats=("int4",),
            tokens=MANY_TOKENS,
        ),
        Suite(
            "fp8",
            "FP8 products, 1 to 64 rows",
            "quantized",
            "GB/s",
            *_DEEPGEMM,
            formats=("fp8_block",),
            tokens=FEW_TOKENS,
        ),
        Suite(
            "fp8-large",
            "FP8 products, large",
            "quantized",
            "TFLOP/s",
            *_DEEPGEMM,
            source="fp8",
            baseline_only=True,
            formats=("fp8_block",),
            tokens=MANY_TOKENS,
            rounds_beforehand=True,
        ),
        Suite(
            "fp8-rounding",
            "The same, with Treadle rounding its activations",
            "quantized",
            "TFLOP/s",
            ("deepgemm",),
            "DeepGEMM, given them rounded",
            source="fp8",
            baseline_only=True,
            charted=False,
            formats=("fp8_block",),
            tokens=MANY_TOKENS,
        ),
        Suite(
            "formats",
            "int8, MXFP4 and NVFP4 beside int4, 1 to 16 rows",
            "quantized",
            "GB/s",
            source="int4",
            baseline_only=True,
            formats=("int4", "int8", "mxfp4", "nvfp4"),
            tokens=range(1, 17),
        ),
        Suite(
            "quantized-sweep",
            "Quantised products, drawn shapes and formats",
            "quantized",
            "TFLOP/s",
            ("cublas", "deepgemm", "humming", "torch"),
            "the best of Humming, DeepGEMM and bf16 cuBLAS",
            baseline_only=True,
            charted=False,
            draw_rows=sweep_products.draw_quantized_rows,
        ),
        Suite(
            "experts",
            "Experts, up to 256 tokens",
            "experts",
            "GB/s",
            *_GROUPED_MM,
            tokens=range(1, 257),
        ),
        Suite(
            "experts-large",
            "Experts, 4,096 tokens",
            "experts",
            "TFLOP/s",
            *_GROUPED_MM,
            source="experts",
            tokens=range(257, 2**31),
        ),
        Suite(
            "experts-skewed",
            "Experts, with half of the tokens choosing one",
            "experts",
            "TFLOP/s",
            source="experts",
            baseline_only=True,
            tokens=range(2, 2**31),
        ),
        Suite(
            "experts-quantized",
            "MXFP4 and FP8 experts, up to 32 tokens",
            "experts",
            "GB/s",
            ("read",),
            "a streaming read",
            source="experts",
            charted=False,
            formats=("mxfp4", "fp8_block"),
            tokens=range(1, 33),
        ),
        Suite(
            "prefill-shapes", "Prefill, other shapes", "attention", "TFLOP/s", baseline_only=True
        ),
        Suite("decode-shapes", "Decode, other shapes", "attention", "GB/s", baseline_only=True),
        Suite(
            "prefill-variants",
            "Prefill with sinks, biases and other head sizes",
            "attention_variants",
            "TFLOP/s",
        ),
        Suite(
            "decode-variants",
            "Decode with sinks, biases, FP8 pools, wide heads and shared prefixes",
            "attention_variants",
            "GB/s",
        ),
        Suite(
            "delta-net",
            "Gated delta rule",
            "delta_net",
            "GB/s",
            ("fla",),
            "flash-linear-attention",
            charted=False,
        ),
        Suite(
            "prefill-portable",
            "Prefill attention, portable kernel",
            "attention",
            "TFLOP/s",
            ("fa2", "fa2-unpaged"),
            "FlashAttention-2",
            source="prefill",
            force="family=portable",
            baseline_only=True,
            charted=False,
        ),
        Suite(
            "cpu-gemv",
            "CPU matrix products, 1 row",
            "matmul",
            "GB/s",
            ("read",),
            "a streaming read",
            device="cpu",
            source="cpu-matmul",
        ),
        Suite(
            "cpu-matmul",
            "CPU matrix products, 16 rows and more",
            "matmul",
            "GFLOP/s",
            ("openblas",),
            "OpenBLAS",
            device="cpu",
            baseline_only=True,
        ),
        Suite(
            "cpu-attention",
            "CPU attention",
            "attention",
            "GFLOP/s",
            ("sdpa",),
            "torch's SDPA",
            device="cpu",
        ),
        Suite(
            "cpu-variants",
            "CPU attention with sinks, biases, FP8 pools and other heads",
            "attention_variants",
            "GFLOP/s",
            *_EAGER,
            device="cpu",
            charted=False,
        ),
        Suite(
            "cpu-delta-net",
            "CPU gated delta rule",
            "delta_net",
            "GFLOP/s",
            *_EAGER,
            device="cpu",
            charted=False,
        ),
        Suite(
            "model",
            "Whole decoders",
            "generation",
            "tok/s",
            ("transformers",),
            "transformers' generate",
        ),
        Suite("model-quantized", "Quantised decoders", "generation", "tok/s", baseline_only=True),
        Suite("model-invariant", "Batch invariance", "generation", "tok/s", baseline_only=True),
        Suite("model-experts", "Mixtures of experts", "generation", "tok/s", baseline_only=True),
        Suite("model-families", "Qwen3.5 and Gemma 4", "generation", "tok/s", baseline_only=True),
        Suite("model-drafts", "Drafts", "drafts", "tok/s", *_NO_DRAFTS, charted=False),
        Suite(
            "embed",
            "Embedding 10,000 texts",
            "embedding",
            "tok/s",
            ("sentence-transformers",),
            "sentence-transformers",
        ),
        Suite(
            "cpu-model",
            "CPU generation",
            "generation",
            "tok/s",
            ("llama.cpp",),
            "llama.cpp",
            device="cpu",
        ),
        Suite(
            "cpu-drafts",
            "Drafts on the CPU",
            "drafts",
            "tok/s",
            *_NO_DRAFTS,
            device="cpu",
            charted=False,
        ),
        Suite(
            "cpu-embed",
            "CPU embedding",
            "embedding",
            "tok/s",
            ("sentence-transformers", "onnxruntime"),
            "the best of ONNX Runtime and torch",
            device="cpu",
            source="embed",
        ),
    )
}


def _phases(model: Row) -> list[Row]:
    """A decoder's row as one for each batch size of decode, and one for prefill."""
    context = model.get("context", 1)
    phases = [(f"decode-{size}", size, context, True) for size in model.get("decode_batches", [1])]
    length = model["prefill"]
    phases.append(
        (f"prefill-{length if length % 1024 else f'{length // 1024}k'}", 1, length, False)
    )
    return [
        {
            "name": f"{model['name']}/{name}",
            "model": model,
            "batch": batch,
            "context": tokens,
            "decodes": decodes,
        }
        | ({"relative_to": f"{model['relative_to']}/{name}"} if "relative_to" in model else {})
        for name, batch, tokens, decodes in phases
    ]


def _in_formats(row: Row, formats: tuple[str, ...]) -> list[Row]:
    first, *others = formats
    if not others:
        return [{**row, "format": first}]
    base = f"{row['name']}/{first}"
    return [
        {**row, "name": base, "format": first},
        *(
            {**row, "name": f"{row['name']}/{format}", "format": format, "relative_to": base}
            for format in others
        ),
    ]


def load_rows(suite: Suite, files: list[Path]) -> list[Row]:
    """The suite's rows, from the first of `files` that lists it."""
    lists = (json.loads(file.read_text()).get(suite.source or suite.name) for file in files)
    rows: list[Row] = next(filter(None, lists), [])
    if suite.name in ("cpu-gemv", "cpu-matmul"):
        return [
            {**row, "name": f"{row['name']}-{weights}", "dtype": "f32", "weights": weights}
            for weights in ("f32", "bf16")
            for row in rows
            if (row["m"] == 1) == (suite.name == "cpu-gemv")
        ]
    if suite.tokens:
        rows = [row for row in rows if row.get("m", row.get("tokens")) in suite.tokens]
    if suite.name == "experts-skewed":
        return [
            varied
            for row in rows
            for varied in (
                row,
                {
                    **row,
                    "name": f"{row['name']}/skewed",
                    "skewed": True,
                    "relative_to": row["name"],
                },
            )
        ]
    if suite.rounds_beforehand:
        rows = [{**row, "rounds_beforehand": True} for row in rows]
    if suite.formats:
        return [varied for row in rows for varied in _in_formats(row, suite.formats)]
    if suite.builder == "generation":
        return [phase for row in rows for phase in _phases(row)]
    return [row for row in rows if row.get("device", suite.device) == suite.device]


def lengths(value: list[int] | dict[str, int]) -> list[int]:
    """A row's sequence lengths, given as a list or as a count and one length."""
    return value if isinstance(value, list) else [value["length"]] * value["count"]
