"""The keywords of the operations, under the names of C++'s option structs.

An option that is left out, or is None, has its default. `Any` stands for an array.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "tanh"]
Pooling = Literal["mean", "first", "last", "max"]


class _SumOptions(TypedDict, total=False):
    #: Gives a row the same bits whatever the other rows are, and however many, on one device and
    #: build. A device that cannot promise that raises `UnsupportedError`.
    batch_invariant: bool


class MatmulOptions(_SumOptions, total=False):
    #: Receives the result. It may be float32 for 16-bit operands, and may not overlap an input.
    out: Any
    #: `[N]`, one for each column, or `[M, 1]`, one for each row.
    bias: Any
    activation: Activation | None
    alpha: float
    #: Adds this multiple of what `out` holds.
    beta: float
    #: Lets float32 operands be rounded to TF32 for tensor cores.
    tf32: bool
    #: Promises that no unfinished work writes the weights, so that reading them may start early.
    constant_weights: bool
    #: Lets the left operand be rounded where that is faster: to 8 bits with scales against
    #: quantised weights, and to bfloat16 against bfloat16 weights on a CPU.
    round_activations: bool


class MergeOptions(TypedDict, total=False):
    #: Receives the result.
    out: Any
    #: Receives the float32 log-sum-exp, with the result's shape but for its last axis.
    lse: Any


class _ScoreOptions(MergeOptions, _SumOptions, total=False):
    #: By default `d**-0.5`.
    scale: float | None
    #: float32 `[heads]`: one more logit in each row's denominator, with no value.
    sinks: Any
    #: float32 `[heads]` or `[batch, heads]`: adds `-slope * abs(distance)`, where a key's distance
    #: is its position less the query's.
    alibi_slopes: Any
    #: `[heads, 2r + 1]`: adds entry `r + distance`, or the nearest that there is.
    relative_bias: Any


class _PairOptions(TypedDict, total=False):
    #: How many leading elements of a head turn; by default all.
    rotary_dim: int | None
    #: Pair `i` is elements `2i` and `2i + 1`, instead of `i` and `i + rotary_dim/2`.
    interleaved: bool


class _ScaleOptions(TypedDict, total=False):
    #: A float8_e4m3fn pool holds value / scale: a number, or float32 `[kv_heads]`.
    k_scale: Any
    v_scale: Any


class _DecoderOptions(_ScoreOptions, total=False):
    #: No key after the diagonal that ends at the last key.
    causal: bool
    #: The keys that a query sees left and right of that diagonal; -1 is no limit.
    window: tuple[int, int] | None
    #: A scaled score s becomes `softcap * tanh(s / softcap)`.
    softcap: float | None
    #: For packed queries: int32, batch + 1 entries.
    q_starts: Any
    #: Bounds on a sequence's lengths, which help to choose a kernel.
    max_q_len: int | None
    max_kv_len: int | None


class PagedAttentionOptions(_DecoderOptions, _ScaleOptions, total=False):
    #: Boolean `[n, n]` or `[batch, n, n]`, n up to 64: which of one another a sequence's last n
    #: tokens see. Windows and biases count only the tokens that a row keeps.
    tree_mask: Any
    #: A hint that neighbours in the batch may begin with the same pages, to be read once.
    shared_prefixes: bool


class AttentionOptions(_DecoderOptions, total=False):
    #: Boolean (True keeps a key) or added. It broadcasts to `[batch, heads, q_len, kv_len]`.
    mask: Any
    kv_starts: Any


class EncoderAttentionOptions(_ScoreOptions, _PairOptions, total=False):
    theta: float | None
    ntk_factor: float
    #: In place of those two: each pair's angle for position 1.
    frequencies: Sequence[float] | None
    #: int32, batch + 1 entries. Without them all tokens are one sequence.
    starts: Any
    max_len: int | None


class NormOptions(_SumOptions, total=False):
    #: Receives the result, in any floating type. It may be `x` or `residual` itself.
    out: Any
    #: `[width]`, added last.
    bias: Any
    #: If given, `x + residual` is what is normalised.
    residual: Any
    #: Receives `x + residual`. It may be either of them.
    sum: Any
    #: By default 1e-5.
    epsilon: float


class GatherOptions(TypedDict, total=False):
    out: Any
    #: Adds the rows to `out`.
    accumulate: bool


class _StateOptions(TypedDict, total=False):
    out: Any
    #: int32, batch + 1 entries. Without them all tokens are one sequence.
    starts: Any
    #: int32 `[batch]`, distinct: each sequence's slot of the state, by default its own number.
    #: With -1 it starts from zeros, and its state is not kept.
    slots: Any


class DeltaRuleOptions(_StateOptions, _SumOptions, total=False):
    pass


class ConvolutionOptions(_StateOptions, total=False):
    #: `[channels]`.
    bias: Any
    activation: Activation | None


class RotateOptions(_PairOptions, total=False):
    #: Receives the result. It may be `x` itself.
    out: Any
    #: Multiplies the elements that turn.
    rotary_scale: float


class AppendOptions(_PairOptions, _ScaleOptions, total=False):
    #: `[tokens, heads, d]`: normalised and rotated in place, as k is on its way to the pages.
    q: Any
    #: Both, for RoPE, as `rotate` takes them.
    positions: Any
    frequencies: Any
    rotary_scale: float
    #: `[d]`: weights of an RMS norm over each head, before the rotation.
    q_norm: Any
    k_norm: Any
    #: By default 1e-6.
    epsilon: float


class PoolOptions(_SumOptions, total=False):
    out: Any
    #: By default "mean".
    pooling: Pooling
    #: Divides each result by its Euclidean length.
    normalize: bool


class SampleOptions(_SumOptions, total=False):
    """Arrays with an entry for each row, float32 unless stated. treadle/layers.h defines each."""

    #: Receive the int32 tokens, and their log-probabilities.
    out: Any
    logprobs: Any
    #: Not given, or not positive: the first of the largest logits.
    temperature: Any
    #: The filters, in the order in which they apply. `top_k` is int32.
    top_k: Any
    top_p: Any
    min_p: Any
    #: int64 and int32, needed with a temperature. Give each draw of a request another step.
    seeds: Any
    steps: Any
    #: int32, needed with a penalty: the tokens so far of all rows, packed, and rows + 1 starts.
    history: Any
    history_starts: Any
    #: int32: how many of a row's history are its prompt; and one more token of its output, or -1.
    prompt_lengths: Any
    latest: Any
    repetition_penalty: Any
    presence_penalty: Any
    frequency_penalty: Any
    #: All three or none: packed int32 ids, what to add to each one's logit, and rows + 1 starts.
    bias_tokens: Any
    bias_values: Any
    bias_starts: Any
    #: Both or neither, `[rows, k]`: receive the likeliest tokens and their log-probabilities.
    top_tokens: Any
    top_logprobs: Any
