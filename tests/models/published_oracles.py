"""Small random checkpoints in the published layouts, and what transformers computes."""

import json

import numpy as np
from family_oracles import _mxfp4_blocks
from model_oracles import BEGIN, VOCABULARY, _save_byte_tokenizer, _torch
from model_support import cached, cached_folder
from published_configs import FULL
from quantized_oracles import fp8

#: Heads keep their sizes, and so do the rotations and DeepSeek's 4.5 blocks of latent rows.
SMALL = dict(
    hidden_size=384,
    intermediate_size=128,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_global_key_value_heads=1,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=64,
    num_experts=16,
    num_local_experts=6,
    q_lora_rank=128,
    sliding_window=20,
    vocab_size=VOCABULARY,
    vocab_size_per_layer_input=VOCABULARY,
    n_embd=384,
    n_head=6,
    n_inner=128,
)
SMALL_DEEPSEEK = dict(n_routed_experts=24, moe_intermediate_size=128)
TOWER = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, depth=1, num_heads=2)
TOWER |= dict(num_attention_heads=2, num_key_value_heads=2)


def with_text_keys(config, keys):
    if "text_config" in config:
        return config | dict(text_config=config["text_config"] | keys)
    return config | keys


def with_few_layers(config):
    """Keeps a layer of each kind."""
    text = config.get("text_config", config)
    if "n_layer" in text:
        return config | dict(n_layer=2)
    types, keys = text.get("layer_types"), {}
    layers = types.index(FULL) + 1 if types else text.get("full_attention_interval", 2)
    if config["model_type"] == "gemma3":
        layers = 6
    if text.get("num_kv_shared_layers"):
        keys["num_kv_shared_layers"], layers = layers, 2 * layers
    if types:
        keys["layer_types"] = types[:layers]
    if "first_k_dense_replace" in text:
        keys["first_k_dense_replace"] = 1
    return with_text_keys(config, keys | dict(num_hidden_layers=layers))


def small_config(config):
    text = config.get("text_config", config)
    keys = {key: value for key, value in SMALL.items() if text.get(key)}
    keys["vocab_size"] = VOCABULARY
    if text.get("num_key_value_heads", 0) == text.get("num_attention_heads"):
        keys["num_key_value_heads"] = keys["num_attention_heads"]
    if config["model_type"] == "deepseek_v3":
        keys |= SMALL_DEEPSEEK
    return with_text_keys(with_few_layers(config), keys)


def _draw(layout):
    """Gives the tensors as they are stored, and with the quantised ones widened."""
    torch = _torch()
    rng = np.random.default_rng(0)
    stored, wide = {}, {}
    for name, (kind, shape) in layout.items():
        if kind == "F8_E4M3":
            parts, weight = fp8(rng, shape, "block")
            stored |= {name: parts["weight"], f"{name}_scale_inv": parts["weight_scale"]}
            wide[name] = torch.tensor(weight).float()
        elif name.endswith("_blocks"):
            stack = name.removesuffix("_blocks")
            drawn = [_mxfp4_blocks(rng, (shape[1], 32 * shape[2])) for _ in range(shape[0])]
            for end in drawn[0][0]:
                stored[stack + end] = torch.stack([parts[end] for parts, _ in drawn])
            wide[stack] = torch.tensor(np.stack([each.T for _, each in drawn])).float().contiguous()
        elif not name.endswith(("_scales", "_scale_inv")):
            tensor = torch.empty(shape)
            if len(shape) > 1:
                tensor.normal_(0, shape[-1] ** -0.5)
            else:
                tensor.normal_(0 if name.endswith(("bias", "A_log")) else 1, 0.2)
            if name.endswith("k_norm.weight"):
                # Only its norms scale Gemma 4's scores, and large scores magnify f32's rounding.
                tensor /= 8
            stored[name] = wide[name] = tensor if kind == "F32" else tensor.bfloat16()
    assert {name: tuple(each.shape) for name, each in stored.items()} == {
        name: shape for name, (_, shape) in layout.items()
    }
    return stored, wide


def _for_transformers(config):
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    if "text_config" in config:
        config["vision_config"] = TOWER
    if config["model_type"] == "nomic_bert":
        own = dict(hidden_size="n_embd", intermediate_size="n_inner", num_hidden_layers="n_layer")
        own |= dict(num_attention_heads="n_head")
        config |= {key: config[old] for key, old in own.items()}
    return with_text_keys(config, dict(pad_token_id=BEGIN))


def write_files(folder, files):
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(content if isinstance(content, str) else json.dumps(content))


@cached_folder
def small_release(folder, config, layout, unread, files):
    """Fills `published`, and for transformers `plain`, which is unquantised and lacks `unread`."""
    torch = _torch()
    from safetensors.torch import save_file

    stored, wide = _draw(layout)
    for name in unread:
        wide.pop(name, None)
    dense = {
        path.removesuffix("config.json"): torch.randn(file["out_features"], file["in_features"])
        for path, file in files.items()
        if "Dense" in path
    }
    for kind, tensors, settings in [
        ("published", stored, config),
        ("plain", wide, _for_transformers(config)),
    ]:
        write_files(folder / kind, files | {"config.json": settings})
        save_file(tensors, folder / kind / "model.safetensors")
        for path, weight in dense.items():
            save_file({"linear.weight": weight}, folder / kind / path / "model.safetensors")
        _save_byte_tokenizer(
            folder / kind,
            "$A" if "chat_template.jinja" in files else "$A <|begin|>",
            tokenizer_class="TokenizersBackend",
            pad_token="<|begin|>",
        )


@cached
def strict_logits(folder, ids):
    """Fails unless transformers finds each of its decoder's tensors, and no others."""
    torch = _torch()
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    has_tower = "vision_config" in json.loads((folder / "config.json").read_text())
    kind = AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    towers = ("vision", "visual", "multi_modal")
    assert not [name for name in report["missing_keys"] if not any(t in name for t in towers)]
    assert not report["unexpected_keys"]
    return model(torch.tensor([ids])).logits[0].numpy()


@cached
def float32_embeddings(folder, texts, prompt_name):
    _torch()
    from sentence_transformers import SentenceTransformer

    options = dict(dtype="float32", attn_implementation="eager")
    model = SentenceTransformer(str(folder), device="cpu", model_kwargs=options)
    return model.encode(texts, batch_size=1, prompt_name=prompt_name)


@cached
def float32_scores(folder, query, texts):
    _torch()
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(folder), device="cpu", model_kwargs=dict(dtype="float32"))
    return model.predict([(query, text) for text in texts], batch_size=1)
