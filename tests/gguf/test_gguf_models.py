"""A GGUF file gives what the folder that it was made from gives."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import treadle
from family_oracles import MIXTURES, tiny_family
from gguf import GGMLQuantizationType as Type
from gguf_converter import convert, finish, start, widened
from gguf_mixtures import mixed_file
from huggingface_hub import hf_hub_download
from model_oracles import tiny_decoder, tiny_encoder
from model_support import edit_json, records, run

IDS = list(range(3, 300, 4))
TEXTS = ["A loom has a treadle.", "naïve 你好, unaffable!"]


def logits(name, **options):
    return np.asarray(treadle.Model(name, device="cpu", cache_dtype="f32", **options).logits(IDS))


def published(name):
    return Path(hf_hub_download(name, "model.safetensors")).parent


@pytest.mark.parametrize("kind", [Type.F32, Type.BF16], ids=lambda kind: kind.name)
@pytest.mark.parametrize("name", ["llama", "llama-biased", "qwen2", "qwen3"])
def test_decoders(tmp_path, name, kind):
    folder = shutil.copytree(tiny_decoder(name), tmp_path / "folder")
    # A GGUF file of these architectures has no window.
    edit_json(folder / "config.json", drop=["layer_types"], use_sliding_window=False)
    file = convert(folder, tmp_path / "model.gguf", kind)
    np.testing.assert_allclose(logits(file), logits(folder), atol=1e-4)
    assert treadle.Model.inspect(file).parameters == treadle.Model.inspect(folder).parameters


@pytest.mark.parametrize("name", MIXTURES)
def test_mixtures_of_experts(tmp_path, name):
    # GGUF has no keys for what these settings vary.
    folder = shutil.copytree(tiny_family(name), tmp_path / "folder")
    edit_json(folder / "config.json", drop=["swiglu_limit", "swiglu_alpha", "layer_types"])
    if name != "gpt_oss":
        edit_json(folder / "config.json", use_sliding_window=False, sliding_window=None)
    file = convert(folder, tmp_path / "model.gguf", Type.BF16)
    np.testing.assert_allclose(logits(file), logits(folder), atol=1e-4)

    kind = Type.MXFP4 if name == "gpt_oss" else Type.Q4_0
    packed = convert(
        folder, tmp_path / "packed.gguf", lambda name: kind if "exps" in name else Type.F32
    )

    def round_experts(values, _):
        wide = widened(values)
        return gguf.dequantize(gguf.quantize(wide, kind), kind) if wide.ndim == 3 else wide

    rounded = convert(folder, tmp_path / "rounded.gguf", encode=round_experts)
    exact = logits(packed, round_activations=False)
    np.testing.assert_allclose(exact, logits(rounded), atol=2e-4)
    assert treadle.Model.inspect(packed).quantization == kind.name.lower()


def test_a_network_with_biases(tmp_path):
    folder = tiny_family("llama-mlp-bias")
    file = convert(folder, tmp_path / "model.gguf", Type.BF16)
    np.testing.assert_allclose(logits(file), logits(folder), atol=1e-4)


def test_an_unquantised_file_can_be_quantised(tmp_path):
    folder = tiny_decoder("llama")
    file = convert(folder, tmp_path / "model.gguf", Type.BF16)
    options = dict(quantize="int8", round_activations=False)
    np.testing.assert_allclose(logits(file, **options), logits(folder, **options), atol=1e-4)


MIXTURES = [
    # Their rows have equal sizes.
    "Q4_0 Q4_K",
    "Q6_K Q4_K Q4_K Q4_K Q5_K Q8_0",
    "Q2_K Q3_K IQ4_NL IQ4_XS Q4_1 Q5_0 Q5_1 MXFP4",
    "F16 Q8_0 BF16 Q4_0 Q4_0",
]


@pytest.mark.parametrize("mixture", MIXTURES)
def test_mixed_types_keep_their_values(tmp_path, mixture):
    types = [Type[name] for name in mixture.split()]
    exact = mixed_file(tmp_path / "mixed.gguf", types)
    found = logits(tmp_path / "mixed.gguf", round_activations=False)
    np.testing.assert_allclose(found, logits(exact), atol=2e-4)


def test_info_gives_the_formats_and_the_memory(tmp_path):
    file = tmp_path / "mixed.gguf"
    mixed_file(file, [Type.Q6_K, Type.Q4_K, Type.Q4_K])
    (predicted,) = records(run("info", file, "--json"))
    loaded = treadle.Model(file, device="cpu").info
    assert predicted["quantization"] == loaded.quantization == "q4_k+q6_k"
    assert predicted["weight_bytes"] == pytest.approx(file.stat().st_size, rel=0.01)
    assert predicted["weight_bytes"] == pytest.approx(loaded.weight_bytes, rel=0.1)


def test_the_cache_has_16_bits_unless_a_type_is_given(tmp_path):
    folder = tiny_decoder("llama")
    file = convert(folder, tmp_path / "model.gguf")
    for name, options, expected in [
        (file, {}, "f16"),
        (file, dict(dtype="f32"), "f32"),
        (file, dict(cache_dtype="bf16"), "bf16"),
        (folder, {}, "f32"),
    ]:
        assert treadle.Model(name, device="cpu", **options).info.cache_dtype == expected
    found = treadle.Model(file, device="cpu").logits(IDS)
    assert 0 < np.linalg.norm(found - logits(file)) < 0.005 * np.linalg.norm(found)


def test_fused_projections(tmp_path):
    folder = tiny_decoder("llama-biased")
    writer = start(folder, tmp_path / "fused.gguf", Type.Q8_0)
    tensors = writer.tensors[0]
    for block in range(3):
        for part in ("weight", "bias"):
            apart = [tensors.pop(f"blk.{block}.attn_{name}.{part}") for name in "qkv"]
            fused = np.concatenate([each.tensor for each in apart])
            writer.add_tensor(f"blk.{block}.attn_qkv.{part}", fused, raw_dtype=apart[0].dtype)
    finish(writer)
    expected = logits(convert(folder, tmp_path / "apart.gguf", Type.Q8_0))
    np.testing.assert_allclose(logits(tmp_path / "fused.gguf"), expected, atol=1e-4)


def test_split_files(tmp_path):
    folder = tiny_decoder("llama")
    convert(folder, tmp_path / "model.gguf", split_max_tensors=16, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    assert [part.name for part in parts] == [f"model-0000{i}-of-00003.gguf" for i in (1, 2, 3)]
    for part in parts[:2]:
        np.testing.assert_allclose(logits(part), logits(folder), atol=1e-4)
    shutil.copy(parts[1], parts[2])
    with pytest.raises(ValueError, match="should be part 3 of 3"):
        logits(parts[0])
    parts[2].unlink()
    with pytest.raises(ValueError, match=f"has no {parts[2].name}"):
        logits(parts[0])


def test_the_commands(tmp_path):
    folder = tiny_decoder("llama")
    writer = start(folder, file := tmp_path / "model.gguf")
    writer.add_add_bos_token(True)
    finish(writer)
    (tmp_path / "text").write_text(TEXTS[0])

    exact = ["--cache-dtype", "f32"]

    def outputs(model):
        answer = run("generate", model, TEXTS[1], "--max-tokens", "8", *exact).stdout
        chat = run("chat", model, "--max-tokens", "4", *exact, stdin=b"one\ntwo\n").stdout
        return answer, chat

    assert outputs(file) == outputs(folder)
    (scores,) = records(
        run("perplexity", folder, "-i", tmp_path / "text", "--compare", file, "--json", *exact)
    )
    assert scores["results"][1]["kl_divergence"] < 1e-6
    sizes = ["--batch", "1", "--context", "8", "--decode", "2", "--prefill", "8", "--repeats", "1"]
    assert str(file) in run("bench", file, *sizes, "--json").stdout


def test_settings_for_generation(tmp_path):
    folder = tiny_decoder("llama")
    greedy = treadle.Model(folder, device="cpu").generate(IDS, max_tokens=8).tokens

    def tokens(change, **options):
        change(writer := start(folder, tmp_path / "model.gguf"))
        finish(writer)
        model = treadle.Model(tmp_path / "model.gguf", device="cpu", cache_dtype="f32")
        return model.generate(IDS, max_tokens=8, seed=1, **options).tokens

    assert tokens(lambda writer: None) == greedy
    assert len(tokens(lambda writer: writer.add_eot_token_id(greedy[0]))) <= 1
    drawn = tokens(lambda writer: None, temperature=2.0, top_k=50)
    assert tokens(lambda writer: writer.add_sampling_temp(2.0)) == drawn != greedy


def test_bert_embeds(tmp_path):
    folder = published("sentence-transformers/all-MiniLM-L6-v2")
    file = convert(folder, tmp_path / "model.gguf")
    expected = treadle.Model(folder, device="cpu").embed(TEXTS)
    np.testing.assert_allclose(treadle.Model(file, device="cpu").embed(TEXTS), expected, atol=1e-5)
    quantised = treadle.Model(convert(folder, tmp_path / "q8.gguf", Type.Q8_0), device="cpu")
    assert np.sum(np.asarray(quantised.embed(TEXTS)) * expected, axis=1).min() > 0.999


def test_roberta_reranks(tmp_path):
    folder = tiny_encoder("roberta", True)
    writer = start(folder, tmp_path / "model.gguf", pre="roberta-bpe")
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    finish(writer)
    # GGUF has RoBERTa's way with a pair, with two separators.
    folder = shutil.copytree(folder, tmp_path / "folder")
    frame = dict(type="RobertaProcessing", cls=["<|begin|>", 256], sep=["<|end|>", 257])
    edit_json(folder / "tokenizer.json", post_processor=frame)
    found, expected = (
        treadle.Model(name, device="cpu").rerank("Which?", TEXTS)
        for name in (tmp_path / "model.gguf", folder)
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)
