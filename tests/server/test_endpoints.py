"""The official client gets from the server what the command gives for the same request."""

import json
import re

import openai
import pytest
from model_support import records, run
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from server_support import CHAT


@pytest.fixture(scope="module")
def expected(llama):
    return records(run("generate", llama, "Hello", "-n", "12", "--json", "--logprobs"))[0]


def events(response):
    assert response.getheader("Content-Type") == "text/event-stream"
    return re.findall(r"^data: (.*)\n\n", response.text, re.MULTILINE)


def test_a_chat_is_the_commands(client, llama, expected):
    answer = client.chat.completions.create(
        model=llama, messages=CHAT, max_completion_tokens=12, logprobs=True, top_logprobs=3
    )
    ChatCompletion.model_validate(answer.to_dict())
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (expected["text"], "length")
    assert answer.usage.prompt_tokens == expected["prompt_tokens"]
    assert answer.usage.total_tokens == expected["prompt_tokens"] + 12
    entries = choice.logprobs.content
    assert [each.logprob for each in entries] == pytest.approx(expected["logprobs"], abs=1e-4)
    assert all(each.top_logprobs[0].bytes == each.bytes for each in entries)
    assert {len(each.top_logprobs) for each in entries} == {3}


def test_the_bytes_of_tokens_join_to_the_text(client, llama):
    (choice,) = client.chat.completions.create(
        model=llama, messages=CHAT, max_tokens=300, temperature=2, seed=-1, logprobs=True
    ).choices
    joined = bytes(byte for each in choice.logprobs.content for byte in each.bytes)
    assert max(joined) > 127
    assert joined.decode(errors="replace") == choice.message.content


def test_a_stream_has_the_published_form(server, expected):
    body = dict(messages=CHAT, max_tokens=12, stream=True, stream_options={"include_usage": True})
    *texts, done = events(server.call("/v1/chat/completions", body))
    *chunks, last = [ChatCompletionChunk.model_validate_json(text) for text in texts]
    assert (done, last.choices, last.usage.completion_tokens) == ("[DONE]", [], 12)
    assert len({chunk.id for chunk in chunks}) == 1 and not any(chunk.usage for chunk in chunks)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected["text"]
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["length"]


def test_streamed_choices_are_the_whole_ones(client, llama):
    settings = dict(model=llama, messages=CHAT, max_tokens=20, n=3, temperature=1, seed=5)
    whole = client.chat.completions.create(**settings, logprobs=True)
    texts, tokens = [""] * 3, [0] * 3
    for chunk in client.chat.completions.create(**settings, logprobs=True, stream=True):
        (choice,) = chunk.choices
        texts[choice.index] += choice.delta.content or ""
        tokens[choice.index] += len(choice.logprobs.content)
    assert texts == [choice.message.content for choice in whole.choices]
    assert tokens == [len(choice.logprobs.content) for choice in whole.choices]
    assert len(set(texts)) == 3


def test_parts_and_the_developer_role_become_plain_messages(server, llama):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "<|end|>"}]
    given = server.post("/tokenize", model=llama, messages=[dict(role="developer", content=parts)])
    plain = server.post(
        "/tokenize", model=llama, messages=[dict(role="system", content="a\n<|end|>")]
    )
    assert given == plain and given["tokens"].count(257) == 1


def test_completions_take_every_form_of_prompt(server, client, llama):
    expected = [
        records(run("generate", llama, text, "--raw", "-n", "16", "--json"))[0]["text"]
        for text in ["one", "two"]
    ]
    ids = [server.post("/tokenize", model=llama, prompt=text)["tokens"] for text in ["one", "two"]]
    for prompt, count in [("one", 1), (ids[0], 1), (["one", "two"], 2), (ids, 2)]:
        answer = client.completions.create(model=llama, prompt=prompt)
        assert [choice.text for choice in answer.choices] == expected[:count]
    echoed = client.completions.create(model=llama, prompt=["one", "two"], n=2, echo=True)
    texts = ["one" + expected[0]] * 2 + ["two" + expected[1]] * 2
    assert [choice.text for choice in echoed.choices] == texts
    assert echoed.usage.prompt_tokens == 8
    stream = list(client.completions.create(model=llama, prompt="one", stream=True, logprobs=2))
    assert "".join(chunk.choices[0].text for chunk in stream) == expected[0]
    assert sum(len(chunk.choices[0].logprobs.token_logprobs) for chunk in stream) == 16


def test_a_stop_string_ends_the_text(server):
    body = dict(messages=CHAT, logit_bias={"64": 100}, stop="aaa")
    (choice,) = server.post("/v1/chat/completions", **body)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")


@pytest.mark.parametrize("limits", [(2, 5), (5, 2)])
def test_of_two_limits_the_lower_counts(server, limits):
    body = dict(zip(["max_tokens", "max_completion_tokens"], limits, strict=True))
    answer = server.post("/v1/chat/completions", messages=CHAT, ignore_eos=True, **body)
    assert answer["usage"]["completion_tokens"] == 2


def test_a_response_is_the_chat(server, client, llama, expected):
    whole = client.responses.create(model=llama, input="Hello", max_output_tokens=12)
    Response.model_validate(whole.to_dict())
    assert (whole.output_text, whole.status) == (expected["text"], "incomplete")
    assert whole.incomplete_details.reason == "max_output_tokens"
    assert whole.usage.output_tokens == 12

    body = dict(input=CHAT, max_output_tokens=12, stream=True)
    adapter = TypeAdapter(ResponseStreamEvent)
    stream = [adapter.validate_json(text) for text in events(server.call("/v1/responses", body))]
    assert [event.sequence_number for event in stream] == list(range(len(stream)))
    deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
    assert "".join(deltas) == stream[-1].response.output_text == expected["text"]

    ends_at_once = {"logit_bias": {"257": 100}}
    with client.responses.stream(model=llama, input=whole.output, extra_body=ends_at_once) as more:
        assert more.get_final_response().status == "completed"


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_embeddings_are_the_commands(client, embedder, encoding):
    texts = ["one", "and two"]
    answer = client.embeddings.create(model=embedder, input=texts, encoding_format=encoding)
    for row, line in zip(answer.data, records(run("embed", embedder, *texts)), strict=True):
        assert row.embedding == pytest.approx(line["embedding"], abs=1e-6)
    assert answer.usage.prompt_tokens > 4


def test_a_long_text_is_cut_only_on_request(server):
    error = server.post("/v1/embeddings", 400, input=["a", "a b " * 5000])["error"]
    assert error["code"] == "context_length_exceeded" and "text 1" in error["message"]
    assert len(server.post("/v1/embeddings", input="a b " * 5000, truncate=True)["data"]) == 1


def test_reranking_gives_the_best_first(server, reranker):
    texts = ["one", "two", "three"]
    scores = [line["score"] for line in records(run("rerank", reranker, "--query", "q", *texts))]
    answer = server.post("/v1/rerank", query="q", documents=texts, top_n=2, return_documents=True)
    best = sorted(range(3), key=lambda index: -scores[index])[:2]
    assert [(each["index"], each["document"]["text"]) for each in answer["results"]] == [
        (index, texts[index]) for index in best
    ]
    assert answer["results"][0]["relevance_score"] == pytest.approx(max(scores), abs=1e-6)


def test_only_loaded_models_have_names(client, llama, embedder, reranker, long_llama):
    assert [model.id for model in client.models.list()] == [llama, embedder, reranker]
    assert client.models.retrieve(llama).max_model_len == 512
    with pytest.raises(openai.NotFoundError, match="is not loaded"):
        client.chat.completions.create(model=str(long_llama), messages=CHAT)
    with pytest.raises(openai.BadRequestError, match="embedder"):
        client.chat.completions.create(model=embedder, messages=CHAT)


MISPLACED = {"type": "json_object", "schema": {"type": "array"}}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("path", "body", "word"),
    [
        ("chat/completions", dict(messages=CHAT, best_of=3), "best_of"),
        ("chat/completions", dict(messages=CHAT, modalities=["audio"]), "modalities"),
        ("chat/completions", dict(messages=CHAT, tools=[{"type": "custom"}]), "tools"),
        ("chat/completions", dict(messages=CHAT, tool_choice="required"), "tool_choice"),
        ("chat/completions", dict(messages=CHAT, response_format={"type": "x"}), "response_format"),
        ("chat/completions", dict(messages=CHAT, chat_template_kwargs={"tone": 1}), "tone"),
        ("chat/completions", dict(messages=CHAT, temperature="hot"), "temperature"),
        ("chat/completions", dict(messages=CHAT, n=0), "n must be"),
        ("chat/completions", dict(messages=IMAGE), "image_url"),
        ("chat/completions", dict(messages=[]), "messages"),
        ("chat/completions", dict(messages=[{"role": "<|end|>", "content": ""}]), "role"),
        ("chat/completions", dict(messages=CHAT, tool_choice="any"), "none, auto, required"),
        ("chat/completions", dict(messages=CHAT, response_format=MISPLACED), "format.schema"),
        ("completions", dict(prompt=["a"] * 2000, stop_token_ids=[1] * 20_000), "each of 2000"),
        ("completions", dict(prompt="a" * 600), "context_length_exceeded"),
        ("completions", dict(prompt="a", suffix="b"), "suffix"),
        ("completions", dict(prompt="a", echo=True, logprobs=1), "echo"),
        ("completions", dict(prompt=["a"] * 5, n=1000), "queue"),
        ("completions", dict(prompt=[99999]), "99999"),
        ("responses", dict(input="a", previous_response_id="r"), "previous_response_id"),
        ("responses", dict(input="a", background=True), "background"),
        ("responses", dict(input="a", text={"format": MISPLACED}), "format.schema"),
        ("responses", dict(input="a", max_output_tokens=1, max_tokens=2), "max_tokens"),
        ("embeddings", dict(input=[{"text": "a", "image": "b"}]), "image"),
        ("rerank", dict(query="a" * 40_000, documents=["b"] * 2000, truncate=True), "each of 2000"),
        ("embeddings", dict(input="a", dimensions=3), "dimensions"),
        ("embeddings", dict(input=[1, 2]), "input[0]"),
        ("rerank", dict(query="a", documents=[]), "documents"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(server, path, body, word):
    assert word in json.dumps(server.post(f"/v1/{path}", 400, **body)["error"])


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'"\xff"', b"[" * 100_000])
def test_a_body_must_be_an_object(server, body):
    assert server.call("/v1/chat/completions", body).status == 400


def test_metrics_count_tokens_and_requests(server):
    route = 'requests_total{route="/v1/completions",status="200"}'
    names = ["prompt_tokens", "generated_tokens", "time_to_first_token_seconds_count", route]
    before = [server.metric(name) for name in names]
    server.post("/v1/completions", prompt="abc", max_tokens=5, n=2, ignore_eos=True)
    after = [server.metric(name) for name in names]
    assert [new - old for old, new in zip(before, after, strict=True)] == [4, 10, 2, 1]
    for line in server.call("/metrics").text.splitlines():
        assert re.fullmatch(r'# (HELP|TYPE) \w+ .+|\w+(\{(\w+="[^"]*",?)+\})? [-+.e\d]+', line)
