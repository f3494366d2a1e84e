"""Mixtures of experts. native/experts.cpp reads these functions' arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from treadle._dispatch import call
from treadle._operations import Array
from treadle._options import Activation
from treadle._plans import Plan
from treadle._quantized import QuantizedWeight

if TYPE_CHECKING:
    from typing_extensions import Unpack


class RouteOptions(TypedDict, total=False):
    #: Receive the results.
    ids: Any
    weights: Any
    scoring: Literal["softmax", "sigmoid"]
    #: Multiplies the weights last.
    scale: float
    #: `[experts]`: added to the scores for choosing, but not to the weights.
    selection_bias: Any
    #: The experts form `groups` runs of one size. Only the `top_groups` whose two best scores have
    #: the largest sums are chosen from.
    groups: int
    top_groups: int


class GroupedLinearOptions(TypedDict, total=False):
    #: Receives the result. It has x's dtype, or float32.
    out: Any
    #: `[groups, n]`.
    bias: Any
    #: As in `MatmulOptions`.
    round_activations: bool
    constant_weights: bool
    batch_invariant: bool


class ExpertsOptions(TypedDict, total=False):
    #: Receives the result. It has x's dtype, or float32.
    out: Any
    #: Adds the result to `out`.
    accumulate: bool
    #: By default "silu".
    activation: Activation | None
    #: `[experts, n]`.
    gate_bias: Any
    up_bias: Any
    down_bias: Any
    #: Caps the gates, and keeps the ups within it on both sides.
    limit: float | None
    #: With "silu", the activation is `g * sigmoid(swish_beta * g)`.
    swish_beta: float
    #: Added to each up, after the limit. gpt-oss sets these three to 7, 1.702 and 1.
    up_offset: float
    #: The matrices, dense or quantised, of an expert of any width that every token passes.
    shared_gate: Any
    shared_up: Any
    shared_down: Any
    #: float32 `[tokens]` or `[tokens, 1]`, whose sigmoids multiply the shared expert's result.
    shared_logits: Any
    #: As in `MatmulOptions`.
    round_activations: bool
    constant_weights: bool
    batch_invariant: bool


def route(
    logits: Array, top_k: int, renormalize: bool = True, **options: Unpack[RouteOptions]
) -> tuple[Array, Array]:
    """Each token's `top_k` experts by the softmax of `logits [tokens, experts]`, best first.

    Gives int32 ids and float32 weights, both `[tokens, top_k]`. `renormalize` divides the chosen
    scores by their sum. Ties go to the lower id. A row whose scores are not all numbers gets ids of
    -1 and weights of NaN.
    """
    arguments = {"logits": logits, "top_k": top_k, "renormalize": renormalize, **options}
    result: tuple[Array, Array] = call("route", arguments)
    return result


def experts(
    x: Array,
    gate: Array | QuantizedWeight | Sequence[Array],
    up: Array | QuantizedWeight | Sequence[Array],
    down: Array | QuantizedWeight | Sequence[Array],
    ids: Array,
    weights: Array,
    **options: Unpack[ExpertsOptions],
) -> Array:
    """`out[t] = sum_j weights[t, j] * mlp(ids[t, j], x[t])`, summed in the order of j.

    An expert's `mlp` is `down(activation(gate(x)) * up(x))`.

    `x` is `[tokens, hidden]`, `gate` and `up` are `[experts, width, hidden]`, and `down` is
    `[experts, hidden, width]`. Each may be quantised, or on the CPU a list of matrices. `ids` and
    `weights` are as `route` gives them. An id of -1 is skipped.
    """
    operands = {"x": x, "gate": gate, "up": up, "down": down, "ids": ids, "weights": weights}
    result: Array = call("experts", {**operands, **options})
    return result


def grouped_linear(
    x: Array,
    weight: Array | QuantizedWeight | Sequence[Array],
    starts: Array,
    **options: Unpack[GroupedLinearOptions],
) -> Array:
    """`x[starts[g]:starts[g + 1]] @ weight[g].T` for each group g, with int32 `starts`.

    Rows in no group are not written.
    """
    result: Array = call("grouped_linear", {"x": x, "weight": weight, "starts": starts, **options})
    return result


class RoutePlan(Plan):
    """The planned form of `route(logits, top_k, ...)`."""

    _operation = "route"
    _operands = ("logits", "top_k")


class ExpertsPlan(Plan):
    """The planned form of `experts(x, gate, up, down, ids, weights, ...)`."""

    _operation = "experts"
    _operands = ("x", "gate", "up", "down", "ids", "weights")


class GroupedLinearPlan(Plan):
    """The planned form of `grouped_linear(x, weight, starts, ...)`."""

    _operation = "grouped_linear"
    _operands = ("x", "weight", "starts")
