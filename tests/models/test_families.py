"""The families beyond Llama's and BERT's, with random weights, against transformers."""

import json

import numpy as np
import pytest
import treadle
from family_oracles import (
    EMBEDDERS,
    FAMILIES,
    MIXTURES,
    MULTIMODAL,
    QUANTIZED,
    eager_logits,
    eager_pooled,
    quantized_experts,
    tiny_decoder_pipelines,
    tiny_embedder,
    tiny_family,
    tiny_mlx_layout,
    tiny_multimodal,
)
from model_oracles import VOCABULARY, reference_embeddings, reference_scores
from model_support import edit_json, edit_tensors, records, run
from test_config_keys import LISTED, keys_that_transformers_reads

RERANKERS = [name for name in EMBEDDERS if "bert" in name or name == "mpnet"]
GREEDY = dict(temperature=0, ignore_end_tokens=True)
IDS = np.random.default_rng(0).integers(VOCABULARY, size=150).tolist()
TEXTS = ["a", "", 'a " pads MPNet', "naïve café 😀", "long " * 70]


def load(folder, **options):
    return treadle.Model(folder, device="cpu", round_activations=False, **options)


def assert_logits_equal(actual, expected):
    assert np.abs(actual - expected).max() <= 1e-4 * np.ptp(expected)


def tokens_of(model, prompts, count):
    return [done.tokens for done in model.generate(prompts, max_tokens=count, **GREEDY)]


@pytest.mark.parametrize("name", FAMILIES)
def test_float32_decoder_equals_transformers(name):
    folder = tiny_family(name)
    model = load(folder, max_step_tokens=50)
    prompts = [IDS[:1], IDS[5:38], IDS[:100]]
    answers = tokens_of(model, prompts, 20)
    sequences = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    references = eager_logits(folder, sequences)
    for ids, answer, expected in zip(sequences, answers, references, strict=True):
        assert_logits_equal(model.logits(ids), expected)
        assert answer == expected[-21:-1].argmax(-1).tolist()
    assert_logits_equal(load(folder / "held").logits(sequences[-1]), references[-1])
    assert treadle.Model.inspect(folder).weight_bytes == pytest.approx(
        model.info.weight_bytes, 0.05
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_bfloat16_decoder_is_as_close_as_transformers_own(name, device):
    """By the median over tokens, since rounding sends a few to other experts."""
    folder = tiny_family(name)
    model = treadle.Model(folder, device=device, dtype="bf16", cache_tokens=1024)
    [exact], [theirs] = eager_logits(folder, [IDS]), eager_logits(folder, [IDS], "bfloat16")
    bound = 2 * np.median(np.abs(theirs - exact).max(-1))
    assert np.median(np.abs(model.logits(IDS) - exact).max(-1)) <= bound

    # Decode steps take other kernels, and on a GPU three sequences are padded to four.
    ends = (80, 83, 120)
    done = model.generate([IDS[:end] for end in ends], max_tokens=20, logprobs=True, **GREEDY)
    for end, each in zip(ends, done, strict=True):
        rows = model.logits(IDS[:end] + each.tokens)[end - 1 : -1]
        logprobs = rows[np.arange(20), each.tokens] - np.logaddexp.reduce(rows, axis=-1)
        assert np.median(np.abs(each.logprobs - logprobs)) <= 2 * bound


@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_are_the_same_alone_cached_and_preempted(name):
    prompts = [IDS[:45], IDS[:33] + IDS[100:120], IDS[60:110]]
    alone = load(tiny_family(name), reuse_prefixes=False, max_batch=1)
    expected = tokens_of(alone, prompts, 50)
    tight = load(tiny_family(name), cache_tokens=224)
    assert tokens_of(tight, prompts, 50) == expected
    # These arrive together, and the cache cannot hold them all to their ends.
    copies = tight.generate(prompts[0], n=2, max_tokens=120, **GREEDY)
    assert [done.tokens for done in copies] == tokens_of(alone, prompts[:1], 120) * 2
    assert tight.stats().preemptions > 0
    roomy = load(tiny_family(name))
    assert tokens_of(roomy, prompts, 50) == expected
    again = roomy.generate(prompts, max_tokens=50, **GREEDY)
    assert [done.tokens for done in again] == expected
    assert [done.cached_tokens for done in again] == [32, 32, 32]


@pytest.mark.parametrize("name", FAMILIES)
def test_quantized_weights_and_cache_stay_close(name):
    """Families differ in how they magnify errors, which transformers' own in bf16 measures. int8
    has 1 or 2 bits fewer than bf16, and E4M3 has 4."""
    folder = tiny_family(name)
    [exact], [rounded] = eager_logits(folder, [IDS]), eager_logits(folder, [IDS], "bfloat16")
    unit = np.median(np.linalg.norm(rounded - exact, axis=-1))
    for options, bound in (dict(quantize="int8"), 4), (dict(cache_dtype="fp8"), 16):
        errors = load(folder, **options).logits(IDS) - exact
        assert unit / 100 < np.median(np.linalg.norm(errors, axis=-1)) < bound * unit


def test_a_delta_net_goes_on_from_its_snapshots():
    model = load(tiny_family("qwen3_5_text"))
    fresh = load(tiny_family("qwen3_5_text"), reuse_prefixes=False)

    def cached_tokens(prompt):
        done = model.generate(prompt, max_tokens=10, **GREEDY)
        assert done.tokens == fresh.generate(prompt, max_tokens=10, **GREEDY).tokens
        return done.cached_tokens

    answer = model.generate(IDS[:110], max_tokens=60, **GREEDY).tokens
    assert cached_tokens([*IDS[:110], *answer, 1, 2]) == 160, "the answer's last page"
    assert cached_tokens(IDS[:107] + IDS[:30]) == 96, "a next turn without the answer"
    assert cached_tokens(IDS[:70] + IDS[:50]) == 0, "no snapshot lies where this one leaves"
    assert cached_tokens(IDS[:70] + IDS[50:99]) == 64, "but that one took one"


def test_longrope_turns_the_cached_keys_again_past_the_original_context():
    folder = tiny_family("phi3")
    done = load(folder).generate(IDS[:66], max_tokens=10, logprobs=True, **GREEDY)
    ids = IDS[:66] + done.tokens
    rows = np.stack([each[-1] for each in eager_logits(folder, [ids[:n] for n in range(66, 76)])])
    np.testing.assert_allclose(
        done.logprobs, rows.max(-1) - np.logaddexp.reduce(rows, -1), atol=1e-3
    )


def test_llama_turns_a_part_of_each_head_as_phi3_does(editable):
    """transformers' Llama has no partial rotation, so its Phi-3 runs the same weights."""
    folder = editable(tiny_family("phi3"))
    rope = dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5)
    edit_json(folder / "config.json", rope_parameters=rope, sliding_window=None)
    [expected] = eager_logits.__wrapped__(folder, [IDS])

    def split(tensors):
        parts = dict(qkv_proj=dict(q_proj=128, k_proj=64, v_proj=64))
        parts |= dict(gate_up_proj=dict(gate_proj=128, up_proj=128))
        for name in [name for name in tensors if name.split(".")[-2] in parts]:
            fused, (entry, data) = name.split(".")[-2], tensors.pop(name)
            for part, rows in parts[fused].items():
                own, data = data[: rows * 256], data[rows * 256 :]
                tensors[name.replace(fused, part)] = entry | dict(shape=[rows, 128]), own

    edit_tensors(folder, split)
    edit_json(folder / "config.json", model_type="llama", architectures=["LlamaForCausalLM"])
    assert_logits_equal(load(folder).logits(IDS), expected)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_a_multimodal_checkpoint_runs_as_its_text_model(name, capfd):
    folder, text = tiny_multimodal(name), tiny_family(f"{name}_text")
    assert_logits_equal(load(folder).logits(IDS), *eager_logits(text, [IDS]))
    assert "runs on text alone" in capfd.readouterr().err


def test_a_multimodal_checkpoint_ends_at_its_text_models_end_token(editable):
    folder = editable(tiny_multimodal("qwen3_5"))
    (folder / "generation_config.json").unlink()
    [[first]] = tokens_of(load(folder), [IDS[:9]], 1)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | dict(eos_token_id=first))
    assert load(folder).generate(IDS[:9], max_tokens=2, temperature=0).finish_reason == "stop"


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text", "qwen3_next", "qwen3_5_moe_text"])
def test_mlxs_layout_gives_the_same_logits(name):
    assert_logits_equal(
        load(tiny_mlx_layout(name)).logits(IDS), load(tiny_family(name)).logits(IDS)
    )


def test_mlxs_widths_reach_a_multimodal_checkpoints_modules(editable):
    folder = editable(tiny_multimodal("qwen3_5_moe"))
    own = {"language_model.model.layers.0.mlp.gate": dict(bits=8)}
    edit_json(folder / "config.json", quantization=dict(bits=4, group_size=32) | own)
    assert treadle.Model.inspect(folder, device="cpu").quantization == "int4+int8"


@pytest.mark.parametrize("media", [dict(images=["x"]), dict(content=dict(type="image"))])
def test_an_image_outside_a_list_of_parts_is_refused(media):
    model, message = load(tiny_family("gpt_oss")), dict(role="user", content="a", images=[])
    assert model.generate([message], max_tokens=1, **GREEDY).tokens
    with pytest.raises(treadle.UnsupportedError, match="text alone"):
        model.generate([message | media])


@pytest.mark.parametrize(
    "part", [dict(type="image"), dict(image_url="x"), dict(type="input_audio")]
)
def test_a_message_with_more_than_text_is_refused(part):
    messages = [dict(role="user", content=[dict(type="text", text="an image"), part])]
    with pytest.raises(treadle.UnsupportedError, match=r"content\[1\] holds (image|audio)"):
        load(tiny_family("gemma3_text")).generate(messages)


@pytest.mark.parametrize("case", QUANTIZED)
def test_quantized_experts_give_what_their_values_do(case):
    pair = quantized_experts(case)
    model = load(pair / "packed")
    assert model.info.quantization == QUANTIZED[case][-1]
    assert_logits_equal(model.logits(IDS), *eager_logits(pair / "dequantized", [IDS]))
    assert tokens_of(model, [IDS[:9]], 8) == tokens_of(load(pair / "dequantized"), [IDS[:9]], 8)


def test_a_step_reads_only_the_chosen_experts():
    info = load(tiny_family("mixtral")).info
    assert (info.experts, info.active_experts, info.mlp_size) == (4, 2, 128)
    assert info.expert_bytes == 2 * 4 * 3 * 128 * 128 * 2
    unread = info.expert_bytes // 2 + VOCABULARY * 128 * 2
    assert info.weight_bytes_per_step == info.weight_bytes - unread
    sizes = ["--context", "8", "--decode", "2", "--prefill", "0", "--repeats", "1", "--batch", "2"]
    [bench] = records(run("bench", tiny_family("mixtral") / "config.json", *sizes, "--json"))
    assert bench["results"][0]["distinct_experts"] == 3


@pytest.mark.parametrize("name", MIXTURES)
def test_a_config_that_miscounts_its_experts_is_refused(name, editable):
    folder = editable(tiny_family(name)) / "held"
    edit_json(folder / "config.json", num_local_experts=3, num_experts=3)
    with pytest.raises(ValueError, match="calls for 3 experts"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen2_moe", dict(qkv_bias=False)),
        ("qwen2_moe", dict(layer_types=None, max_window_layers=0)),
        (
            "gemma3_text",
            dict(layer_types=None, sliding_window_pattern=1, attn_logit_softcapping=1.0),
        ),
        ("gemma3_text", dict(rope_parameters=None, rope_theta=50.0, rope_local_base_freq=9.0)),
        ("gpt_oss", dict(rope_parameters=None, layer_types=None)),
        ("gpt2", dict(activation_function="relu", scale_attn_weights=False)),
    ],
)
def test_key_is_applied(name, changes, editable):
    folder = editable(tiny_family(name))
    edit_json(
        folder / "config.json",
        drop=[key for key in changes if changes[key] is None],
        **{key: value for key, value in changes.items() if value is not None},
    )
    assert_logits_equal(load(folder).logits(IDS), *eager_logits.__wrapped__(folder, [IDS]))


def test_gpt_oss_takes_null_rope_settings_for_its_defaults(editable):
    folder = editable(tiny_family("gpt_oss"))
    edit_json(folder / "config.json", rope_parameters=None)
    assert_logits_equal(load(folder).logits(IDS), *eager_logits.__wrapped__(folder, [IDS]))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mixtral", dict(num_experts_per_tok=5)),
        ("qwen3_next", dict(linear_num_value_heads=5)),
        ("qwen3_5_text", dict(layer_types=["linear_attention"] * 3)),
        ("gemma2", dict(use_bidirectional_attention=True)),
        ("gemma4_text", dict(use_bidirectional_attention="all")),
        ("gemma4_text", dict(per_layer_config={"1": dict(intermediate_size=64)})),
        (
            "gemma4_text",
            dict(rope_parameters=dict(full_attention=dict(partial_rotary_factor=0.5))),
        ),
        ("gemma4-edge", dict(num_kv_shared_layers=3)),
        ("deepseek_v3", dict(n_group=5)),
        ("deepseek_v3", dict(scoring_func="softmax")),
        ("gpt2", dict(add_cross_attention=True)),
        ("gpt2", dict(activation_function="x")),
        ("mixtral", dict(tie_word_embeddings="x")),
    ],
)
def test_key_is_refused_by_name(name, changes, editable):
    folder = editable(tiny_family(name))
    edit_json(folder / "config.json", **changes)
    assert next(iter(changes)) in run("info", folder, status=1).stderr


@pytest.mark.parametrize("key", ["hidden_activation", "classifier_activation"])
def test_modernbert_refuses_an_unknown_activation(key, editable):
    folder = editable(tiny_embedder("modernbert", True))
    edit_json(folder / "config.json", **{key: "x"})
    assert key in run("info", folder, status=1).stderr


# Beside the keys that the families' configs set, transformers reads these sizes,
SIZES = "dim n_embd n_head n_heads n_layer n_layers n_positions qk_head_dim"
SIZES += " relative_attention_num_buckets"
# these that the tests above change,
TESTED = "activation_function qkv_bias scale_attn_weights"
# and these, which serve training, other heads, or nothing.
HARMLESS = """attn_pdrop cls_token_id decoder_bias deterministic_flash_attn dropout embd_pdrop
    embedding_dropout initializer_cutoff_factor mlp_dropout num_mtp_layers num_nextn_predict_layers
    number_of_conv_states output_router_logits qa_dropout reorder_and_upcast_attn resid_pdrop
    router_aux_loss_coef sep_token_id seq_classif_dropout sinusoidal_pos_embds
    sparse_pred_ignore_index sparse_prediction summary_activation summary_first_dropout
    summary_proj_to_labels summary_type summary_use_proj"""


@pytest.mark.parametrize("name", [*FAMILIES, *RERANKERS])
def test_every_key_that_transformers_reads_is_listed(name):
    listed = LISTED.union(
        f"{SIZES} {TESTED} {HARMLESS}".split(), *FAMILIES.values(), *EMBEDDERS.values()
    )
    folder = tiny_family(name) if name in FAMILIES else tiny_embedder(name, True)
    assert keys_that_transformers_reads(folder, name in FAMILIES) - listed == set()


def tolerance(device):
    """For values near 1: f32 on the CPU, 16 bits on a GPU."""
    return 1e-4 if device == "cpu" else 2e-2


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embedder_equals_transformers(name, device):
    folder = tiny_embedder(name, False)
    model = treadle.Model(folder, device=device, dtype="f32" if device == "cpu" else "f16")
    expected = np.tile(eager_pooled(folder, TEXTS), (8, 1))
    np.testing.assert_allclose(model.embed(TEXTS * 8), expected, atol=tolerance(device))


@pytest.mark.parametrize("name", RERANKERS)
def test_reranker_equals_transformers(name, device):
    folder, texts = tiny_embedder(name, True), [text for text in TEXTS if text]
    actual = treadle.Model(folder, device=device).rerank("what is it?", texts)
    expected = eager_pooled(folder, texts, "what is it?")
    np.testing.assert_allclose(actual, expected, atol=tolerance(device) / 10)


@pytest.mark.filterwarnings("ignore:.*were cut to")
def test_decoders_embed_and_rerank_as_in_sentence_transformers(capfd):
    embedder, reranker = (tiny_decoder_pipelines() / kind for kind in ("embedder", "reranker"))
    expected = reference_embeddings(embedder, TEXTS)
    np.testing.assert_allclose(load(embedder).embed(TEXTS), expected, atol=1e-5)
    expected = reference_scores(reranker, "what is it?", TEXTS)
    np.testing.assert_allclose(load(reranker).rerank("what is it?", TEXTS), expected, atol=1e-5)
    assert "treadle: warning" not in capfd.readouterr().err
