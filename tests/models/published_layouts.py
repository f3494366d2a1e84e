"""The names, shapes and types of the tensors that each model of published_configs.py comes with.

They owe nothing to transformers, which holds and saves some of them otherwise. A layout is a
function of the config, so that it also gives a small checkpoint. At the published sizes it must add
up to the figures of the published files.
"""

import json
import math
import re
from collections.abc import Callable
from typing import NamedTuple

from published_configs import FULL

TYPE_BYTES = dict(F32=4, BF16=2, F8_E4M3=1, U8=1)
#: What Gemma 3's config leaves to its class.
GEMMA3_DEFAULTS = dict(
    num_attention_heads=8, num_key_value_heads=4, head_dim=256, vocab_size=262208
)


class Sizes:
    """The keys of a config's text model as attributes, which are None where it has none."""

    def __init__(self, config):
        defaults = GEMMA3_DEFAULTS if config["model_type"] == "gemma3" else {}
        vars(self).update(defaults | config | config.get("text_config", {}))

    def __getattr__(self, key):
        return None


def _under(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


def _weights(**shapes):
    return {f"{module}.weight": shape for module, shape in shapes.items()}


def _numbered(prefix, count, shapes_of):
    return {
        f"{prefix}{index}.{name}": shape
        for index in range(count)
        for name, shape in shapes_of(index).items()
    }


def _mlp(c, width, names=("gate_proj", "up_proj", "down_proj")):
    shapes = [(width, c.hidden_size), (width, c.hidden_size), (c.hidden_size, width)]
    return _weights(**dict(zip(names, shapes, strict=True)))


def _attention(c, biases="", norms=False, gated=False, head_dim=None, kv_heads=None):
    size = head_dim or c.head_dim or c.hidden_size // c.num_attention_heads
    queries, keys = c.num_attention_heads * size, (kv_heads or c.num_key_value_heads) * size
    shapes = _weights(
        q_proj=(queries * (1 + gated), c.hidden_size),
        k_proj=(keys, c.hidden_size),
        v_proj=(keys, c.hidden_size),
        o_proj=(c.hidden_size, queries),
    )
    shapes |= {f"{part}_proj.bias": shapes[f"{part}_proj.weight"][:1] for part in biases}
    return _under(
        "self_attn.", shapes | (_weights(q_norm=(size,), k_norm=(size,)) if norms else {})
    )


def _norms(c, *more):
    names = ["input_layernorm", "post_attention_layernorm", *more]
    return _weights(**dict.fromkeys(names, (c.hidden_size,)))


def _dense_layer(c, **attention):
    return _norms(c) | _attention(c, **attention) | _under("mlp.", _mlp(c, c.intermediate_size))


def _decoder(c, layer, prefix="model.", has_head=True):
    table = (c.vocab_size, c.hidden_size)
    shapes = _weights(embed_tokens=table, norm=(c.hidden_size,))
    shapes |= _numbered("layers.", c.num_hidden_layers, layer)
    return _under(prefix, shapes) | (_weights(lm_head=table) if has_head else {})


def _stacked_experts(c):
    count, width = c.num_experts, c.moe_intermediate_size
    return {
        "experts.gate_up_proj": (count, 2 * width, c.hidden_size),
        "experts.down_proj": (count, c.hidden_size, width),
    }


def _qwen_experts(c, stacked=False):
    count = c.num_experts or c.n_routed_experts
    shapes = _weights(gate=(count, c.hidden_size))
    if stacked:
        shapes |= _stacked_experts(c)
    else:
        shapes |= _numbered("experts.", count, lambda _: _mlp(c, c.moe_intermediate_size))
    if c.shared_expert_intermediate_size:
        shapes |= _under("shared_expert.", _mlp(c, c.shared_expert_intermediate_size))
        shapes |= _weights(shared_expert_gate=(1, c.hidden_size))
    return _under("mlp.", shapes)


def mistral(c):
    return _decoder(c, lambda _: _dense_layer(c))


def qwen2(c):
    return _decoder(c, lambda _: _dense_layer(c, biases="qkv"))


def qwen3_reranker(c):
    return _decoder(c, lambda _: _dense_layer(c, norms=True), has_head=False)


def qwen3_embedding(c):
    return _decoder(c, lambda _: _dense_layer(c, norms=True), "", has_head=False)


def phi3(c):
    hidden, width = c.hidden_size, c.intermediate_size
    attention = _weights(qkv_proj=(3 * hidden, hidden), o_proj=(hidden, hidden))
    mlp = _weights(gate_up_proj=(2 * width, hidden), down_proj=(hidden, width))
    return _decoder(c, lambda _: _norms(c) | _under("self_attn.", attention) | _under("mlp.", mlp))


def _gemma_layer(c, **attention):
    more = _norms(c, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    return _dense_layer(c, **attention) | more


def gemma2(c):
    return _decoder(c, lambda _: _gemma_layer(c), has_head=False)


def gemma3(c):
    layer = _gemma_layer(c, norms=True)
    return _decoder(c, lambda _: layer, "language_model.model.", has_head=False)


def embedding_gemma(c):
    return _decoder(c, lambda _: _gemma_layer(c, norms=True), "", has_head=False)


def gemma4(c):
    hidden, extra = c.hidden_size, c.hidden_size_per_layer_input

    def layer(index):
        is_full = c.layer_types[index] == FULL
        own = dict(head_dim=c.global_head_dim, kv_heads=c.num_global_key_value_heads)
        shapes = _gemma_layer(c, norms=True, **own if is_full else {}) | {"layer_scalar": (1,)}
        if is_full and c.attention_k_eq_v:
            del shapes["self_attn.v_proj.weight"]
        if c.use_double_wide_mlp and index >= c.num_hidden_layers - c.num_kv_shared_layers:
            shapes |= _under("mlp.", _mlp(c, 2 * c.intermediate_size))
        if extra:
            shapes |= _norms(c, "post_per_layer_input_norm")
            shapes |= _weights(per_layer_input_gate=(extra, hidden))
            shapes |= _weights(per_layer_projection=(hidden, extra))
        if c.enable_moe_block:
            shapes |= _stacked_experts(c) | _norms(c, "pre_feedforward_layernorm_2")
            shapes |= _norms(c, "post_feedforward_layernorm_1", "post_feedforward_layernorm_2")
            router = dict(scale=(hidden,), per_expert_scale=(c.num_experts,))
            shapes |= _under("router.", router | _weights(proj=(c.num_experts, hidden)))
        return shapes

    inputs = _weights(
        embed_tokens_per_layer=(c.vocab_size_per_layer_input, extra * c.num_hidden_layers),
        per_layer_model_projection=(extra * c.num_hidden_layers, hidden),
        per_layer_projection_norm=(extra,),
    )
    prefix = "model.language_model."
    return _decoder(c, layer, prefix, has_head=False) | _under(prefix, inputs if extra else {})


def _hybrid(c, prefix, fused, feed_forward):
    hidden, heads = c.hidden_size, c.linear_num_value_heads
    values = heads * c.linear_value_head_dim
    channels = values + 2 * c.linear_num_key_heads * c.linear_key_head_dim
    rows = dict(qkvz=channels + values, ba=2 * heads)
    if not fused:
        rows = dict(qkv=channels, z=values, b=heads, a=heads)
    net = {f"in_proj_{part}.weight": (count, hidden) for part, count in rows.items()}
    net |= dict(A_log=(heads,), dt_bias=(heads,))
    net |= _weights(conv1d=(channels, 1, c.linear_conv_kernel_dim), out_proj=(hidden, values))
    net |= _weights(norm=(c.linear_value_head_dim,))
    full = _norms(c) | _attention(c, norms=True, gated=True) | feed_forward
    linear = _norms(c) | _under("linear_attn.", net) | feed_forward
    draft = _under("layers.0.", full) | _weights(fc=(hidden, 2 * hidden), norm=(hidden,))
    draft |= _weights(pre_fc_norm_embedding=(hidden,), pre_fc_norm_hidden=(hidden,))
    return _decoder(c, lambda i: full if i % 4 == 3 else linear, prefix) | _under("mtp.", draft)


def qwen3_next(c):
    return _hybrid(c, "model.", True, _qwen_experts(c))


def qwen3_5(c):
    return _hybrid(c, "model.language_model.", False, _under("mlp.", _mlp(c, c.intermediate_size)))


def qwen3_5_moe(c):
    return _hybrid(c, "model.language_model.", False, _qwen_experts(c, stacked=True))


def mixtral(c):
    expert = _mlp(c, c.intermediate_size, ("w1", "w3", "w2"))
    block = _numbered("experts.", c.num_local_experts, lambda _: expert)
    block |= _weights(gate=(c.num_local_experts, c.hidden_size))
    return _decoder(c, lambda _: _norms(c) | _attention(c) | _under("block_sparse_moe.", block))


def qwen2_moe(c):
    return _decoder(c, lambda _: _norms(c) | _attention(c, biases="qkv") | _qwen_experts(c))


def qwen3_moe(c):
    return _decoder(c, lambda _: _norms(c) | _attention(c, norms=True) | _qwen_experts(c))


def deepseek_v3(c):
    hidden, heads = c.hidden_size, c.num_attention_heads
    attention = _weights(
        q_a_proj=(c.q_lora_rank, hidden),
        q_a_layernorm=(c.q_lora_rank,),
        q_b_proj=(heads * (c.qk_nope_head_dim + c.qk_rope_head_dim), c.q_lora_rank),
        kv_a_proj_with_mqa=(c.kv_lora_rank + c.qk_rope_head_dim, hidden),
        kv_a_layernorm=(c.kv_lora_rank,),
        kv_b_proj=(heads * (c.qk_nope_head_dim + c.v_head_dim), c.kv_lora_rank),
        o_proj=(hidden, heads * c.v_head_dim),
    )
    dense = _under("mlp.", _mlp(c, c.intermediate_size))
    sparse = _qwen_experts(c) | _under("mlp.shared_experts.", _mlp(c, c.moe_intermediate_size))
    sparse["mlp.gate.e_score_correction_bias"] = (c.n_routed_experts,)

    def layer(index):
        shapes = _under("self_attn.", attention)
        shapes |= dense if index < c.first_k_dense_replace else sparse
        scales = {
            f"{name}_scale_inv": tuple(-(-size // 128) for size in shape)
            for name, shape in shapes.items()
            if "_proj" in name
        }
        return _norms(c) | shapes | scales

    table = (c.vocab_size, hidden)
    draft = layer(c.num_hidden_layers) | _norms(c, "enorm", "hnorm", "shared_head.norm")
    draft |= _weights(
        embed_tokens=table, eh_proj=(hidden, 2 * hidden), **{"shared_head.head": table}
    )
    return _decoder(c, layer) | _under(f"model.layers.{c.num_hidden_layers}.", draft)


def gpt_oss(c):
    count, hidden, width = c.num_local_experts, c.hidden_size, c.intermediate_size
    layer = _norms(c) | _attention(c, biases="qkvo") | {"self_attn.sinks": (c.num_attention_heads,)}
    layer |= {"mlp.router.weight": (count, hidden), "mlp.router.bias": (count,)}
    for stack, rows, columns in ("gate_up", 2 * width, hidden), ("down", hidden, width):
        groups = (count, rows, columns // 32)
        parts = dict(blocks=(*groups, 16), scales=groups, bias=(count, rows))
        layer |= _under(f"mlp.experts.{stack}_proj_", parts)
    return _decoder(c, lambda _: layer)


def nomic_bert(c):
    hidden = c.n_embd

    def norms(*names):
        return {f"{name}.{part}": (hidden,) for name in names for part in ("weight", "bias")}

    layer = _under("attn.", _weights(Wqkv=(3 * hidden, hidden), out_proj=(hidden, hidden)))
    mlp = _weights(fc11=(c.n_inner, hidden), fc12=(c.n_inner, hidden), fc2=(hidden, c.n_inner))
    layer |= _under("mlp.", mlp) | norms("norm1", "norm2")
    tables = _weights(
        word_embeddings=(c.vocab_size, hidden), token_type_embeddings=(c.type_vocab_size, hidden)
    )
    layers = _numbered("encoder.layers.", c.n_layer, lambda _: layer)
    return _under("embeddings.", tables) | norms("emb_ln") | layers


class Tower(NamedTuple):
    """The tensors for images and sound: one name, and how many transformers makes, of what size."""

    name: str
    tensors: int
    data_bytes: int


class Release(NamedTuple):
    shapes: Callable[[Sizes], dict[str, tuple[int, ...]]]
    #: The entries of the index, and its total_size.
    tensors: int | None = None
    data_bytes: int | None = None
    #: For a model in one file, that file's size, which depends on the names too.
    file_bytes: int | None = None
    #: By a pattern of the names, those that are not BF16.
    types: tuple[tuple[str, str], ...] = ()
    tower: Tower | None = None


_ALL_F32 = (("", "F32"),)
_QWEN_TOWER = "model.visual.merger.norm.weight"
_GEMMA4_TOWER = "model.embed_vision.embedding_projection.weight"
RELEASES = {
    "Mistral-7B-v0.3": Release(mistral, 291, 14_496_047_104),
    "Qwen2-7B": Release(qwen2, 339, 15_231_233_024),
    "Phi-3-mini-4k": Release(phi3, 195, 7_642_159_104),
    "gemma-2-2b": Release(gemma2, 288, 5_228_683_776),
    "gemma-3-4b": Release(
        gemma3,
        883,
        8_600_158_944,
        tower=Tower("multi_modal_projector.mm_soft_emb_norm.weight", 439, 839_632_608),
    ),
    "gemma-4-31B": Release(
        gemma4, 1188, 62_546_177_752, tower=Tower(_GEMMA4_TOWER, 356, 1_151_487_072)
    ),
    "gemma-4-26B-A4B": Release(
        gemma4, 1013, 51_611_872_412, tower=Tower(_GEMMA4_TOWER, 356, 1_145_588_832)
    ),
    "gemma-4-E2B": Release(
        gemma4, 2011, 10_246_357_958, tower=Tower(_GEMMA4_TOWER, 1411, 951_458_176)
    ),
    "Qwen3.5-9B": Release(
        qwen3_5,
        775,
        19_306_216_416,
        types=((r"A_log|linear_attn\.norm", "F32"),),
        tower=Tower(_QWEN_TOWER, 333, 912_020_960),
    ),
    "Qwen3.6-35B-A3B": Release(
        qwen3_5_moe, 1045, 71_903_645_408, tower=Tower(_QWEN_TOWER, 333, 893_142_496)
    ),
    "Qwen3-Next-80B-A3B": Release(qwen3_next, 75_944, 162_649_725_440),
    "Mixtral-8x7B": Release(mixtral, 995, 93_405_585_408),
    "Qwen1.5-MoE-A2.7B": Release(qwen2_moe, 4659, 28_631_568_384),
    "Qwen3-30B-A3B": Release(qwen3_moe, 18_867, 61_064_245_248),
    # Its index states another size than its files hold, which is this.
    "DeepSeek-V3": Release(
        deepseek_v3,
        91_991,
        688_574_839_360,
        types=(("_scale_inv|correction_bias", "F32"), (r"(attn|mlp)\..*_proj", "F8_E4M3")),
    ),
    "gpt-oss-20b": Release(gpt_oss, 459, 13_761_264_768, types=(("_blocks|_scales", "U8"),)),
    "Qwen3-Embedding-0.6B": Release(qwen3_embedding, file_bytes=1_191_586_416),
    "Qwen3-Reranker-0.6B": Release(qwen3_reranker, file_bytes=1_191_588_280),
    "embeddinggemma-300m": Release(embedding_gemma, file_bytes=1_211_486_072, types=_ALL_F32),
    "nomic-embed-text-v1.5": Release(nomic_bert, file_bytes=546_938_168, types=_ALL_F32),
}


def layout_of(model, config):
    """Gives name: (type, shape), without the tower."""
    release = RELEASES[model]

    def type_of(name):
        return next((kind for pattern, kind in release.types if re.search(pattern, name)), "BF16")

    return {name: (type_of(name), shape) for name, shape in release.shapes(Sizes(config)).items()}


def unread_tensors(config, layout):
    """Draft heads, and the keys and values of Gemma 4's layers that share another's."""
    c = Sizes(config)
    layers = c.num_hidden_layers or c.n_layer
    patterns = [r"^mtp\.", rf"layers\.{layers}\."]
    shared = range(layers - (c.num_kv_shared_layers or 0), layers)
    patterns += [rf"layers\.{index}\.self_attn\.[kv]_" for index in shared]
    return set(filter(re.compile("|".join(patterns)).search, layout))


def data_bytes(layout):
    return sum(TYPE_BYTES[kind] * math.prod(shape) for kind, shape in layout.values())


def file_header(layout):
    """As the safetensors library writes it, with its length in front."""
    entries, end = {"__metadata__": {"format": "pt"}}, 0
    for name in sorted(layout, key=lambda name: (-TYPE_BYTES[layout[name][0]], name)):
        kind, shape = layout[name]
        start, end = end, end + TYPE_BYTES[kind] * math.prod(shape)
        entries[name] = dict(dtype=kind, shape=shape, data_offsets=[start, end])
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
