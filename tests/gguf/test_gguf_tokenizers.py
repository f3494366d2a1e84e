"""Each kind of vocabulary against the library that it was made with."""

import base64
import io
import json
import struct
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import treadle
from gguf import GGUFWriter
from gguf_bytes import LLAMA_KEYS, LLAMA_TENSORS, build, prefixed
from gguf_converter import finish, write_tokenizer
from huggingface_hub import hf_hub_download
from tokenizer_texts import make_texts

TEXTS = make_texts(400, seed=3)


def from_keys(path, **keys):
    path.write_bytes(build(prefixed("tokenizer.ggml", keys), {}))
    return treadle.Tokenizer.from_file(path)


@pytest.mark.parametrize(
    ("name", "pre"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
        ("openai-community/gpt2", "gpt-2"),
        ("sentence-transformers/all-MiniLM-L6-v2", "default"),
    ],
)
def test_byte_pairs_and_word_pieces(tmp_path, name, pre):
    path = Path(hf_hub_download(name, "tokenizer.json"))
    expected = tokenizers.Tokenizer.from_file(str(path))
    expected.no_padding()
    expected.no_truncation()
    if pre == "default":
        expected.model.max_input_chars_per_word = 1000  # llama.cpp has no limit.
    writer = GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    write_tokenizer(writer, path.parent, expected.get_vocab_size() + 2, pre)
    finish(writer)
    found = treadle.Tokenizer.from_file(tmp_path / "vocabulary.gguf")
    special = [token.content for token in expected.get_added_tokens_decoder().values()]
    for text in make_texts(400, 3, special):
        ids = expected.encode(text).ids
        assert found.encode(text) == ids, text
        assert found.decode(ids) == expected.decode(ids), text
    assert found.decode([expected.get_vocab_size()]) == ""
    if pre == "default":
        assert found.encode_pair("a b", "c").type_ids == expected.encode("a b", "c").type_ids


def test_sentence_piece(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(make_texts(1500, seed=1)),
        model_writer=model,
        model_type="bpe",
        vocab_size=3500,
        character_coverage=0.98,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(expected.vocab_size())
    found = from_keys(
        tmp_path / "vocabulary.gguf",
        model="llama",
        tokens=[expected.id_to_piece(id) for id in ids],
        scores=[expected.get_score(id) for id in ids],
        token_type=[2, 3, 3] + [6 if expected.is_byte(id) else 1 for id in ids[3:]],
    )
    for text in TEXTS:
        assert found.encode(text) == expected.encode(text, add_bos=True), text
        assert found.decode(found.encode(text)) == text.replace("▁", " ")
    assert found.encode("a</s>b") == [1, *expected.encode("a"), 2, *expected.encode("b")]


def test_gemma4_has_merges_in_place_of_scores(tmp_path):
    tokens = ["<bos>", "<eos>", "<turn|>", "a", "b", "▁", "▁a", "ab", "<0xC3>", "<0xA9>"]
    found = from_keys(
        tmp_path / "v.gguf",
        model="gemma4",
        tokens=tokens,
        scores=[0.0] * 10,
        token_type=[3, 3, 3, 1, 1, 1, 1, 1, 6, 6],
        merges=["a b", "▁ a"],
        **dict(bos_token_id=0, eos_token_id=1, add_bos_token=False),
    )
    assert found.encode("a abé a") == [0, 3, 5, 7, 8, 9, 6]
    assert found.decode([6, 8, 9]) == " aé"


def test_modernbert_has_its_own_mask_and_pairs(tmp_path):
    found = from_keys(
        tmp_path / "v.gguf",
        **dict(model="gpt2", pre="modern-bert", merges=["a a"], token_type=[3, 3, 3, 1, 1, 1]),
        tokens=["[CLS]", "[SEP]", "[MASK]", "a", "Ġ", "aa"],
        **dict(bos_token_id=0, eos_token_id=1, add_bos_token=True, add_eos_token=True),
    )
    assert found.encode_pair("a [MASK]", "a").ids == [0, 3, 2, 1, 3, 1]


@pytest.mark.parametrize(
    ("texts", "types", "ending"),
    [
        ("<|end|> <|im_end|> </s>", [1, 4, 3], [True, True, True]),
        ("<|end|> <|return|> <|call|>", [3, 3, 3], [False, True, True]),
        ("</s> <turn|> <|tool_response>", [4, 3, 4], [False, True, True]),
    ],
)
def test_end_tokens_are_known_by_their_text(tmp_path, texts, types, ending):
    tokens = ["<unk>", "<s>", "<stop>", *texts.split(), "a", "b"]
    keys = prefixed("tokenizer.ggml", dict(tokens=tokens, token_type=[2, 3, 3, *types, 1, 1]))
    (tmp_path / "model.gguf").write_bytes(build(LLAMA_KEYS | keys, LLAMA_TENSORS))
    model = treadle.Model(tmp_path / "model.gguf", device="cpu")
    answers = [model.generate([6], max_tokens=3, logit_bias={id: 100}) for id in (3, 4, 5)]
    assert [answer.finish_reason == "stop" for answer in answers] == ending


def test_equal_scores_merge_from_the_left(tmp_path):
    keys = dict(model="llama", tokens=["a", "b", "c", "bc", "ab"], scores=[0.0] * 5)
    found = from_keys(tmp_path / "v.gguf", **keys, add_space_prefix=False, add_bos_token=False)
    assert found.encode("abc") == [4, 2]


def test_unigram(tmp_path):
    path = Path(hf_hub_download("FacebookAI/xlm-roberta-base", "tokenizer.json"))
    file = json.loads(path.read_text())
    # The first pieces are the commonest, and the last are the single characters.
    vocabulary = file["model"]["vocab"][:8000] + file["model"]["vocab"][-14000:-1]
    file["model"]["vocab"] = [[text, round(score * 64) / 64] for text, score in vocabulary]
    file["added_tokens"] = file["added_tokens"][:4]
    expected = tokenizers.Tokenizer.from_str(json.dumps(file))
    characters = base64.b64decode(file["normalizer"]["precompiled_charsmap"])
    found = from_keys(
        tmp_path / "vocabulary.gguf",
        model="t5",
        tokens=[text for text, _ in vocabulary],
        scores=[score for _, score in file["model"]["vocab"]],
        token_type=[3, 3, 3, 2] + [1] * (len(vocabulary) - 4),
        precompiled_charsmap=struct.pack("<IIQ", 9, 0, len(characters)) + characters,
        **dict(bos_token_id=0, eos_token_id=2, unknown_token_id=3, add_bos_token=True),
        **dict(add_space_prefix=True, remove_extra_whitespaces=True),
    )
    for text in TEXTS:
        assert found.encode(text) == expected.encode(text).ids, text
    assert found.encode_pair("a b", "c").ids == expected.encode("a b", "c").ids
