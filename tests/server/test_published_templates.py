"""Tools and reasoning under published chat templates, on a tiny model."""

import json
import shutil
import sys
from pathlib import Path

import jsonschema
import pytest
from server_support import CHAT, serving
from test_tools import ARGUMENTS, printable

sys.path.append(str(Path(__file__).parents[1] / "template"))

from published_templates import published_templates

CALLERS = ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "mistral_medium_3_5", "gemma4"]
CALLERS += ["deepseekv3", "deepseekv3_v5", "gptoss"]
SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "enum": ["007"], "description": "Which"}},
    "required": ["code"],
}
FUNCTION = {"name": "look_up", "description": "Finds it", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.fixture(scope="module")
def ask(long_llama, tmp_path_factory):
    root, templates = tmp_path_factory.mktemp("published"), published_templates()
    for name in CALLERS:
        folder = shutil.copytree(long_llama, root / name)
        (folder / "chat_template.jinja").write_text(templates[name])
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        added = tokenizer["added_tokens"]
        for text in filter(templates[name].__contains__, ["<think>", "</think>", "[THINK]"]):
            added.append(added[0] | {"id": added[-1]["id"] + 1, "content": text})
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with serving(*(root / name for name in CALLERS), "--max-context", 4096) as server:
        yield lambda name, *arguments, **body: server.post(
            *arguments, model=str(root / name), **body
        )


@pytest.mark.parametrize("name", CALLERS)
def test_a_call_is_made_and_its_result_is_taken(ask, name):
    # A model of random weights would think for ever.
    bias = {"258": -100, "259": 100, "66": 20}
    body = dict(tools=TOOLS, logit_bias=bias, parallel_tool_calls=False)
    answer = ask(name, "/v1/chat/completions", messages=CHAT, tool_choice="required", **body)
    turn = answer["choices"][0]["message"]
    (call,) = turn["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)

    result = {"role": "tool", "tool_call_id": call["id"], "content": "found"}
    for said in [{}, {"content": "Wait.", "reasoning_content": "Hm."}]:
        prompt = ask(name, "/tokenize", messages=[*CHAT, turn | said, result], tools=TOOLS)
        after_question = printable(prompt["tokens"]).rpartition("Hello")[2]
        assert all(word in after_question for word in ["look_up", "007", "found"])


def test_a_response_takes_a_turn_with_reasoning_text_and_a_call(ask):
    turn = [
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"role": "assistant", "content": "Wait."},
        dict(type="function_call", call_id="c", name="look_up", arguments=json.dumps(ARGUMENTS)),
        dict(type="function_call_output", call_id="c", output="found"),
    ]
    assert ask("gptoss", "/v1/responses", input=CHAT + turn, max_output_tokens=1)["usage"]


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("qwen3", {"enable_thinking": False}),
        ("deepseekv3_v5", {"thinking": False}),
        ("mistral_medium_3_5", {"reasoning_effort": "none"}),
    ],
)
def test_no_effort_is_each_template_s_own_switch(ask, name, variables):
    expected = ask(name, "/tokenize", messages=CHAT, chat_template_kwargs=variables)
    assert ask(name, "/tokenize", messages=CHAT, reasoning_effort="none") == expected


def test_reasoning_that_cannot_be_turned_off_is_named(ask):
    refusal = ask("gptoss", "/tokenize", 400, messages=CHAT, reasoning_effort="none")
    assert refusal["error"]["param"] == "reasoning_effort"
