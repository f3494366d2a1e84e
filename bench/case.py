"""What a row becomes once its inputs exist, and the check of an output."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import accumulate

import torch

#: Runs the row on the input set with the given index.
Call = Callable[[int], torch.Tensor]

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

#: The input sets of a row total at least this, so that no cache holds them.
ROTATION_BYTES = 400_000_000
MAX_SETS = 512

#: A few roundings of each type, as a share of an element's size plus its row's.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 2.0**-7, torch.bfloat16: 2.0**-6}

#: Peers round more often than Treadle does, and still deserve a time.
PEER_LENIENCY = 4.0
leniency = ContextVar("leniency", default=1.0)

#: The peer that only reads the row's bytes, and so has no output to check.
FLOOR = "read"


class WrongOutput(Exception):
    pass


@dataclass
class Case:
    flop: float
    bytes: int
    sets: int
    treadle: Call
    #: Raises WrongOutput unless given the right output for input set 0.
    check: Callable[[torch.Tensor], None]
    #: Each prepares a peer and returns its call; ImportError means that it is not installed.
    peers: dict[str, Callable[[], Call]] = field(default_factory=dict)


#: Does an engine row's work once, and gives the seconds that count.
Run = Callable[[], float]


@dataclass
class EngineCase:
    """A whole model's row. Each contender's function loads, checks and warms it up."""

    tokens: int
    treadle: Callable[[], Run]
    peers: dict[str, Callable[[], Run]]


def count_sets(set_bytes: int) -> int:
    return min(MAX_SETS, math.ceil(ROTATION_BYTES / set_bytes))


def normal(
    shape: tuple[int, ...], dtype: torch.dtype, device: str, std: float = 1.0
) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device).normal_(std=std)


def int32(values: list[int], device: str) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def starts_of(lengths: list[int]) -> list[int]:
    return [0, *accumulate(lengths)]


def relative_error(output: torch.Tensor, expected: torch.Tensor) -> float:
    """In the Euclidean norm."""
    return math.sqrt((output - expected).square().sum() / expected.square().sum())


def require_finite(output: torch.Tensor) -> None:
    bad = ~output.isfinite()
    if bad.any():
        raise WrongOutput(
            f"{int(bad.sum())} of {bad.numel()} elements are not finite, the first at "
            f"{_index(bad.flatten().byte().argmax(), bad.shape)} of {list(bad.shape)}"
        )


def require_close(output: torch.Tensor, expected: torch.Tensor) -> None:
    """Compares element by element with a float32 reference of the same shape."""
    if output.shape != expected.shape:
        raise WrongOutput(f"shape {list(output.shape)}, expected {list(expected.shape)}")
    require_finite(output)
    row_size = expected.square().mean(-1, keepdim=True).sqrt()
    excess = (output.float() - expected).abs() - leniency.get() * TOLERANCES[output.dtype] * (
        expected.abs() + row_size
    )
    bad = ~(excess <= 0)
    if bad.any():
        worst = excess.flatten().argmax()
        raise WrongOutput(
            f"{int(bad.sum())} of {bad.numel()} checked elements differ; at "
            f"{_index(worst, bad.shape)} of {list(bad.shape)} it is "
            f"{float(output.flatten()[worst]):.4g}, not {float(expected.flatten()[worst]):.4g}"
        )


def _index(flat: torch.Tensor, shape: torch.Size) -> list[int]:
    rest = int(flat)
    index = []
    for size in reversed(shape):
        rest, position = divmod(rest, size)
        index.append(position)
    return index[::-1]
