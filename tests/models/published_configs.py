"""The settings that each family's best-known model is published with.

They hold no more than the published files do, so the defaults that those rely on are relied on
here. Left out are token ids, the keys for training and for remote code, and the towers' settings.
"""

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def _sizes(layers, hidden, heads, kv_heads, mlp, vocabulary, context):
    sizes = dict(
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        intermediate_size=mlp,
        vocab_size=vocabulary,
        max_position_embeddings=context,
    )
    return {key: value for key, value in sizes.items() if value is not None}


def _model(model_type, class_name, *groups, **keys):
    config = dict(model_type=model_type, architectures=[class_name])
    for group in (*groups, keys):
        config |= group
    return config


def _layer_types(layers, period, usual):
    return dict(layer_types=[FULL if i % period == period - 1 else usual for i in range(layers)])


_BF16 = dict(torch_dtype="bfloat16")
_LLAMA = _BF16 | dict(hidden_act="silu", tie_word_embeddings=False)
_MISTRAL = _LLAMA | dict(rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None)
_QWEN = _LLAMA | dict(rms_norm_eps=1e-6, rope_theta=1e6, use_sliding_window=False)
_QWEN3 = _QWEN | dict(attention_bias=False, head_dim=128, rope_scaling=None, sliding_window=None)
_DELTA_NET = dict(
    full_attention_interval=4,
    head_dim=256,
    linear_conv_kernel_dim=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
)
_QWEN35 = _DELTA_NET | dict(
    attention_bias=False,
    attn_output_gate=True,
    dtype="bfloat16",
    hidden_act="silu",
    mamba_ssm_dtype="float32",
    mtp_num_hidden_layers=1,
    mtp_use_dedicated_embeddings=False,
    rms_norm_eps=1e-6,
    rope_parameters=dict(
        rope_type="default",
        rope_theta=10**7,
        partial_rotary_factor=0.25,
        mrope_interleaved=True,
        mrope_section=[11, 11, 10],
    ),
)
_GEMMA = dict(
    attention_bias=False, head_dim=256, hidden_activation="gelu_pytorch_tanh", rms_norm_eps=1e-6
)
_GEMMA4 = _GEMMA | dict(
    model_type="gemma4_text",
    attention_k_eq_v=True,
    dtype="bfloat16",
    enable_moe_block=False,
    final_logit_softcapping=30.0,
    global_head_dim=512,
    hidden_size_per_layer_input=0,
    num_experts=None,
    num_kv_shared_layers=0,
    rope_parameters={
        FULL: dict(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25),
        SLIDING: dict(rope_type="default", rope_theta=1e4),
    },
    sliding_window=1024,
    tie_word_embeddings=True,
    top_k_experts=None,
    use_bidirectional_attention="vision",
    use_double_wide_mlp=False,
    vocab_size_per_layer_input=262144,
)


def _gemma4(sizes, period, **keys):
    text = _GEMMA4 | sizes | _layer_types(sizes["num_hidden_layers"], period, SLIDING) | keys
    outer = dict(dtype="bfloat16", tie_word_embeddings=True, text_config=text)
    return _model("gemma4", "Gemma4ForConditionalGeneration", outer)


def _qwen35(model_type, class_name, sizes, **keys):
    text = _QWEN35 | sizes | _layer_types(sizes["num_hidden_layers"], 4, LINEAR) | keys
    text["model_type"] = f"{model_type}_text"
    return _model(model_type, class_name, tie_word_embeddings=False, text_config=text)


def _small_qwen3(context):
    """The embedder and the reranker both claim to be causal LMs."""
    sizes = _sizes(28, 1024, 16, 8, 3072, 151669, context)
    keys = dict(max_window_layers=28, tie_word_embeddings=True)
    return _model("qwen3", "Qwen3ForCausalLM", _QWEN3, sizes, keys)


CONFIGS = {
    "Mistral-7B-v0.3": _model(
        "mistral", "MistralForCausalLM", _MISTRAL, _sizes(32, 4096, 32, 8, 14336, 32768, 32768)
    ),
    "Qwen2-7B": _model(
        "qwen2",
        "Qwen2ForCausalLM",
        _QWEN,
        _sizes(28, 3584, 28, 4, 18944, 152064, 32768),
        max_window_layers=28,
        sliding_window=131072,
    ),
    "Phi-3-mini-4k": _model(
        "phi3",
        "Phi3ForCausalLM",
        _LLAMA,
        _sizes(32, 3072, 32, 32, 8192, 32064, 4096),
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
        rope_scaling=None,
        rope_theta=1e4,
        sliding_window=2047,
    ),
    "gemma-2-2b": _model(
        "gemma2",
        "Gemma2ForCausalLM",
        _BF16 | _GEMMA,
        _sizes(26, 2304, 8, 4, 9216, 256000, 8192),
        attn_logit_softcapping=50.0,
        cache_implementation="hybrid",
        final_logit_softcapping=30.0,
        hidden_act="gelu_pytorch_tanh",
        query_pre_attn_scalar=256,
        rope_theta=1e4,
        sliding_window=4096,
    ),
    "gemma-3-4b": _model(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        _BF16,
        text_config=dict(
            model_type="gemma3_text",
            hidden_size=2560,
            intermediate_size=10240,
            num_hidden_layers=34,
            rope_scaling=dict(rope_type="linear", factor=8.0),
            sliding_window=1024,
        ),
    ),
    "gemma-4-31B": _gemma4(
        _sizes(60, 5376, 32, 16, 21504, 262144, 262144),
        6,
        expert_intermediate_size=None,
        num_global_key_value_heads=4,
    ),
    "gemma-4-26B-A4B": _gemma4(
        _sizes(30, 2816, 16, 8, 2112, 262144, 262144),
        6,
        enable_moe_block=True,
        moe_intermediate_size=704,
        num_experts=128,
        num_global_key_value_heads=2,
        top_k_experts=8,
    ),
    "gemma-4-E2B": _gemma4(
        _sizes(35, 1536, 8, 1, 6144, 262144, 131072),
        5,
        attention_k_eq_v=False,
        expert_intermediate_size=None,
        hidden_size_per_layer_input=256,
        num_global_key_value_heads=None,
        num_kv_shared_layers=20,
        sliding_window=512,
        use_bidirectional_attention=None,
        use_double_wide_mlp=True,
    ),
    "Qwen3.5-9B": _qwen35(
        "qwen3_5",
        "Qwen3_5ForConditionalGeneration",
        _sizes(32, 4096, 16, 4, 12288, 248320, 262144),
        mlp_only_layers=[],
    ),
    "Qwen3.6-35B-A3B": _qwen35(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        _sizes(40, 2048, 16, 2, None, 248320, 262144),
        moe_intermediate_size=512,
        num_experts=256,
        num_experts_per_tok=8,
        partial_rotary_factor=0.25,
        shared_expert_intermediate_size=512,
        tie_word_embeddings=False,
    ),
    "Qwen3-Next-80B-A3B": _model(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        _QWEN | _DELTA_NET,
        _sizes(48, 2048, 16, 2, 5120, 151936, 262144),
        decoder_sparse_step=1,
        mlp_only_layers=[],
        moe_intermediate_size=512,
        norm_topk_prob=True,
        num_experts=512,
        num_experts_per_tok=10,
        partial_rotary_factor=0.25,
        rope_scaling=None,
        rope_theta=10**7,
        shared_expert_intermediate_size=512,
    ),
    "Mixtral-8x7B": _model(
        "mixtral",
        "MixtralForCausalLM",
        _MISTRAL,
        _sizes(32, 4096, 32, 8, 14336, 32000, 32768),
        num_experts_per_tok=2,
        num_local_experts=8,
    ),
    "Qwen1.5-MoE-A2.7B": _model(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        _QWEN,
        _sizes(24, 2048, 16, 16, 5632, 151936, 32768),
        decoder_sparse_step=1,
        max_window_layers=21,
        moe_intermediate_size=1408,
        norm_topk_prob=False,
        num_experts=60,
        num_experts_per_tok=4,
        shared_expert_intermediate_size=5632,
        sliding_window=32768,
    ),
    "Qwen3-30B-A3B": _model(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        _QWEN3,
        _sizes(48, 2048, 32, 4, 6144, 151936, 40960),
        decoder_sparse_step=1,
        max_window_layers=48,
        mlp_only_layers=[],
        moe_intermediate_size=768,
        norm_topk_prob=True,
        num_experts=128,
        num_experts_per_tok=8,
    ),
    "DeepSeek-V3": _model(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        _LLAMA,
        _sizes(61, 7168, 128, 128, 18432, 129280, 163840),
        dict(kv_lora_rank=512, q_lora_rank=1536),
        dict(qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128),
        dict(n_routed_experts=256, n_shared_experts=1, n_group=8, topk_group=4),
        dict(scoring_func="sigmoid", topk_method="noaux_tc", routed_scaling_factor=2.5),
        attention_bias=False,
        ep_size=1,
        first_k_dense_replace=3,
        moe_intermediate_size=2048,
        moe_layer_freq=1,
        norm_topk_prob=True,
        num_experts_per_tok=8,
        num_nextn_predict_layers=1,
        quantization_config=dict(
            quant_method="fp8",
            fmt="e4m3",
            activation_scheme="dynamic",
            weight_block_size=[128, 128],
        ),
        rms_norm_eps=1e-6,
        rope_scaling=dict(
            type="yarn",
            factor=40,
            original_max_position_embeddings=4096,
            beta_fast=32,
            beta_slow=1,
            mscale=1.0,
            mscale_all_dim=1.0,
        ),
        rope_theta=10000,
    ),
    "gpt-oss-20b": _model(
        "gpt_oss",
        "GptOssForCausalLM",
        _sizes(24, 2880, 64, 8, 2880, 201088, 131072),
        _layer_types(24, 2, SLIDING),
        dict(num_local_experts=32, num_experts_per_tok=4, experts_per_token=4),
        attention_bias=True,
        head_dim=64,
        hidden_act="silu",
        initial_context_length=4096,
        quantization_config=dict(
            quant_method="mxfp4",
            modules_to_not_convert=[
                *(f"model.layers.*.{module}" for module in ("self_attn", "mlp.router")),
                *("model.embed_tokens", "lm_head"),
            ],
        ),
        rms_norm_eps=1e-5,
        rope_scaling=dict(
            rope_type="yarn",
            factor=32.0,
            original_max_position_embeddings=4096,
            beta_fast=32.0,
            beta_slow=1.0,
            truncate=False,
        ),
        rope_theta=150000,
        sliding_window=128,
        swiglu_limit=7.0,
        tie_word_embeddings=False,
    ),
    "Qwen3-Embedding-0.6B": _small_qwen3(32768),
    "Qwen3-Reranker-0.6B": _small_qwen3(40960),
    "embeddinggemma-300m": _model(
        "gemma3_text",
        "Gemma3TextModel",
        _GEMMA,
        _sizes(24, 768, 3, 1, 1152, 262144, 2048),
        _layer_types(24, 6, SLIDING),
        dict(rope_theta=1e6, rope_local_base_freq=1e4, rope_scaling=None),
        dict(attn_logit_softcapping=None, final_logit_softcapping=None),
        _sliding_window_pattern=6,
        dtype="float32",
        query_pre_attn_scalar=256,
        sliding_window=512,
        use_bidirectional_attention=True,
    ),
    # The keys of nomic-bert-2048, with the context of its later embedder.
    "nomic-embed-text-v1.5": _model(
        "nomic_bert",
        "NomicBertModel",
        dict(n_layer=12, n_embd=768, n_head=12, n_inner=3072, vocab_size=30528, type_vocab_size=2),
        dict(n_positions=8192, max_position_embeddings=2048, max_trained_positions=2048),
        dict.fromkeys(["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "causal"], False),
        dict.fromkeys(["prenorm", "parallel_block", "use_rms_norm"], False),
        dict(rotary_emb_base=1000, rotary_emb_fraction=1.0, rotary_emb_interleaved=False),
        dict(rotary_emb_scale_base=None, rotary_scaling_factor=None),
        dict(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False),
        activation_function="swiglu",
        layer_norm_epsilon=1e-12,
        pad_vocab_size_multiple=64,
        rope_parameters=dict(rope_type="default", rope_theta=1000.0),
        torch_dtype="float32",
    ),
}


def _modules(*paths_and_classes):
    return [
        dict(idx=index, name=str(index), path=path, type=f"sentence_transformers.{name}")
        for index, (path, name) in enumerate(paths_and_classes)
    ]


def _embedder(width, mode, later_modules, prompts):
    kinds = enumerate(["Transformer", "Pooling", *later_modules])
    modes = "cls_token mean_tokens max_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
    return {
        "modules.json": _modules(
            *((f"{index}_{kind}" if index else "", f"models.{kind}") for index, kind in kinds)
        ),
        "1_Pooling/config.json": {f"pooling_mode_{each}": each == mode for each in modes.split()}
        | dict(word_embedding_dimension=width, include_prompt=True),
        "config_sentence_transformers.json": dict(
            prompts=prompts, default_prompt_name=None, similarity_fn_name="cosine"
        ),
    }


def _dense(columns, rows):
    identity = "torch.nn.modules.linear.Identity"
    return dict(in_features=columns, out_features=rows, bias=False, activation_function=identity)


_LOGITS = dict(method="forward", method_output_name="logits")
#: sentence-transformers' files, with prompts in other words. Normalize has no folder.
PIPELINES = {
    "Qwen3-Embedding-0.6B": _embedder(
        1024, "lasttoken", ["Normalize"], dict(query="Instruct: Find it\nQuery:", document="")
    ),
    "embeddinggemma-300m": _embedder(
        768,
        "mean_tokens",
        ["Dense", "Dense", "Normalize"],
        dict(query="find | ", document="text | "),
    )
    | {
        "2_Dense/config.json": _dense(768, 3072),
        "3_Dense/config.json": _dense(3072, 768),
        "sentence_bert_config.json": dict(max_seq_length=2048, do_lower_case=False),
    },
    "Qwen3-Reranker-0.6B": {
        "modules.json": _modules(
            ("", "base.modules.transformer.Transformer"),
            ("1_LogitScore", "cross_encoder.modules.logit_score.LogitScore"),
        ),
        "1_LogitScore/config.json": dict(true_token_id=9693, false_token_id=2152),
        "sentence_bert_config.json": dict(
            transformer_task="text-generation",
            modality_config=dict(text=_LOGITS, message=_LOGITS | dict(format="flat")),
            module_output_name="causal_logits",
        ),
        # No copy of this one was found. It is the least that makes the others count.
        "config_sentence_transformers.json": dict(model_type="CrossEncoder"),
    },
}
#: Made as Qwen3-Reranker's is: it picks each message by its role, and ends in empty lines.
RERANKER_TEMPLATE = (
    "".join(
        f'{{%- set {role} = messages | selectattr("role", "eq", "{role}")'
        ' | map(attribute="content") | first | default("Find it") -%}\n'
        for role in ("system", "query", "document")
    )
    + "<|begin|>{{ system }}\nQ: {{ query }}\nD: {{ document }}<|end|>\n<think>\n\n</think>\n\n\n"
)
