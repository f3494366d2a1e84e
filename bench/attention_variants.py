"""Attention with sinks, biases, wide or latent heads, FP8 pools and shared prefixes.

A row with a `page_size` decodes, and any other is a dense prefill, causal unless it says not. Its
bytes are those of the keys and values as stored, and count a shared page once for each sequence.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import treadle

from bench.attention_peers import Batch
from bench.case import DTYPES, Call, Case, count_sets, int32, normal
from bench.reference import Sequence, attention_check
from bench.suites import Row, lengths

#: Spreads normal values over most of E4M3's range.
FP8_SCALE = 2.0**-6


class Scores:
    """What a row adds to its scores: as Treadle's options, and for the reference."""

    def __init__(self, row: Row, device: str) -> None:
        heads = row["query_heads"]
        self.radius = row.get("relative_radius", 0)
        self.options: dict[str, Any] = {}
        if row.get("sinks"):
            self.options["sinks"] = normal((heads,), torch.float32, device, std=4.0)
        if row.get("alibi"):
            exponents = torch.arange(1, heads + 1, device=device) * (-8 / heads)
            self.options["alibi_slopes"] = exponents.exp2()
        if self.radius:
            table = normal((heads, 2 * self.radius + 1), torch.bfloat16, device)
            self.options["relative_bias"] = table

    def sequence(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Sequence:
        is_biased = self.radius or "alibi_slopes" in self.options
        return Sequence(q, k, v, None, self.options.get("sinks"), self._bias if is_biased else None)

    def _bias(self, distances: torch.Tensor) -> torch.Tensor:
        if self.radius:
            entries = distances.clamp(-self.radius, self.radius) + self.radius
            added: torch.Tensor = self.options["relative_bias"][:, entries].float()
        else:
            added = -self.options["alibi_slopes"][:, None, None] * distances.abs()
        return added


def _page_table(row: Row, kv_lens: list[int], device: str) -> tuple[torch.Tensor, int]:
    """A shuffled table, and the number of its pages."""
    shared = row.get("shared_keys", 0) // row["page_size"]
    own_counts = [-(-length // row["page_size"]) - shared for length in kv_lens]
    pages = shared + sum(own_counts)
    common, *own = torch.split(torch.randperm(pages).int(), [shared, *own_counts])
    rows = [torch.cat([common, part]) for part in own]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device), pages


def _eager(sequence: Callable[[int, int], Sequence], count: int, sets: int) -> Call:
    """transformers' plain attention, given unpaged keys in q's type and a mask with any bias."""
    from transformers.models.gpt_oss import modeling_gpt_oss
    from transformers.models.llama import modeling_llama

    def by_head(input_set: int) -> list[torch.Tensor]:
        parts = zip(*(sequence(index, input_set)[:3] for index in range(count)), strict=True)
        return [torch.stack(part).transpose(1, 2).to(q.dtype).contiguous() for part in parts]

    q, k, _, _, sinks, bias = sequence(0, 0)
    inputs = [by_head(input_set) for input_set in range(sets)]
    distances = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    added = bias(distances) if bias else torch.zeros(1, *distances.shape)
    mask = added.masked_fill(distances > 0, -torch.inf)[None].to(q.dtype)
    layer = SimpleNamespace(
        num_key_value_groups=q.shape[1] // k.shape[1], sinks=sinks, training=False
    )
    attend: Any = (modeling_llama if sinks is None else modeling_gpt_oss).eager_attention_forward
    return lambda index: attend(layer, *inputs[index], mask, scaling=q.shape[-1] ** -0.5)[0]


def make_case(row: Row, device: str) -> Case:
    causal = row.get("causal", True)
    batch = Batch(lengths(row["q_lens"]), lengths(row["kv_lens"]), causal, device)
    count, heads, kv_heads = len(batch.q_lens), row["query_heads"], row["kv_heads"]
    head_dim: int = row["head_dim"]
    value_dim: int = row.get("value_dim", head_dim)
    is_paged, is_fp8 = "page_size" in row, row.get("pool") == "fp8"
    widths = [head_dim] if row.get("latent") else [head_dim, value_dim]
    dtype = DTYPES[row.get("dtype", "bf16")]
    key_bytes = kv_heads * sum(widths) * (1 if is_fp8 else dtype.itemsize)
    scale = FP8_SCALE if is_fp8 else 1.0
    if is_paged:
        table, pages = _page_table(row, batch.kv_lens, device)
        outer = (pages, row["page_size"])
    else:
        outer = (count, batch.max_kv_len)
    sets = count_sets(outer[0] * outer[1] * key_bytes + sum(batch.q_lens) * heads * head_dim * 2)

    q = normal((sets, count, batch.max_q_len, heads, head_dim), dtype, device)
    stored = [normal((sets, *outer, kv_heads, d), q.dtype, device, 1 / scale) for d in widths]
    if is_fp8:
        stored = [x.clamp(-448, 448).to(torch.float8_e4m3fn) for x in stored]
    k, v = stored[0], stored[-1][..., :value_dim]
    scores, kv_lens = Scores(row, device), int32(batch.kv_lens, device)

    def prefill(index: int) -> torch.Tensor:
        out: torch.Tensor = treadle.attention(
            q[index], k[index], v[index], causal=causal, **scores.options
        )
        return out

    def decode(index: int) -> torch.Tensor:
        out: torch.Tensor = treadle.paged_attention(
            q[index],
            k[index],
            v[index],
            table,
            kv_lens,
            k_scale=scale,
            v_scale=scale,
            shared_prefixes=row.get("shared_prefixes", False),
            **scores.options,
        )
        return out

    def sequence(index: int, input_set: int = 0) -> Sequence:
        def own(x: torch.Tensor) -> torch.Tensor:
            if not is_paged:
                return x[input_set, index]
            # torch cannot index FP8.
            codes = x[input_set].view(torch.uint8)[table[index].long()].view(x.dtype)
            return codes.flatten(0, 1)[: batch.kv_lens[index]].float() * scale

        return scores.sequence(q[input_set, index], own(k), own(v))

    case = Case(
        flop=batch.flop(heads, head_dim + value_dim) / 2,
        bytes=sum(batch.kv_lens) * key_bytes,
        sets=sets,
        treadle=decode if is_paged else prefill,
        check=attention_check(batch.q_lens, batch.kv_lens, sequence, causal=causal),
    )
    if device == "cpu" and batch.dense and causal:
        case.peers["transformers"] = partial(_eager, sequence, count, sets)
    return case
