"""treadle.Model on real checkpoints. The engine's own suites go deeper into its numbers."""

import _thread
import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
import treadle

GENERATOR = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "Why is the sky blue?"
GREEDY = {"max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def generator():
    return treadle.Model(GENERATOR, "cpu", max_batch=1)


@pytest.fixture(scope="module")
def embedder():
    return treadle.Model(EMBEDDER, "cpu")


def test_every_kind_of_prompt_gives_transformers_answer(generator):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GENERATOR)
    messages = [{"role": "user", "content": QUESTION}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(text)

    answer = generator.generate(QUESTION, logprobs=True, **GREEDY)

    reference = transformers.AutoModelForCausalLM.from_pretrained(GENERATOR, dtype=torch.float32)
    with torch.no_grad():
        logits = reference(torch.tensor([ids + answer.tokens[:-1]])).logits[0]
    best = logits[len(ids) - 1 :].log_softmax(-1).max(-1)
    assert answer.tokens == best.indices.tolist()
    assert answer.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
    assert (str(answer), answer.finish_reason) == (tokenizer.decode(answer.tokens), "length")
    np.testing.assert_allclose(generator.logits(np.array(ids)), logits[: len(ids)], atol=5e-3)
    assert generator.tokenizer.encode(text) == ids
    assert generator.tokenizer.decode(ids, skip_special_tokens=False) == text
    others = [generator.generate(prompt, **GREEDY) for prompt in (messages, ids, torch.tensor(ids))]
    others.append(generator.generate(text, raw=True, **GREEDY))
    assert [other.tokens for other in others] == [answer.tokens] * 4


def test_lists_threads_and_streams_agree(generator):
    prompts = [QUESTION, "Name a colour.", "Count to five."]
    texts = [completion.text for completion in generator.generate(prompts, **GREEDY)]
    assert len(set(texts)) == 3

    def stream(prompt):
        return "".join(piece.text for piece in generator.submit(prompt, **GREEDY))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(stream, prompts)) == texts


def test_stop_takes_one_string(generator):
    whole = generator.generate(QUESTION, **GREEDY).text
    stop = whole.split()[2]
    cut = generator.generate(QUESTION, stop=stop, **GREEDY)
    assert (cut.text, cut.finish_reason) == (whole[: whole.index(stop)], "stop")


def test_a_stream_goes_on_until_its_generation_is_given_up(generator):
    generation = generator.submit(QUESTION, **GREEDY)
    pieces = [next(iter(generation)), *generation]
    assert pieces[-1].finish_reason == "length"
    assert "".join(piece.text for piece in pieces) == generation.result().text

    with generator.submit(QUESTION, ignore_end_tokens=True) as generation:
        next(iter(generation))
    assert generation.result().finish_reason == "cancelled"
    for _ in generator.submit(QUESTION, ignore_end_tokens=True):
        break
    # There is one place in the batch, which the dropped request must have left.
    steps = generator.stats().steps
    generator.generate(QUESTION, **GREEDY)
    assert generator.stats().steps < steps + 100


def test_async_for_streams_many_without_blocking_the_loop(generator):
    prompts, ticks = [QUESTION, "Name a colour."], 0
    texts = [completion.text for completion in generator.generate(prompts, **GREEDY)]

    async def stream(prompt):
        return "".join([piece.text async for piece in generator.submit(prompt, **GREEDY)])

    async def main():
        nonlocal ticks
        open_files = len(os.listdir("/dev/fd"))
        streams = asyncio.gather(*map(stream, prompts))
        while not streams.done():
            ticks += 1
            await asyncio.sleep(0)
        assert streams.result() == texts
        assert (await generator.submit(QUESTION, **GREEDY)).text == texts[0]
        endless = generator.submit(QUESTION, ignore_end_tokens=True)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(endless, 0.05)
        assert endless.result().finish_reason == "cancelled"
        assert len(os.listdir("/dev/fd")) == open_files

    asyncio.run(main())
    assert ticks > 50


def test_a_chat_is_rendered_and_counted_as_transformers_does(generator):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GENERATOR)
    messages = [{"role": "user", "content": "Café?"}, {"role": "assistant", "content": "Oui, un"}]
    for options in [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"add_generation_prompt": False, "continue_final_message": True},
    ]:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        ids = generator.encode_chat(messages, **options)
        assert (generator.render_chat(messages, **options), ids) == (text, tokenizer.encode(text))
        assert generator.generate(messages, max_tokens=1, **options).prompt_tokens == len(ids)
    assert generator.encode_prompt("Café?") == generator.encode_chat(messages[:1])
    with pytest.warns(UserWarning, match="tools") as caught:
        generator.render_chat(messages, tools=[{"name": "f"}])
    assert caught[0].filename == __file__


def test_sampling_options_reach_the_engine(generator):
    plain = generator.generate(QUESTION, top_logprobs=3, **GREEDY)
    assert [next(iter(top)) for top in plain.top_logprobs] == plain.tokens
    first, second, _ = plain.top_logprobs[0]
    one = {"max_tokens": 1, "temperature": 0}
    assert generator.generate(QUESTION, logit_bias={first: -np.inf}, **one).tokens == [second]
    stopped = generator.generate(QUESTION, stop_token_ids={plain.tokens[1]}, **GREEDY)
    assert (stopped.tokens, stopped.finish_reason) == (plain.tokens[:2], "stop")

    repeating = {"prompt": "a a a a a a a a", "raw": True, "max_tokens": 3, "temperature": 0}
    assert len(set(generator.generate(**repeating).tokens)) == 2
    for name in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
        assert len(set(generator.generate(**repeating, **{name: 50}).tokens)) == 3

    drawn = {"temperature": 2, "max_tokens": 3}
    [pair] = generator.generate([QUESTION], n=2, seed=5, **drawn)
    assert pair[0].tokens != pair[1].tokens == generator.generate(QUESTION, seed=6, **drawn).tokens


def test_the_tokenizer_on_its_own():
    reference = transformers.AutoTokenizer.from_pretrained(EMBEDDER)
    path = transformers.utils.cached_file(EMBEDDER, "tokenizer.json")
    tokenizer = treadle.Tokenizer.from_file(path)
    expected = reference("One two three", "four", truncation=True, max_length=6)
    assert tokenizer.encode_pair("One two three", "four", max_tokens=6) == treadle.Encoding(
        expected["input_ids"], expected["token_type_ids"], truncated=True
    )
    separator = tokenizer.token_to_id("[SEP]")
    assert (separator, tokenizer.vocabulary_size) == (reference.sep_token_id, len(reference))
    assert tokenizer.is_special(separator) and tokenizer.id_to_token(separator) == "[SEP]"
    assert tokenizer.encode_rendered("ééééé[SEP][SEP]", [(10, 15)]).index(separator) < 5
    assert tokenizer.encode_rendered("ééééé[SEP][SEP]", [(10, 15)]).count(separator) == 1
    ids, decoder = tokenizer.encode("unbelievably so"), treadle.StreamDecoder(tokenizer)
    assert "".join(map(decoder.push, ids)) + decoder.finish() == tokenizer.decode(ids)


def test_inspect_describes_without_loading(generator):
    assert treadle.Model.inspect(GENERATOR, "cpu").parameters == generator.info.parameters


def assert_ctrl_c_ends(call):
    threading.Timer(0.2, _thread.interrupt_main).start()
    begin = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        call()
    assert time.monotonic() - begin < 20


def test_ctrl_c_ends_generation_and_frees_its_place(generator):
    endless = {"max_tokens": 8000, "ignore_end_tokens": True}
    assert_ctrl_c_ends(lambda: generator.generate([QUESTION] * 4, **endless))
    assert generator.generate(QUESTION, **GREEDY).prefill_seconds < 20


def test_ctrl_c_ends_embedding(embedder):
    assert_ctrl_c_ends(lambda: embedder.embed(["word " * 250] * 10_000))
    assert embedder.embed("still usable").shape == (384,)


def test_ctrl_c_ends_logits(generator):
    assert_ctrl_c_ends(lambda: generator.logits([5] * 4000))


def test_ctrl_c_ends_an_embedding_that_waits_behind_another(embedder):
    done = threading.Event()

    def until_done(count):
        if done.is_set():
            raise InterruptedError

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(embedder.embed, ["word " * 250] * 10_000, on_progress=until_done)
        try:
            assert_ctrl_c_ends(lambda: embedder.embed(["word " * 250] * 10_000))
        finally:
            done.set()
    assert isinstance(other.exception(), InterruptedError)


def test_an_embedding_prompt_goes_before_the_text(embedder):
    np.testing.assert_allclose(
        embedder.embed("law", prompt="Tax "), embedder.embed("Tax law"), atol=1e-5
    )
    with pytest.raises(ValueError, match="poem"):
        embedder.embed("law", prompt_name="poem")


def test_embeddings(embedder):
    with pytest.warns(UserWarning, match="1 of the texts, the first at index 3.*256 tokens"):
        vectors = embedder.embed(["A cat sleeps.", "A kitten naps.", "Tax law.", "word " * 300])
    assert (vectors.shape, vectors.dtype) == ((4, 384), np.float32)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert vectors[0] @ vectors[1] > 0.5 > vectors[0] @ vectors[2]
    np.testing.assert_allclose(embedder.embed("Tax law."), vectors[2], atol=1e-5)
    assert embedder.embed([]).shape == (0, 384)


def test_options_take_none_and_torchs_types():
    model = treadle.Model(GENERATOR, torch.device("cpu"), torch.bfloat16, max_context=None)
    assert repr(model) == "<treadle.Model: llama generator in bf16 on cpu>"
    assert model.info.max_context == 8192


def test_reranking():
    model = treadle.Model("cross-encoder/ms-marco-MiniLM-L6-v2", "cpu")
    scores = model.rerank(QUESTION, ["Bread needs flour.", "Air scatters blue light in the sky."])
    assert scores.shape == (2,) and scores[1] > scores[0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: model.generate("a", max_new_tokens=1), TypeError, "max_new_tokens"),
        (lambda model: model.generate(b"a"), TypeError, "bytes"),
        (lambda model: model.generate(None), TypeError, "a prompt is.*not NoneType"),
        (lambda model: model.generate(iter("ab")), TypeError, "a prompt is.*iterator"),
        (lambda model: model.generate("a", max_tokens=2.5), TypeError, "max_tokens.*not float"),
        (lambda model: model.generate("a", top_p="1"), TypeError, "top_p.*not str"),
        (lambda model: model.generate(["a", [5] * 9000]), ValueError, "prompt 1: .*9000"),
        (lambda model: treadle.Model(GENERATOR, max_batch="4"), TypeError, "max_batch.*not str"),
        (lambda model: model.generate("a", seed=-1), ValueError, "seed"),
        (lambda model: model.generate("a", temperature=-1), ValueError, "temperature"),
        (lambda model: model.generate("\ud800"), ValueError, "surrogate"),
        (lambda model: model.generate([5] * 9000), ValueError, "9000"),
        (lambda model: model.generate("a " * 9000, raw=True), ValueError, "8192"),
        (lambda model: model.generate("a", logit_bias={"5": 1}), TypeError, "key of logit_bias"),
        (lambda model: model.generate("a", stop=["a", 1]), TypeError, r"stop\[1\] must be a str"),
        (lambda model: model.submit("a", n=2), ValueError, "submit_all"),
        (lambda model: model.render_chat("a"), TypeError, "list of mappings"),
        (lambda model: model.logits([2**40]), ValueError, "token id"),
        (lambda model: model.logits([10**6]), ValueError, "1000000"),
        (lambda model: model.embed(["a"]), ValueError, "embed"),
        (lambda model: model.embed(["a"], pooling="cls"), ValueError, "first.*not cls"),
        (lambda model: treadle.Model(GENERATOR, dtype="int8"), ValueError, "int8"),
    ],
)
def test_bad_requests_name_their_cause(call, error, message, generator):
    with pytest.raises(error, match=message):
        call(generator)
