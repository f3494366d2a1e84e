"""A damaged or unsupported file gets an error that names the place."""

import os
import re
import struct

import pytest
import treadle
from gguf_bytes import (
    BERT_KEYS,
    BERT_TENSORS,
    F16,
    F32,
    HYBRID_KEYS,
    HYBRID_TENSORS,
    LLAMA_KEYS,
    LLAMA_TENSORS,
    Q4_0,
    build,
    seeds,
    string,
)
from test_limits import refusal

GOOD = build(LLAMA_KEYS, LLAMA_TENSORS)
ERRORS = (ValueError, treadle.UnsupportedError)


@pytest.fixture
def load(tmp_path):
    def load(content, name="model.gguf"):
        (tmp_path / name).write_bytes(content)
        return treadle.Model(tmp_path / name, device="cpu")

    return load


def test_the_sound_files_load(load):
    kinds = [load(content, f"blob-{index}").info.kind for index, content in enumerate(seeds())]
    assert kinds == ["generator", "generator", "embedder", "reranker", "generator"]


def test_every_cut_is_refused(load):
    for size in [*range(0, 1400, 7), len(GOOD) - 1]:
        with pytest.raises(ValueError, match="cut short" if size >= 4 else "not a GGUF file"):
            load(GOOD[:size])


def patched(offset, code, value):
    field = struct.pack(f"<{code}", value)
    return GOOD[:offset] + field + GOOD[offset + len(field) :]


OFFSET_OF_TABLE = GOOD.index(b"token_embd.weight") + len("token_embd.weight") + 24


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<!DOCTYPE html>", "but a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (patched(4, "I", 1), "has version 1 of GGUF"),
        (patched(4, "I", 3 << 24), "is big-endian"),
        (patched(8, "Q", 2**60), f"at byte 8, declares {2**60} tensors, more than the limit"),
        (patched(16, "Q", 2**60), f"at byte 16, declares {2**60} keys"),
        (patched(24, "Q", 2**63), "key 1 of 13, at byte 24, declares"),
        (patched(52, "I", 13), "the key general.architecture, at byte 52, has the value type 13"),
        (patched(56, "Q", 2**64 - 1), "general.architecture, at byte 56, runs past the file's end"),
        (patched(OFFSET_OF_TABLE, "Q", 33), "token_embd.weight has the offset 33, which is no"),
        (patched(OFFSET_OF_TABLE, "Q", 0), "rope_freqs.weight and token_embd.weight overlap"),
        (patched(OFFSET_OF_TABLE, "Q", 2**64 - 32), "token_embd.weight has 272 bytes at the"),
        (GOOD.replace(b"attn_k.", b"attn_q."), "blk.0.attn_q.weight, at byte .*, is listed twice"),
        (GOOD[:-32] + b"\xff" * 32, "the weight of blk.0.ffn_down: .*finite"),
        (
            build(HYBRID_KEYS, HYBRID_TENSORS),
            "blk.0.ssm_a has the rate .*, but none may be above 0",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_bytes(load, content, message):
    with pytest.raises(ERRORS, match=message):
        load(content)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.alignment", "32", "must be an integer of 32 bits"),
        ("general.alignment", 32.0, "must be an integer of 32 bits"),
        ("general.alignment", 48, "must be a power of two"),
        ("general.alignment", 0, "alignment"),
        ("general.architecture", "mamba", '"mamba" is not supported'),
        ("general.type", "adapter", '"adapter" is not supported'),
        ("general.sampling.mirostat", 2, "mirostat.* is not supported"),
        ("other", struct.pack("<IIQ", 9, 4, 2**60), f"other, .* declares {2**60} elements"),
        ("other", struct.pack("<IIQ", 9, 9, 0), "an array of arrays"),
        ("other", struct.pack("<IB", 7, 2), "a boolean of the value 2"),
        ("llama.block_count", None, "llama.block_count"),
        ("llama.block_count", 2, "lacks the tensor blk.1.attn_norm.weight"),
        ("llama.attention.head_count", [2], "head_count.* is a list"),
        ("llama.attention.head_count_kv", 1, r"attn_k.weight has the shape \[32, 32\], .*\[16, 32"),
        ("llama.attention.layer_norm_rms_epsilon", float("nan"), "epsilon.* must be a number"),
        ("llama.attention.scale", 0.5, "llama.attention.scale.* is not supported"),
        ("llama.expert_count", 8, "lacks the key .llama.expert_used_count"),
        ("llama.rope.dimension_count", 8, "dimension_count.*: 8 is not supported"),
        ("llama.rope.scaling.type", "longrope", '"longrope" is not supported'),
        ("split.count", 2, "must end as in -00001-of-00002.gguf"),
        ("tokenizer.chat_template", b"\x08\0\0\0" + string(b"\xff"), "is not UTF-8"),
        ("tokenizer.ggml.model", "rwkv", '"rwkv" is not supported'),
        ("tokenizer.ggml.bos_token_id", 8, "bos_token_id"),
        ("tokenizer.ggml.scores", [0.0], "scores has 1 entries for 8 tokens"),
        ("tokenizer.ggml.tokens", [1], "tokens must hold strings"),
        ("tokenizer.ggml.tokens", ["a"] * 9, "has 9 tokens, but the tensor token_embd.weight has"),
    ],
)
def test_bad_keys(load, key, value, message):
    with pytest.raises(ERRORS, match=message):
        load(build(LLAMA_KEYS | {key: value}, LLAMA_TENSORS))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (struct.pack("<IQ", 8, 1 << 30), "past the limit of 134217728 bytes"),
        (struct.pack("<IIQ", 9, 8, 4_000_000), "key 2 of 2, .* empty"),
        (struct.pack("<IIQ", 9, 8, 4_000_001), "more than the limit of 4000000"),
    ],
    ids=["header", "largest array", "array"],
)
def test_a_huge_file_is_refused_quickly(tmp_path, value, message):
    file = tmp_path / "model.gguf"
    file.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, 2) + string("key") + value)
    os.truncate(file, 1 << 32)
    assert re.search(message, refusal(file, "a"))


def test_an_unknown_rule_is_named(load):
    keys = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "chameleon"}
    with pytest.raises(treadle.UnsupportedError, match='the rule "chameleon"'):
        load(build(LLAMA_KEYS | keys, LLAMA_TENSORS))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blk.0.ffn_up.weight", None, "lacks the tensor blk.0.ffn_up.weight"),
        ("blk.0.ffn_up.weight", ([1, 0], F32), "ffn_up.weight, .* an axis of 0"),
        ("blk.0.ffn_up.weight", ([2**40, 2**40], F32), "too large"),
        ("blk.0.ffn_up.weight", ([1] * 5, F32), "has 5 axes"),
        ("blk.0.ffn_up.weight", ([32, 48], Q4_0), "no multiple of its block of 32"),
        ("blk.0.ffn_up.weight", ([32, 256], 16), "ffn_up.weight has the type IQ2_XXS"),
        ("blk.0.ffn_up.weight", ([32, 32], 99), "has the type number 99"),
        ("blk.0.ffn_up.bias", ([32], F32), "blk.0.ffn_up.bias has no place"),
        ("blk.1.ffn_up.weight", ([32, 32], F32), "blk.1.ffn_up.weight has no place"),
        ("output_norm.weight", ([32], Q4_0), "only a matrix may be quantised"),
        ("rope_freqs.weight", ([8], F16), "must be F32"),
    ],
)
def test_bad_tensors(load, name, tensor, message):
    with pytest.raises(ERRORS, match=message):
        load(build(LLAMA_KEYS, LLAMA_TENSORS | {name: tensor}))


def test_a_reranker_without_its_pooler_is_refused(load):
    with pytest.raises(treadle.UnsupportedError, match="drops the pooler"):
        load(build(BERT_KEYS, BERT_TENSORS | {"cls.output.weight": ([32], F16)}))


def test_wrong_paths_get_advice(tmp_path):
    with pytest.raises(ValueError, match="there is no file"):
        treadle.Model(tmp_path / "model.gguf")
    (tmp_path / "model.gguf").write_bytes(GOOD)
    with pytest.raises(ValueError, match=r"give the path of one: model\.gguf"):
        treadle.Model(tmp_path)
    with pytest.raises(ValueError, match="already quantised"):
        treadle.Model(tmp_path / "model.gguf", quantize="int4")
