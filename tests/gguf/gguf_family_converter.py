"""Writes the models of gguf_families.py as GGUF files. compare_with_converter.py has llama.cpp's
own converter do the same."""

import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf_converter import Config, Writer, encode, read_tensors, stack_experts, write_tiny_tokenizer

Tensors = Iterator[tuple[str, np.ndarray]]
ARCHITECTURES = {
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "deepseek_v3": "deepseek2",
    "modernbert": "modern-bert",
    "nomic_bert": "nomic-bert",
    "distilbert": "bert",
}
#: Each key, and the keys of a config of which it takes the first that is there.
COPIED = {
    "block_count": "num_hidden_layers n_layer n_layers",
    "context_length": "max_position_embeddings n_positions",
    "embedding_length": "hidden_size n_embd dim",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads n_head n_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon",
    "attention.sliding_window": "local_attention sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "classifier.activation": "classifier_activation",
}
RENAMED = {
    r"^distilbert\.": "",
    r"^classifier": "classifier.out_proj",
    r"dt_bias$": "dt_proj.bias",
    r"(layer_scalar|experts\.(gate_up|down)_proj)$": r"\1.weight",
    r"correction_bias$": "correction.bias",
}


def gemma4_keys(config: Config) -> dict[str, Any]:
    own = {int(index): sizes for index, sizes in config["per_layer_config"].items()}
    layers = [config | own.get(index, {}) for index in range(config["num_hidden_layers"])]
    width, shared = config["intermediate_size"], config["num_kv_shared_layers"]
    return {
        "attention.sliding_window_pattern": ["sliding" in kind for kind in config["layer_types"]],
        "attention.head_count_kv": [layer["num_key_value_heads"] for layer in layers],
        "attention.key_length": layers[-1]["head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "feed_forward_length": [width] * (len(layers) - shared) + [2 * width] * shared,
    }


def keys_of(config: Config, architecture: str) -> dict[str, Any]:
    keys = {}
    for key, sources in COPIED.items():
        if values := [config[each] for each in sources.split() if config.get(each) is not None]:
            keys[key] = values[0]
    rope = config.get("rope_parameters", {})
    keys["rope.freq_base_swa"] = rope.get("sliding_attention", {}).get("rope_theta")
    rope = rope.get("full_attention", rope)
    keys["rope.freq_base"] = rope.get("rope_theta")
    keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope.get("rope_type") in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if "mscale_all_dim" in rope:
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"] / 10

    if "linear_key_head_dim" in config:
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["attention.recurrent_layers"] = ["linear" in kind for kind in config["layer_types"]]
        keys["rope.dimension_count"] = config["head_dim"] // 4
    elif architecture == "gemma4":
        keys |= gemma4_keys(config)
    elif architecture == "deepseek2":
        keys["rope.dimension_count"] = config["qk_rope_head_dim"]
        keys["attention.key_length_mla"] = config["qk_rope_head_dim"] + config["qk_nope_head_dim"]
        keys |= dict(expert_gating_func=2, expert_weights_norm=config["norm_topk_prob"])
    elif architecture == "phi3":
        keys["rope.dimension_count"] = 2 * len(rope["long_factor"])
        original = keys["rope.scaling.original_context_length"]
        keys["rope.scaling.attn_factor"] = math.sqrt(math.log(keys["context_length"], original))
    elif architecture == "gpt2":
        keys["feed_forward_length"] = 4 * keys["embedding_length"]
    elif architecture == "bert":
        keys["attention.layer_norm_epsilon"] = 1e-12
    elif architecture == "modern-bert":
        keys["classifier.pooling_type"] = 2
    return keys


def delta_net_tensors(name: str, values: np.ndarray, config: Config) -> Tensors:
    key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_width = key_heads * config["linear_key_head_dim"]
    if name.endswith("A_log"):
        values = -np.exp(values)
    elif "conv1d" in name:
        values = values[:, 0]
    if "qkvz" in name:
        by_head = values.reshape(key_heads, -1, values.shape[1])
        key_dim = key_width // key_heads
        parts = np.split(by_head, [key_dim, 2 * key_dim, key_dim + by_head.shape[1] // 2], axis=1)
        q, k, v, z = (part.reshape(-1, values.shape[1]) for part in parts)
        block = f"blk.{name.split('.')[2]}"
        yield f"{block}.attn_qkv.weight", np.concatenate([q, k, v])
        yield f"{block}.attn_gate.weight", z
        return
    if config["model_type"] != "qwen3_next" and ".norm." not in name:
        # The value heads take the key heads in turn.
        values = np.array(values)
        own = values.T if "out_proj" in name else values
        own = own[2 * key_width :] if "qkv" in name or "conv1d" in name else own
        heads = own.reshape(key_heads, value_heads // key_heads, -1)
        own[:] = heads.swapaxes(0, 1).copy().reshape(own.shape)
    yield name, values


def changed_tensors(name: str, values: np.ndarray, config: Config) -> Tensors:
    """A name is the checkpoint's, or GGUF's if it starts with blk."""
    family = config["model_type"]
    block = f"blk.{match[1]}" if (match := re.search(r"\.(\d+)\.", name)) else ""
    adds_one = family in ("gemma2", "gemma3_text") or "linear_key_head_dim" in config
    if "linear_attn" in name:
        yield from delta_net_tensors(name, values, config)
    elif adds_one and name.endswith("norm.weight"):
        yield name, values + 1
    elif "kv_b_proj" in name:
        by_head = values.reshape(config["num_attention_heads"], -1, values.shape[1])
        keys, rest = np.split(by_head, [config["qk_nope_head_dim"]], axis=1)
        yield f"{block}.attn_k_b.weight", keys.swapaxes(1, 2)
        yield f"{block}.attn_v_b.weight", rest
    elif name.endswith(("router.scale", "per_expert_scale")):
        yield f"{block}.ffn_{'down_exps' if 'expert' in name else 'gate_inp'}.scale", values
    else:
        yield name, values.T if family == "gpt2" and ".c_" in name else values


def tensors_of(folder: Path, config: Config, architecture: str) -> Tensors:
    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], 8)
    tensors = dict(read_tensors(folder))
    for stored, given in stack_experts(tensors, config["model_type"]):
        for name, values in changed_tensors(stored, given, config):
            for pattern, replacement in RENAMED.items():
                name = re.sub(pattern, replacement, name)
            spellings = [name, name.removeprefix("model.")]
            found = (names.get_name(each, (".weight", ".bias")) for each in spellings)
            yield name if name.startswith("blk.") else next(filter(None, found), name), values
    rope = config.get("rope_parameters", {})
    if "long_factor" in rope:
        for kind in ("long", "short"):
            yield f"rope_factors_{kind}.weight", np.float32(rope[f"{kind}_factor"])
    if architecture == "gemma4":
        pairs = np.arange(gemma4_keys(config)["attention.key_length"] // 2)
        yield "rope_freqs.weight", np.float32(np.where(pairs < len(pairs) / 4, 1, 1e30))
    for dense in folder.glob("*_Dense"):
        yield f"dense_{dense.name[0]}.weight", dict(read_tensors(dense))["linear.weight"]


def start_family(
    folder: Path,
    path: Path,
    kind: Type = Type.F32,
    encode: Callable[[np.ndarray, Type], np.ndarray] = encode,
    change: Callable[[dict[str, np.ndarray]], None] = lambda _: None,
    **changed_keys: Any,
) -> Writer:
    """`change` may edit the tensors. A changed key of None is left out."""
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    if config.get("use_bidirectional_attention"):
        architecture = "gemma-embedding"
    writer = Writer(path, architecture)
    for key, value in (keys_of(config, architecture) | changed_keys).items():
        if value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    write_tiny_tokenizer(writer, folder)
    change(tensors := dict(tensors_of(folder, config, architecture)))
    for name, values in tensors.items():
        values = np.ascontiguousarray(values)
        if values.ndim == 1 or values.shape[-1] % 32 != 0 or re.search("gate_inp|_types", name):
            writer.add_tensor(name, values)
        else:
            writer.add_tensor(name, encode(values, kind), raw_dtype=kind)
    return writer
