"""Tiny models of the newer families, with only the settings that a GGUF file can hold."""

import json
import shutil
from pathlib import Path

import numpy as np
import treadle
from family_oracles import (
    DEEPSEEK,
    DELTA_NET,
    EMBEDDERS,
    FAMILIES,
    FULL,
    GEMMA3,
    QWEN_EXPERTS,
    SHARED,
    SLIDING,
    _randomize,
    config_of,
    tiny_decoder_pipelines,
)
from model_oracles import END, _save_byte_tokenizer, _save_encoder_tokenizer, _torch
from model_support import cached_folder, edit_json
from safetensors.numpy import save_file

IDS = list(range(3, 250, 3))
TEXTS = ["A loom has a treadle.", "naïve 你好, and more text than a window holds " * 2]
SIX_LAYERS = dict(num_hidden_layers=6, layer_types=[SLIDING] * 5 + [FULL], query_pre_attn_scalar=48)

DECODERS = {
    "qwen3_next": DELTA_NET | QWEN_EXPERTS | SHARED,
    "qwen3_5_text": FAMILIES["qwen3_5_text"],
    "qwen3_5_moe_text": FAMILIES["qwen3_5_moe_text"],
    "gemma2": FAMILIES["gemma2"] | dict(query_pre_attn_scalar=48),
    "gemma3_text": GEMMA3 | SIX_LAYERS,
    "gemma4_text": FAMILIES["gemma4_text"],
    "gemma4-edge": FAMILIES["gemma4-edge"] | dict(hidden_activation="gelu_pytorch_tanh"),
    "deepseek_v3": FAMILIES["deepseek_v3"] | dict(scoring_func="sigmoid"),
    "deepseek-lite": DEEPSEEK
    | dict(q_lora_rank=None, n_shared_experts=2, norm_topk_prob=False, scoring_func="sigmoid"),
    "phi3": FAMILIES["phi3"],
    "gpt2": dict(n_ctx=512, num_key_value_heads=4, layer_norm_epsilon=0.01),
    "llama-mlp-bias": FAMILIES["llama-mlp-bias"],
}
NOMIC = dict(n_positions=8192, activation_function="swiglu", rotary_emb_fraction=1.0)
NOMIC |= dict.fromkeys(["causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias"], False)
NOMIC |= dict(mlp_fc2_bias=False, rotary_emb_interleaved=False, rotary_emb_scale_base=None)
#: Those with labels rerank.
ENCODERS = {
    "modernbert": EMBEDDERS["modernbert"] | dict(norm_eps=0.01),
    "modernbert-reranker": dict(
        model_type="modernbert", num_labels=1, classifier_activation="silu", local_attention=20
    ),
    "nomic_bert": NOMIC,
    "distilbert": dict(hidden_dim=128),
    "distilbert-reranker": dict(model_type="distilbert", hidden_dim=128, num_labels=1),
    "embedding-gemma": GEMMA3
    | SIX_LAYERS
    | dict(model_type="gemma3_text", use_bidirectional_attention=True),
}
NAMES = [*DECODERS, *ENCODERS, "qwen3-embedding"]


def _add_dense_modules(folder: Path) -> None:
    rng = np.random.default_rng(0)
    paths = ["", "1_Pooling", "2_Dense", "3_Dense"]
    for path, shape in zip(paths[2:], [(96, 128), (128, 96)], strict=True):
        (folder / path).mkdir()
        weight = rng.normal(0, 0.1, shape).astype(np.float32)
        save_file({"linear.weight": weight}, folder / path / "model.safetensors")
        settings = dict(out_features=shape[0], in_features=shape[1], bias=False)
        edit_json(folder / path / "config.json", **settings, activation_function="Identity")
    (folder / paths[1]).mkdir()
    edit_json(folder / paths[1] / "config.json", pooling_mode_mean_tokens=True)
    modules = [dict(path=path, type=path[2:] or "Transformer") for path in paths]
    (folder / "modules.json").write_text(json.dumps(modules))


@cached_folder
def tiny_convertible(folder: Path, name: str) -> None:
    _torch()
    from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

    if name == "qwen3-embedding":
        shutil.copytree(tiny_decoder_pipelines() / "embedder", folder, dirs_exist_ok=True)
        return
    # The converter cuts Gemma's table to the tokenizer's size.
    usual = dict(vocab_size=END + 1, vocab_size_per_layer_input=END + 1)
    if name in DECODERS:
        model = AutoModelForCausalLM.from_config(config_of(name, DECODERS[name] | usual))
        _save_byte_tokenizer(folder, "<|begin|> $A")
    else:
        kind = AutoModelForSequenceClassification if "reranker" in name else AutoModel
        usual |= dict(pad_token_id=1, num_key_value_heads=4)
        model = kind.from_config(config_of(name, ENCODERS[name] | usual))
        _save_encoder_tokenizer(folder)
    _randomize(model)
    model.save_pretrained(folder)
    if name == "embedding-gemma":
        _add_dense_modules(folder)


def outputs(name: Path, **options: object) -> np.ndarray:
    """Logits, unit vectors or scores, whichever the model gives."""
    model = treadle.Model(name, device="cpu", dtype="f32", round_activations=False, **options)
    if model.info.kind == "generator":
        # The first ones alone are within LongRoPE's short context.
        return np.concatenate([model.logits(IDS[:30]), model.logits(IDS)])
    if model.info.kind == "reranker":
        return np.asarray(model.rerank("Which?", TEXTS))
    return np.asarray(model.embed(TEXTS, normalize=True))
