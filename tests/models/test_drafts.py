"""Drafts from checkpoints, through Python and the command. tests/engine has the crowds."""

import json

import numpy as np
import pytest
import treadle
from draft_traffic import draft_traffic
from family_oracles import FAMILIES, tiny_family
from generation_oracles import OVERFLOWING_TOKEN, overflowing_decoder, sentence_piece_decoder
from model_oracles import tiny_decoder, tiny_encoder
from model_support import edit_json, edit_tensors, records, run

IDS = np.random.default_rng(0).integers(200, size=70).tolist()
LONG = dict(max_tokens=80, ignore_end_tokens=True, logprobs=True)
#: Among so few tokens a lookup is often right, and often wrong.
FEW = dict(logit_bias={7: 1000, 8: 1000})


def assert_same(actual, expected):
    assert (actual.tokens, actual.text) == (expected.tokens, expected.text)
    assert actual.finish_reason == expected.finish_reason
    np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=2e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_takes_back_wrong_drafts(name, device):
    folder = tiny_family(name)
    settings = LONG | FEW | dict(temperature=8, seed=1)
    expected = treadle.Model(folder, device, "f32").generate(IDS, **settings)
    actual = treadle.Model(folder, device, "f32", draft="lookup").generate(IDS, **settings)
    assert_same(actual, expected)
    assert actual.accepted_tokens < actual.drafted_tokens
    assert expected.drafted_tokens == 0


@pytest.mark.parametrize("draft", ["lookup", "itself"])
@pytest.mark.parametrize("name", ["llama", "gemma4-edge", "gpt_oss", "qwen3_next", "deepseek_v3"])
def test_with_invariance_drafts_change_no_bit(name, draft, device):
    folder = tiny_decoder(name) if name == "llama" else tiny_family(name)
    source = folder if draft == "itself" else draft
    tally, stats = draft_traffic(folder, source, device, batch_invariant=True)
    assert not tally.different
    assert 20 < stats.accepted_tokens < stats.drafted_tokens


def test_without_invariance_they_do(llama):
    assert draft_traffic(llama, llama, "cpu")[0].different


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_that_is_always_right_spares_most_steps(llama, temperature, device):
    settings = LONG | dict(temperature=temperature, seed=5, frequency_penalty=0.5)
    model = treadle.Model(llama, device, "f32", draft=llama, max_batch=1, max_drafts=3)
    done = model.generate(IDS, **settings)
    assert_same(done, treadle.Model(llama, device, "f32").generate(IDS, **settings))
    stats = model.stats()
    assert done.drafted_tokens == done.accepted_tokens == stats.accepted_tokens
    assert 20 < stats.steps == 80 - done.accepted_tokens < 26


def test_drafts_that_are_wrong_become_rare(llama, device):
    plain = treadle.Model(llama, device, "f32")
    even = dict(temperature=100, seed=0, logit_bias=dict.fromkeys(range(64), 1e4))
    # Whatever token comes first, it ends a match that is long enough to be tried.
    misleading = [token for last in range(64) for token in (*IDS[:3], last)] + IDS[:3]
    for draft, prompt, settings in [
        ("lookup", misleading, even),
        (tiny_decoder("llama-biased"), IDS, dict(temperature=0)),
    ]:
        settings |= LONG | dict(max_tokens=400)
        done = treadle.Model(llama, device, "f32", draft=draft).generate(prompt, **settings)
        assert_same(done, plain.generate(prompt, **settings))
        assert 0 < done.drafted_tokens < 40


def test_a_draft_model_with_a_shorter_context_drafts_within_it(llama, editable):
    short = editable(llama)
    edit_json(short / "config.json", max_position_embeddings=100)
    done = treadle.Model(llama, "cpu", draft=short).generate(IDS, temperature=0, **LONG)
    assert_same(done, treadle.Model(llama, "cpu").generate(IDS, temperature=0, **LONG))
    assert 15 < done.accepted_tokens < 30


def with_final_norm(folder, byte):
    def fill(tensors):
        entry, data = tensors["model.norm.weight"]
        tensors["model.norm.weight"] = (entry, byte * len(data))

    edit_tensors(folder, fill)
    return folder


def test_a_draft_model_that_is_damaged_harms_no_request(llama, editable):
    damaged = with_final_norm(editable(llama), b"\xff")
    done = treadle.Model(llama, "cpu", draft=damaged).generate(IDS, temperature=0, **LONG)
    assert_same(done, treadle.Model(llama, "cpu").generate(IDS, temperature=0, **LONG))


def test_a_wrong_draft_that_overflows_harms_no_request(llama, editable, device):
    # Its logits are all 0, so the slightest bias decides its drafts.
    blank = with_final_norm(editable(llama), b"\0")
    settings = LONG | dict(temperature=0, max_tokens=6, logit_bias={OVERFLOWING_TOKEN: 1e-3})
    prompt = list(range(20))
    expected = treadle.Model(overflowing_decoder(), device, "f16").generate(prompt, **settings)
    model = treadle.Model(overflowing_decoder(), device, "f16", draft=blank)
    assert model.generate(prompt, **settings).tokens == expected.tokens


def test_the_end_of_thinking_and_a_brace_in_one_step_count_once(llama, device):
    schema = {"properties": {"n": {"const": 1}}, "required": ["n"], "type": "object"}
    structure = ["So.</think>", {"regex": r'\{"n":1\}'}, "</think>", {"json_schema": schema}]
    settings = dict(structure=structure, temperature=0, logprobs=True)
    done = treadle.Model(llama, device, "f32", draft="lookup").generate(
        'So.</think>{"n":1}</think>{"n"', raw=True, **settings
    )
    plain = treadle.Model(llama, device, "f32")
    assert_same(done, plain.generate('So.</think>{"n":1}</think>{"n"', raw=True, **settings))
    assert json.loads(done.text.rpartition("</think>")[2]) == {"n": 1}
    assert done.accepted_tokens > 15


def test_what_cannot_draft_is_refused(llama, editable):
    swapped = editable(llama)
    tokenizer = json.loads((swapped / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(tokenizer))
    for draft, message in [
        (swapped, 'another vocabulary: its token 64 is "b", not "a"'),
        (sentence_piece_decoder(), r"another vocabulary: \d+ tokens"),
        (tiny_encoder("bert", False), "cannot generate"),
    ]:
        with pytest.raises(ValueError, match=message):
            treadle.Model(llama, "cpu", draft=draft)
    with pytest.raises(ValueError, match="max_drafts"):
        treadle.Model(llama, "cpu", draft="lookup", max_drafts=64)
    with pytest.raises(ValueError, match="without draft"):
        treadle.Model(llama, "cpu", max_drafts=3)


def test_the_command_takes_both_kinds(llama):
    arguments = ["generate", llama, "abab", "--json", "--temperature=0", "--max-tokens=40"]
    arguments += ["--logit-bias=7=1000"]
    (plain,) = records(run(*arguments))
    for draft in ("lookup", llama):
        (done,) = records(run(*arguments, "--draft", draft))
        assert done.pop("drafted_tokens") >= done.pop("accepted_tokens") > 20
        assert done == plain
