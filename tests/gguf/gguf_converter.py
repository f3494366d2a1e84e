"""Turns a checkpoint's folder into a GGUF file, laid out as llama.cpp's converter does it.

    python gguf_converter.py FOLDER FILE.gguf [TYPE [PRE]]

A test tool: the tensors' names and the writer are the `gguf` package's, and torch is not needed.
"""

import json
import math
import re
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "mixtral": gguf.MODEL_ARCH.LLAMA,
    "qwen2_moe": gguf.MODEL_ARCH.QWEN2MOE,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "gpt_oss": gguf.MODEL_ARCH.GPT_OSS,
    "bert": gguf.MODEL_ARCH.BERT,
    "roberta": gguf.MODEL_ARCH.BERT,
}
PAIRED = (gguf.MODEL_ARCH.LLAMA, gguf.MODEL_ARCH.GRANITE, gguf.MODEL_ARCH.GRANITE_MOE)
Config = dict[str, Any]
Writer = gguf.GGUFWriter


def read_tensors(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each floating tensor. Those in bf16 come as their bits."""
    dtypes = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
    for path in sorted(folder.glob("model*.safetensors")):
        data = np.memmap(path, np.uint8, "r")
        (length,) = struct.unpack("<Q", data[:8])
        for name, entry in json.loads(bytes(data[8 : 8 + length])).items():
            if dtype := dtypes.get(entry.get("dtype")):
                begin, end = (8 + length + offset for offset in entry["data_offsets"])
                yield name, np.asarray(data[begin:end]).view(dtype).reshape(entry["shape"])


def stack_experts(
    tensors: dict[str, np.ndarray], model_type: str
) -> Iterator[tuple[str, np.ndarray]]:
    """From the published layouts to one tensor each for all gates, all ups and all downs."""
    for name, values in tensors.items():
        layer = ".".join(name.split(".")[:3])
        gate, up, down = (f"{layer}.mlp.experts.{role}_proj" for role in ("gate", "up", "down"))
        end = ".bias" if name.endswith("bias") else ".weight"
        if ".experts.0." in name:
            names = (name.replace(".experts.0.", f".experts.{e}.") for e in range(len(tensors)))
            stack = np.stack([tensors[each] for each in names if each in tensors])
            yield name.replace(".experts.0.", ".experts."), stack
        elif "input_linear" in name:
            yield from zip((gate + end, up + end), np.split(values, 2, 1), strict=True)
        elif model_type == "gpt_oss" and ".experts." in name:
            values = values if end == ".bias" else values.swapaxes(1, 2)
            halves = {gate: values[:, ::2], up: values[:, 1::2]}
            for module, part in ({down: values} if "down" in name else halves).items():
                yield module + end, part
        elif not re.search(r"\.experts\.\d", name):
            yield name + ".weight" * name.endswith("sinks"), values


def widened(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def pair_rows(values: np.ndarray, head_dim: int) -> np.ndarray:
    """Brings together the two rows that RoPE turns as one."""
    return (
        values.reshape(-1, 2, head_dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    )


def llama3_divisors(rope: Config, head_dim: int) -> np.ndarray:
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)


def write_decoder_settings(writer: Writer, config: Config, head_dim: int) -> None:
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    kind = rope.get("rope_type", "default")
    if kind == "llama3":
        writer.add_tensor("rope_freqs.weight", llama3_divisors(rope, head_dim))
    elif kind != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
    if kind == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def write_family_settings(writer: Writer, config: Config) -> None:
    if experts := config.get("num_local_experts") or config.get("num_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(config["num_experts_per_tok"])
    if config["model_type"] == "gpt_oss":
        writer.add_sliding_window(config["sliding_window"])
    writers = {
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "shared_expert_intermediate_size": writer.add_expert_shared_feed_forward_length,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }
    for key, write in writers.items():
        if key in config:
            write(config[key])


def write_encoder_settings(writer: Writer, config: Config, folder: Path) -> None:
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_token_type_count(config["type_vocab_size"])
    if (pooling := folder / "1_Pooling/config.json").exists():
        is_first = json.loads(pooling.read_text()).get("pooling_mode_cls_token")
        writer.add_pooling_type(gguf.PoolingType.CLS if is_first else gguf.PoolingType.MEAN)


def write_tokenizer(writer: Writer, folder: Path, size: int, pre: str) -> None:
    """Byte-level BPE or WordPiece."""
    if not (folder / "tokenizer.json").exists():
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(size)
        return
    file = json.loads((folder / "tokenizer.json").read_text())
    is_word_piece = "merges" not in file["model"]
    entries = [(f"[PAD{id}]", gguf.TokenType.UNUSED) for id in range(size)]
    for text, id in file["model"]["vocab"].items():
        if is_word_piece:
            text = text[2:] if text.startswith("##") else "\u2581" + text
        entries[id] = (text, gguf.TokenType.NORMAL)
    for token in file["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        entries[token["id"]] = (token["content"], kind)
    writer.add_tokenizer_model("bert" if is_word_piece else "gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([text for text, _ in entries])
    writer.add_token_types([kind for _, kind in entries])
    gguf.SpecialVocab(folder, load_merges=not is_word_piece, n_vocab=size).add_to_gguf(writer)
    if not is_word_piece and not file["model"]["merges"]:
        writer.add_token_merges(["#version"])  # The writer takes no empty list.


def write_tiny_tokenizer(writer: Writer, folder: Path) -> None:
    """For the tests' tokenizers of single bytes, with the frame that each has."""
    config = json.loads((folder / "config.json").read_text())
    write_tokenizer(writer, folder, config["vocab_size"], "modern-bert")
    frame = json.loads((folder / "tokenizer.json").read_text())["post_processor"]["single"]
    writer.add_add_bos_token("SpecialToken" in frame[0])
    writer.add_add_eos_token("SpecialToken" in frame[-1])


def encode(values: np.ndarray, kind: Type) -> np.ndarray:
    if kind == Type.BF16 and values.dtype == np.uint16:
        return values.view(np.uint8)
    return gguf.quantize(widened(values), kind)


def start(
    folder: Path,
    path: Path,
    kind: Type | Callable[[str], Type] = Type.F32,
    pre: str = "smollm",
    encode: Callable[[np.ndarray, Type], np.ndarray] = encode,
    **options: Any,
) -> Writer:
    """A writer with the whole model, which the caller may still change. `kind` is the matrices'
    type, or a function from a matrix's name to it."""
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    head_dim = config.get("head_dim") or config["hidden_size"] // heads
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture], **options)
    writer.add_block_count(layers)
    first_position = config["pad_token_id"] + 1 if config["model_type"] == "roberta" else 0
    writer.add_context_length(config["max_position_embeddings"] - first_position)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    if architecture == gguf.MODEL_ARCH.BERT:
        write_encoder_settings(writer, config, folder)
    else:
        write_decoder_settings(writer, config, head_dim)
        write_family_settings(writer, config)
    write_tokenizer(writer, folder, config["vocab_size"], pre)

    names = gguf.get_tensor_name_map(architecture, layers)
    for stored, values in stack_experts(dict(read_tensors(folder)), config["model_type"]):
        values = np.ascontiguousarray(values)
        stored = stored.removeprefix("bert.").removeprefix("roberta.")
        if stored.startswith("pooler."):
            continue
        name = names.get_name(stored, try_suffixes=(".weight", ".bias"))
        if name == "position_embd.weight":
            values = values[first_position:]
        if architecture in PAIRED and name.split(".")[-2] in ("attn_q", "attn_k"):
            values = pair_rows(values, head_dim)
        if values.ndim == 1 or re.search(r"bias|gate_inp|position_embd|token_types", name):
            writer.add_tensor(name, widened(values))
        else:
            own = kind(name) if callable(kind) else kind
            writer.add_tensor(name, encode(values, own), raw_dtype=own)
    return writer


def finish(writer: Writer) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(folder: Path, path: Path, *arguments: Any, **options: Any) -> Path:
    finish(start(folder, path, *arguments, **options))
    return path


if __name__ == "__main__":
    folder, path, *rest = sys.argv[1:]
    convert(Path(folder), Path(path), *(Type[kind.upper()] for kind in rest[:1]), *rest[1:])
