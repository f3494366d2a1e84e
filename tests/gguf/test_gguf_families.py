"""The newer families give from a GGUF file what they give from the folder that it was made from."""

import shutil

import gguf
import numpy as np
import pytest
import treadle
from family_oracles import tiny_decoder_pipelines
from gguf import GGMLQuantizationType as Type
from gguf_converter import finish
from gguf_families import DECODERS, ENCODERS, IDS, TEXTS, outputs, tiny_convertible
from gguf_family_converter import start_family
from model_support import edit_json
from safetensors.numpy import load_file

# Qwen3.5's files order the terms of a sum otherwise.
CLOSE = dict(atol=5e-4, rtol=0)


@pytest.fixture
def written(tmp_path):
    def write(name, *arguments, **options):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        finish(start_family(tiny_convertible(name), file, *arguments, **options))
        return file

    return write


@pytest.mark.parametrize("name", [name for name in DECODERS | ENCODERS if "llama" not in name])
def test_families(written, name):
    np.testing.assert_allclose(outputs(written(name)), outputs(tiny_convertible(name)), **CLOSE)

    def rounded(values, _):
        return gguf.dequantize(gguf.quantize(values, Type.Q5_0), Type.Q5_0)

    packed = written(name, Type.Q5_0)
    np.testing.assert_allclose(outputs(packed), outputs(written(name, encode=rounded)), **CLOSE)
    assert treadle.Model.inspect(packed).quantization == "q5_0"


def test_a_decoder_embeds(written):
    def add_head(tensors):
        tensors["output.weight"] = tensors["token_embd.weight"]

    file = written("qwen3-embedding", change=add_head, pooling_type=3)
    expected = outputs(tiny_convertible("qwen3-embedding"))
    np.testing.assert_allclose(outputs(file), expected, atol=1e-5)


def test_a_decoder_reranks(tmp_path):
    folder = shutil.copytree(tiny_decoder_pipelines() / "reranker", tmp_path / "folder")
    edit_json(folder / "config_sentence_transformers.json", default_prompt_name=None)

    def add_answers(tensors):
        tensors["cls.output.weight"] = tensors["token_embd.weight"][[7, 9]]

    writer = start_family(folder, tmp_path / "model.gguf", change=add_answers, pooling_type=4)
    text = "<query>: {query}\n<document>: {document}\n<|end|><think>\n\n</think>"
    writer.add_string("tokenizer.chat_template.rerank", text)
    finish(writer)
    model = treadle.Model(tmp_path / "model.gguf", device="cpu")
    texts = [TEXTS[0], "{{ 1 }} {query} <|end|>"]
    expected = treadle.Model(folder, device="cpu").rerank("Which?", texts)
    np.testing.assert_allclose(model.rerank("Which?", texts), expected, atol=1e-5)


def test_merged_inputs_and_a_block_that_guesses(written):
    def change(tensors):
        merged = dict(attn_qkv_gate="attn_qkv attn_gate", ssm_beta_alpha="ssm_beta ssm_alpha")
        for name, parts in merged.items():
            rows = [tensors.pop(f"blk.0.{part}.weight") for part in parts.split()]
            tensors[f"blk.0.{name}.weight"] = np.concatenate(rows)
        tensors["blk.3.nextn.eh_proj.weight"] = tensors["token_embd.weight"]

    file = written("qwen3_5_text", change=change, block_count=4, nextn_predict_layers=1)
    np.testing.assert_allclose(outputs(file), outputs(tiny_convertible("qwen3_5_text")), **CLOSE)


def test_older_arrangements(written):
    def restore(name, stored, old, new):
        """Puts the checkpoint's tensors in place of the two that newer files make of each."""
        source = load_file(tiny_convertible(name) / "model.safetensors")

        def change(tensors):
            for layer in range(3):
                if (values := source.get(f"model.layers.{layer}.{stored}.weight")) is not None:
                    tensors[f"blk.{layer}.{old}.weight"] = values
                    for part in new:
                        del tensors[f"blk.{layer}.{part}.weight"]

        return change

    change = restore("qwen3_next", "linear_attn.in_proj_qkvz", "ssm_in", ["attn_qkv", "attn_gate"])
    file = written("qwen3_next", change=change)
    np.testing.assert_allclose(outputs(file), outputs(tiny_convertible("qwen3_next")), **CLOSE)

    change = restore("deepseek_v3", "self_attn.kv_b_proj", "attn_kv_b", ["attn_k_b", "attn_v_b"])
    sizes = dict(key_length=48, value_length=24, key_length_mla=None, value_length_mla=None)
    file = written("deepseek_v3", change=change, **{f"attention.{k}": v for k, v in sizes.items()})
    np.testing.assert_allclose(outputs(file), outputs(tiny_convertible("deepseek_v3")), **CLOSE)


def test_delta_nets_generate_in_a_batch(written):
    def tokens(name):
        model = treadle.Model(name, device="cpu", cache_dtype="f32")
        requests = [model.submit(IDS[:n], max_tokens=6, ignore_end_tokens=True) for n in (5, 70)]
        return [request.result().tokens for request in requests]

    assert tokens(written("qwen3_5_text")) == tokens(tiny_convertible("qwen3_5_text"))


def test_missing_dense_modules_get_a_warning(written, capfd):
    def drop(tensors):
        del tensors["dense_2.weight"], tensors["dense_3.weight"]

    treadle.Model(written("embedding-gemma", change=drop), device="cpu")
    assert "without EmbeddingGemma's dense modules" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("deepseek_v3", dict(expert_gating_func=None), "DeepSeek-V2's routing is not supported"),
        ("gemma4_text", {"attention.head_count_kv": [2]}, "has 1 entries for 2 layers"),
        ("gemma4_text", {"attention.head_count_kv": [2.5, 1.0]}, "2.5, not a whole number"),
        ("gemma4_text", {"attention.sliding_window_pattern": [True] * 2}, "in the last layer"),
        ("gemma2", {"attention.scale": 0.5}, "attention.scale.* is not supported"),
        ("gemma2", dict(nextn_predict_layers=2), "nextn_predict_layers"),
        ("qwen3_5_text", {"rope.dimension_count": 66}, "rope.dimension_count"),
    ],
)
def test_bad_keys(written, name, keys, message):
    with pytest.raises((ValueError, treadle.UnsupportedError), match=message):
        treadle.Model(written(name, **keys), device="cpu")
