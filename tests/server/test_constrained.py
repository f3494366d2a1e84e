"""A model of random weights obeys constraints, from the server, the command and Python."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pydantic
import pytest
from model_support import records, run
from server_support import CHAT, serving


class Answer(pydantic.BaseModel):
    word: str = pydantic.Field(max_length=5)
    count: int = pydantic.Field(ge=3, le=40)
    marks: list[Literal["x", "y"]] = pydantic.Field(max_length=2)


def test_the_client_parses_every_choice(client, llama):
    answer = client.chat.completions.parse(
        model=llama, messages=CHAT, response_format=Answer, n=8, temperature=1, seed=1
    )
    assert len({choice.message.parsed.word for choice in answer.choices}) > 1
    response = client.responses.parse(model=llama, input="a", text_format=Answer)
    assert isinstance(response.output_parsed, Answer)


def test_constraints_in_one_batch_leave_each_other_alone(server):
    def text(settings):
        return server.post("/v1/completions", prompt="a", max_tokens=60, **settings)["choices"][0]

    requests = [{}, {"regex": r"\d{40}"}, {"choices": ["é😀", "no"]}, {"frequency_penalty": 1}]
    alone = [text(settings) for settings in requests]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(text, requests * 4)) == alone * 4
    assert re.fullmatch("[0-9]{40}", alone[1]["text"]) and alone[1]["finish_reason"] == "stop"
    assert alone[2]["text"] in requests[2]["choices"]


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_drafts_leave_a_constrained_stream_as_it_is(draft, client, llama):
    def text(client):
        settings = dict(temperature=1, seed=2, extra_body={"regex": r"(item \d: [a-c]{2}; ){9}"})
        chunks = client.chat.completions.create(model=llama, messages=CHAT, stream=True, **settings)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    with serving(llama, "--draft", llama if draft == "model" else draft) as server:
        assert text(server.client()) == text(client)
        assert server.metric("drafted_tokens_total") > server.metric("accepted_tokens_total")
        assert draft == "model" or server.metric("accepted_tokens_total") > 20


def test_the_end_token_comes_only_where_the_text_may_end(server):
    body = dict(prompt="a", regex="a{3}b*", logit_bias={"257": 100}, logprobs=1)
    (choice,) = server.post("/v1/completions", **body)["choices"]
    assert (choice["text"], choice["logprobs"]["token_logprobs"]) == ("aaa", [0, 0, 0])
    assert server.post("/v1/completions", prompt="a", choices=[""])["choices"][0]["text"] == ""
    error = server.post("/v1/completions", 400, prompt="a", regex="a", logit_bias={"64": -1e30})
    assert "ban all" in error["error"]["message"]


def test_the_command(llama, tmp_path):
    (tmp_path / "schema").write_text(json.dumps(Answer.model_json_schema()))
    lines = b'"a"\n{"prompt": "a", "regex": "b{3}"}\n'
    flags = ["--json-schema", tmp_path / "schema", "--json", "--input-format", "jsonl"]
    first, second = records(run("generate", llama, "-i", "-", *flags, stdin=lines))
    Answer.model_validate_json(first["text"])
    assert second["text"] == "bbb"
    assert run("generate", llama, "a", "--choice", "[a,b]", "--regex", "a", status=2).stderr
    assert run("generate", llama, "a", "--choice", "[a,b]").stdout.strip() == "[a,b]"


def test_python(llama):
    model = pytest.importorskip("treadle").Model(llama, device="cpu")
    Answer.model_validate_json(model.generate("a", json_schema=Answer).text)
    assert model.generate("a", choices=["yes", "no"]).text in ("yes", "no")
    structure = ["a", "<|begin|>", {"regex": "b"}]
    assert model.generate("a", structure=structure).text == "ab"
    assert model.generate("a", structure=structure, keep_special_tokens=True).text == "a<|begin|>b"
