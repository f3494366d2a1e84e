"""Tiny random checkpoints of the newer families, and what transformers computes.

Each config sets the family's own keys away from their defaults, and has windows and an original
context that the tests' prompts outgrow.
"""

import re
import shutil
from functools import partial

import numpy as np
from model_oracles import (
    BEGIN,
    CHAT_TEMPLATE,
    END,
    VOCABULARY,
    _save_byte_tokenizer,
    _save_encoder_tokenizer,
    _torch,
)
from model_support import cached, cached_folder, edit_json
from quantized_oracles import awq, fp4, fp8, gptq, method, mlx

SIZES = dict(
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    vocab_size=VOCABULARY,
    max_position_embeddings=512,
    bos_token_id=BEGIN,
    eos_token_id=END,
    pad_token_id=None,
)
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=8.0, original_max_position_embeddings=64)
QWEN_EXPERTS = dict(num_experts=6, num_experts_per_tok=3, moe_intermediate_size=128)
SHARED = dict(shared_expert_intermediate_size=64)
GRANITE = dict(
    embedding_multiplier=12.0,
    residual_multiplier=0.22,
    attention_multiplier=0.1,
    logits_scaling=6.0,
    attention_bias=True,
)
DELTA_NET = dict(
    num_hidden_layers=3,
    layer_types=[LINEAR, FULL, LINEAR],
    head_dim=64,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=16,
    linear_value_head_dim=32,
)
GEMMA = dict(head_dim=48, sliding_window=20, final_logit_softcapping=3.0)
GEMMA3 = GEMMA | dict(
    layer_types=[SLIDING, FULL],
    query_pre_attn_scalar=20,
    rope_local_base_freq=500.0,
    rope_scaling=dict(rope_type="linear", factor=8.0),
)
GEMMA4 = GEMMA | dict(global_head_dim=96, layer_types=[SLIDING, FULL])
DEEPSEEK = dict(
    model_type="deepseek_v3",
    num_key_value_heads=4,
    kv_lora_rank=64,
    qk_rope_head_dim=16,
    qk_nope_head_dim=32,
    v_head_dim=24,
    first_k_dense_replace=1,
    moe_intermediate_size=32,
    n_routed_experts=12,
    n_group=4,
    topk_group=2,
    num_experts_per_tok=3,
)

MIXTURES = {
    "mixtral": dict(num_local_experts=4, sliding_window=20, router_jitter_noise=0.5),
    "qwen2_moe": QWEN_EXPERTS | SHARED | dict(use_sliding_window=True, sliding_window=20),
    "qwen3_moe": QWEN_EXPERTS | dict(norm_topk_prob=True, head_dim=48),
    "granitemoe": GRANITE | dict(num_local_experts=6, num_experts_per_tok=3),
    "gpt_oss": dict(
        num_local_experts=5,
        num_experts_per_tok=2,
        intermediate_size=96,
        sliding_window=20,
        swiglu_limit=1.5,
        swiglu_alpha=1.2,
        rope_parameters=YARN | dict(truncate=False),
    ),
}
FAMILIES = MIXTURES | {
    "qwen3_next": DELTA_NET | QWEN_EXPERTS | SHARED | dict(mlp_only_layers=[0]),
    "qwen3_moe-sparse": QWEN_EXPERTS
    | dict(
        model_type="qwen3_moe", decoder_sparse_step=2, use_sliding_window=True, sliding_window=20
    ),
    "qwen3_5_text": DELTA_NET | dict(linear_conv_kernel_dim=3),
    "qwen3_5_moe_text": DELTA_NET | QWEN_EXPERTS | SHARED,
    "gemma2": GEMMA | dict(query_pre_attn_scalar=20, attn_logit_softcapping=2.0),
    "gemma3_text": GEMMA3,
    "gemma4_text": GEMMA4
    | dict(
        global_head_dim=512,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=5,
        top_k_experts=2,
        moe_intermediate_size=32,
    ),
    "gemma4-edge": GEMMA4
    | dict(
        model_type="gemma4_text",
        num_hidden_layers=4,
        layer_types=[SLIDING, FULL] * 2,
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
        hidden_size_per_layer_input=32,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_activation="silu",
    ),
    "deepseek_v3": DEEPSEEK
    | dict(q_lora_rank=48, rope_parameters=YARN | dict(mscale=1.0, mscale_all_dim=1.0)),
    "deepseek-lite": DEEPSEEK
    | dict(
        q_lora_rank=None,
        rope_interleave=False,
        n_shared_experts=2,
        norm_topk_prob=False,
        routed_scaling_factor=1.5,
    ),
    "phi3": dict(
        sliding_window=90,
        original_max_position_embeddings=70,
        rope_parameters=dict(
            rope_type="longrope",
            rope_theta=1e4,
            partial_rotary_factor=0.75,
            short_factor=np.linspace(1, 2, 12).tolist(),
            long_factor=np.linspace(1.5, 9, 12).tolist(),
        ),
    ),
    "granite": GRANITE | dict(mlp_bias=True),
    "gpt2": dict(n_inner=96, scale_attn_by_inverse_layer_idx=True, layer_norm_epsilon=0.01),
    "llama-mlp-bias": dict(model_type="llama", mlp_bias=True),
}
#: Each wraps the family of its name and "_text".
MULTIMODAL = ["gemma3", "gemma4", "qwen3_5", "qwen3_5_moe"]

EMBEDDERS = {
    "modernbert": dict(num_hidden_layers=4, local_attention=20, local_rope_theta=500.0),
    "modernbert-biased": dict(
        model_type="modernbert",
        norm_bias=True,
        mlp_bias=True,
        attention_bias=True,
        classifier_bias=True,
        classifier_pooling="mean",
        classifier_activation="silu",
        norm_eps=0.01,
    ),
    "mpnet": dict(max_position_embeddings=514),
    "distilbert": dict(hidden_dim=96, activation="relu"),
    "nomic_bert": {},
    "qwen3": dict(head_dim=48),
    "gemma3_text": GEMMA3 | dict(use_bidirectional_attention=True),
}


def config_of(name, settings):
    from transformers import AutoConfig

    return AutoConfig.for_model(**dict(model_type=name) | SIZES | settings)


def _randomize(model):
    """Norms, biases and scalars too, which transformers starts at one and zero."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1 and not name.endswith("bias"):
            tensor.normal_(0, tensor.shape[-1] ** -0.5)
        else:
            tensor.normal_(0 if name.endswith(("bias", "A_log")) else 1, 0.2)


@cached_folder
def tiny_family(folder, name):
    """As its family is published; and in `held`, as transformers has it in memory."""
    torch = _torch()
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(config_of(name, FAMILIES[name]))
    _randomize(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    model.save_pretrained(folder / "held", save_original_format=False)
    _save_byte_tokenizer(folder, "<|begin|> $A", chat_template=CHAT_TEMPLATE)


@cached_folder
def tiny_multimodal(folder, name):
    """The text model of tiny_family(), with a tower for images."""
    _torch()
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    text = AutoModelForCausalLM.from_pretrained(tiny_family(f"{name}_text"))
    tower = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, depth=1)
    tower |= dict(num_attention_heads=2, num_key_value_heads=2, num_heads=2, out_hidden_size=128)
    config = AutoConfig.for_model(
        name,
        text_config=text.config.to_dict(),
        vision_config=tower,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)


@cached
def eager_logits(folder, sequences, dtype="float32"):
    torch = _torch()
    from transformers import AutoModelForCausalLM

    options = dict(dtype=getattr(torch, dtype), attn_implementation="eager")
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    if model.config.model_type == "gpt_oss":
        # transformers 5.17 has the published model's numbers here, whatever the config says.
        for layer in model.model.layers:
            experts = layer.mlp.experts
            experts.alpha = getattr(model.config, "swiglu_alpha", experts.alpha)
            experts.limit = getattr(model.config, "swiglu_limit", experts.limit)
    return [model(torch.tensor([ids])).logits[0].float().numpy() for ids in sequences]


def _mxfp4_blocks(rng, shape):
    tensors, weight = fp4(rng, shape, "compressed", 32)
    blocks = tensors["weight_packed"].unflatten(1, (-1, 16))
    return {"_blocks": blocks, "_scales": tensors["weight_scale"]}, weight


def _stacked_fp8(rng, shape):
    tensors, weight = fp8(rng, shape, "block")
    return {"": tensors["weight"], "_scale_inv": tensors["weight_scale"]}, weight


FP8 = method("fp8", weight_block_size=[128, 128])
EXPERT = r"experts\.(\d|gate_up_proj$|down_proj$)"
MLX_STACKS = {
    f"model.layers.{layer}.mlp.switch_mlp.{role}_proj": dict(bits=4, group_size=64)
    for layer in range(2)
    for role in ("gate", "up", "down")
}
# The family and its subfolder, the keys of its config, its experts' packer, and their format.
QUANTIZED = {
    "awq": ("qwen3_moe", "", method("awq", bits=4, group_size=64), partial(awq, group=64), "int4"),
    "gptq": (
        "mixtral",
        "",
        method("gptq", bits=4, group_size=32, sym=False, desc_act=True),
        partial(gptq, bits=4, group=32, shuffled=True),
        "int4",
    ),
    "fp8": ("deepseek_v3", "", FP8, partial(fp8, by="block", name="weight_scale_inv"), "fp8_block"),
    "fp8-stacked": ("qwen2_moe", "held", FP8, _stacked_fp8, "fp8_block"),
    "mxfp4": ("gpt_oss", "", method("mxfp4"), _mxfp4_blocks, "mxfp4"),
    "mlx": (
        "qwen3_moe",
        "",
        {"config.json": dict(quantization=dict(bits=8, group_size=32) | MLX_STACKS)},
        partial(mlx, bits=4, group=64),
        "int4",
    ),
}


def _stack_as_mlx(tensors):
    torch = _torch()
    for name in [name for name in tensors if ".experts.0." in name]:
        names = [name.replace(".experts.0.", f".experts.{e}.") for e in range(6)]
        stack = torch.stack([tensors.pop(each) for each in names])
        tensors[name.replace(".experts.0.", ".switch_mlp.")] = stack


@cached_folder
def tiny_mlx_layout(folder, name):
    """tiny_family(), unquantised, in the layout of mlx-lm 0.32."""
    _torch()
    from safetensors.torch import load_file, save_file

    source = tiny_family(name) / "held"
    home = dict(gpt_oss="experts", gemma4_text="experts.switch_glu").get(name, "switch_mlp")
    tensors = {}
    for key, tensor in load_file(source / "model.safetensors").items():
        if stack := re.fullmatch(r"(.*)experts\.(gate_up|down)_proj(_bias)?", key):
            start, roles, is_bias = stack.groups()
            if name == "gpt_oss":
                tensor = tensor if is_bias else tensor.mT
            halves = (tensor[:, ::2], tensor[:, 1::2]) if name == "gpt_oss" else tensor.chunk(2, 1)
            parts = dict(down=tensor) if roles == "down" else dict(gate=halves[0], up=halves[1])
            for role, part in parts.items():
                tensors[f"{start}{home}.{role}_proj.{'bias' if is_bias else 'weight'}"] = part
        elif "conv1d" in key:
            tensors[key] = tensor.mT
        elif "qwen" in name and key.endswith("norm.weight") and "linear_attn" not in key:
            tensors[key] = tensor.float() + 1
        else:
            tensors[key] = tensor
    shutil.copy(source / "config.json", folder)
    save_file(
        {key: each.contiguous() for key, each in tensors.items()}, folder / "model.safetensors"
    )


@cached_folder
def quantized_experts(folder, case):
    """Fills `packed` and `dequantized`. Only the routed experts are quantised."""
    torch = _torch()
    from safetensors.torch import load_file, save_file

    family, subfolder, files, packer, _ = QUANTIZED[case]
    source = tiny_family(family) / subfolder
    rng = np.random.default_rng(0)
    packed, dequantized = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        if not re.search(EXPERT, name):
            packed[name] = dequantized[name] = tensor
        elif tensor.ndim == 2:
            parts, weight = packer(rng, tuple(tensor.shape))
            packed |= {name.replace(".weight", f".{end}"): each for end, each in parts.items()}
            dequantized[name] = torch.tensor(weight).float()
        else:
            turn = (lambda stack: stack.mT) if family == "gpt_oss" else (lambda stack: stack)
            drawn = [packer(rng, tuple(matrix.shape)) for matrix in turn(tensor)]
            for end in drawn[0][0]:
                packed[name + end] = torch.stack([parts[end] for parts, _ in drawn])
            weights = torch.tensor(np.stack([weight for _, weight in drawn]))
            dequantized[name] = turn(weights).float().contiguous()
    if case == "mlx":
        _stack_as_mlx(packed)
    for kind, tensors in dict(packed=packed, dequantized=dequantized).items():
        (folder / kind).mkdir()
        shutil.copy(source / "config.json", folder / kind)
        save_file(tensors, folder / kind / "model.safetensors")
    for name, keys in files.items():
        edit_json(folder / "packed" / name, **keys)


@cached_folder
def tiny_embedder(folder, name, scores):
    _torch()
    from transformers import AutoModel, AutoModelForSequenceClassification

    config = config_of(name, EMBEDDERS[name] | dict(num_labels=1, pad_token_id=1))
    model = (AutoModelForSequenceClassification if scores else AutoModel).from_config(config)
    _randomize(model)
    model.save_pretrained(folder)
    _save_encoder_tokenizer(folder)


@cached
def eager_pooled(folder, texts, query=None):
    """The mean of the last states, or with a query the sigmoid of the classifier."""
    torch = _torch()
    from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

    kind = AutoModelForSequenceClassification if query else AutoModel
    model = kind.from_pretrained(folder, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = []
    for text in texts:
        output = model(tokenizer([(query, text) if query else text], return_tensors="pt").input_ids)
        rows.append(output.logits[0, 0].sigmoid() if query else output[0][0].mean(0))
    return torch.stack(rows).numpy()


JUDGE_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>: {{ message.content }}\n{% endfor %}"
    "<|end|><think>\n\n</think>"
)


@cached_folder
def tiny_decoder_pipelines(folder):
    """A Qwen3 that sentence-transformers saved as `embedder`, and as `reranker`."""
    _torch()
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.cross_encoder.modules import LogitScore
    from sentence_transformers.sentence_transformer import modules
    from transformers import AutoModelForCausalLM

    source = folder / "source"
    model = AutoModelForCausalLM.from_config(config_of("qwen3", dict(tie_word_embeddings=True)))
    _randomize(model)
    model.save_pretrained(source)
    settings = dict(tokenizer_class="TokenizersBackend", pad_token="<|end|>", model_max_length=120)
    _save_byte_tokenizer(source, "$A <|end|>", **settings)
    parts = [
        modules.Transformer(str(source)),
        modules.Pooling(128, "lasttoken"),
        modules.Normalize(),
    ]
    SentenceTransformer(modules=parts, device="cpu").save(
        str(folder / "embedder"), create_model_card=False
    )
    edit_json(folder / "embedder/config.json", architectures=["Qwen3ForCausalLM"])

    _save_byte_tokenizer(source, "$A", chat_template=JUDGE_TEMPLATE, **settings)
    parts = [modules.Transformer(str(source), transformer_task="text-generation"), LogitScore(7, 9)]
    prompts = dict(prompts={"query": "Find it"}, default_prompt_name="query")
    CrossEncoder(modules=parts, device="cpu", **prompts).save(
        str(folder / "reranker"), create_model_card=False
    )
