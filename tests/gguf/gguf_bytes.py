"""Tiny GGUF files, written byte by byte so that any field can be wrong."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

F32, F16, Q4_0, Q8_0 = 0, 1, 2, 8
BLOCK_BYTES = {F32: 128, F16: 64, Q4_0: 18, Q8_0: 34}  # Of 32 elements.
Tensor = tuple[Sequence[int], int]  # The row-major shape, and the type.


def string(text: str | bytes) -> bytes:
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def typed(value: Any) -> bytes:
    """A value after its type. Bytes are taken as they are."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, list):
        head = struct.pack("<I", 9) + typed(value[0])[:4] + struct.pack("<Q", len(value))
        return head + b"".join(typed(element)[4:] for element in value)
    if isinstance(value, str):
        return struct.pack("<I", 8) + string(value)
    number, code = {bool: (7, "?"), int: (5, "i"), float: (6, "f")}[type(value)]
    return struct.pack(f"<I{code}", number, value)


def build(keys: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
    """Keys and tensors that are None are left out. Every byte of the data is 0x21."""
    keys = {key: value for key, value in keys.items() if value is not None}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys))
    header += b"".join(string(key) + typed(value) for key, value in keys.items())
    offset = 0
    for name, (shape, kind) in tensors.items():
        header += string(name)
        header += struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind, offset)
        size = min(math.prod(shape) * BLOCK_BYTES.get(kind, 32) // 32, 1 << 16)
        offset += -(-size // 32) * 32
    return header + bytes(-len(header) % 32) + b"!" * offset


def prefixed(prefix: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def vocabulary(model: str, **others: Any) -> dict[str, Any]:
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "ab", "▁a"]
    keys = dict(model=model, tokens=tokens, token_type=[2, 3, 3, 1, 1, 1, 1, 1], bos_token_id=1)
    return prefixed("tokenizer.ggml", keys | others)


SIZES = {
    "block_count": 1,
    "context_length": 8,
    "embedding_length": 32,
    "feed_forward_length": 32,
    "attention.head_count": 2,
}
LLAMA_KEYS = {
    "general.architecture": "llama",
    **prefixed("llama", SIZES | {"attention.layer_norm_rms_epsilon": 1e-5}),
    **vocabulary("llama", scores=[0.0, 0.0, 0.0, -4.0, -4.0, -4.0, -1.0, -2.0]),
    "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}",
}
LLAMA_TENSORS: dict[str, Tensor] = {
    "rope_freqs.weight": ([8], F32),
    "token_embd.weight": ([8, 32], Q8_0),
    **{f"{name}_norm.weight": ([32], F32) for name in ("output", "blk.0.attn", "blk.0.ffn")},
    **{f"blk.0.attn_{name}.weight": ([32, 32], Q4_0) for name in ("q", "k", "v", "output")},
    **{f"blk.0.ffn_{name}.weight": ([32, 32], Q4_0) for name in ("gate", "up", "down")},
}
BERT_KEYS = {
    "general.architecture": "bert",
    **prefixed("bert", SIZES | {"attention.layer_norm_epsilon": 1e-5, "pooling_type": 2}),
    **vocabulary("bert", unknown_token_id=0, seperator_token_id=2),
}
BERT_TENSORS: dict[str, Tensor] = {
    "token_embd.weight": ([8, 32], Q4_0),
    "position_embd.weight": ([8, 32], F16),
    "token_types.weight": ([32], F32),
    "blk.0.attn_qkv.weight": ([96, 32], Q4_0),
    "blk.0.attn_qkv.bias": ([96], F16),
    **{
        f"{norm}_norm.{part}": ([32], F16)
        for norm in ("token_embd", "blk.0.attn_output", "blk.0.layer_output")
        for part in ("weight", "bias")
    },
    **{f"blk.0.{name}.weight": ([32, 32], Q4_0) for name in ("attn_output", "ffn_up", "ffn_down")},
    **{f"blk.0.{name}.bias": ([32], F16) for name in ("ffn_up", "ffn_down")},
}
HYBRID_KEYS = {
    "general.architecture": "qwen35",
    **prefixed("qwen35", SIZES | {"block_count": 2, "attention.layer_norm_rms_epsilon": 1e-5}),
    **prefixed("qwen35.ssm", dict(conv_kernel=2, state_size=16, group_count=1, inner_size=32)),
    **prefixed("qwen35", {"ssm.time_step_rank": 2, "attention.recurrent_layers": [1, 0]}),
}
HYBRID_TENSORS: dict[str, Tensor] = {
    "token_embd.weight": ([8, 32], Q8_0),
    "output_norm.weight": ([32], F32),
    **{
        f"blk.{i}.{name}_norm.weight": ([32], F32)
        for i in "01"
        for name in ("attn", "post_attention")
    },
    **{
        f"blk.{i}.ffn_{name}.weight": ([32, 32], Q4_0)
        for i in "01"
        for name in ("gate", "up", "down")
    },
    **{f"blk.{name}.weight": ([32, 32], Q4_0) for name in ("0.ssm_out", "1.attn_output")},
    **{f"blk.{name}_norm.weight": ([16], F32) for name in ("0.ssm", "1.attn_q", "1.attn_k")},
    "blk.0.attn_qkv_gate.weight": ([96, 32], Q4_0),
    "blk.0.ssm_beta_alpha.weight": ([4, 32], Q4_0),
    "blk.0.ssm_conv1d.weight": ([64, 2], F32),
    "blk.0.ssm_dt.bias": ([2], F32),
    "blk.1.attn_qkv.weight": ([128, 32], Q4_0),
    "blk.0.ssm_a": ([2], F32),
}


def seeds() -> list[bytes]:
    """For the fuzzer: between them, they use each kind of model and each kind of vocabulary."""
    rope = {"type": "yarn", "factor": 2.0, "original_context_length": 4, "yarn_beta_fast": 8.0}
    others = prefixed("llama.rope.scaling", rope) | {"general.sampling.temp": 0.5}
    others |= vocabulary("gpt2", pre="llama-bpe", merges=["a b"], suppress_tokens=[3])
    others |= {"general.alignment": 32, "split.count": 1}
    head = {"cls.weight": ([32, 32], Q4_0), "cls.bias": ([32], F16)}
    head |= {"cls.output.weight": ([32], F16), "cls.output.bias": ([1], F32)}
    return [
        build(LLAMA_KEYS, LLAMA_TENSORS),
        build(LLAMA_KEYS | others, LLAMA_TENSORS),
        build(BERT_KEYS, BERT_TENSORS),
        build(BERT_KEYS | vocabulary("t5", add_space_prefix=True), BERT_TENSORS | head),
        build(HYBRID_KEYS, HYBRID_TENSORS)[:-32] + b"\xbf" * 32,  # The rates are negative.
    ]
