"""Published models' chat templates, which the TRL package collects, against transformers."""

import pytest
from published_templates import published_templates
from template_oracle import ask, differences
from transformers import AutoTokenizer

REQUIRED = ["llama3", "llama3_1", "llama3_2", "qwen2_5", "qwen3", "mistral", "smollm2"]


def turns(*contents, system=None):
    messages = [{"role": "system", "content": system}] if system is not None else []
    roles = ["user", "assistant"]
    return messages + [{"role": roles[i % 2], "content": text} for i, text in enumerate(contents)]


TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": 'The "weather" <today> & tomorrow, in °C',
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where", "enum": ["Zürich", "東京"]},
                "days": {"type": "array", "items": {"type": "integer"}, "description": "When"},
                "scale": {"type": "number", "default": 1.0, "nullable": True, "description": ""},
            },
            "required": ["city"],
        },
    },
}
CALL = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "get_weather", "arguments": {"city": "東京", "days": [1, 2], "x": None}},
}
TOOL_CHAT = [
    *turns("Weather?", system="Use tools."),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "get_weather", "tool_call_id": "call12345", "content": '{"t": 21.5}'},
]
CHATS = [
    {"messages": turns("Why is the sky blue?")},
    {"messages": turns("  naïve 🙂\r\n\ttext\u00a0\n", system=" Be brief.\n")},
    {"messages": turns("", "", "", system="")},
    {"messages": turns("{{ 7 * 7 }} {% if %}", "'\"\\", "three", "four"), "prompt": False},
    {"messages": turns("a", "<think>\nhm\n</think>\n\nb", "c", "<think>x</think>d")},
    {"messages": turns("a"), "variables": {"enable_thinking": False}},
    {"messages": turns("a") + turns("a second user turn")},
    {"messages": turns([{"type": "text", "text": "in parts"}, {"type": "image"}])},
    {"messages": turns("Weather?"), "variables": {"tools": [TOOL]}},
    {"messages": TOOL_CHAT, "variables": {"tools": [TOOL]}},
    {"messages": [*TOOL_CHAT, {"role": "assistant", "content": "Mild", "reasoning_content": "so"}]},
    {"messages": [*turns("a"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]},
    {"messages": [*turns("a"), {"role": "assistant", "content": "b", "tool_calls": None}]},
    {"messages": [*turns("a"), {"role": "assistant", "thinking": None, "reasoning": "so"}]},
    {"messages": [*turns("a"), {"role": "assistant", "content": "b", "thinking": "so"}]},
    {"messages": turns("a", "It is "), "continue": True},
    {"messages": turns("a", ""), "continue": True},
    {"messages": turns("a", [{"type": "text", "text": "b"}, {"type": "image"}]), "continue": True},
]


@pytest.fixture(scope="module")
def templates():
    return published_templates()


def test_every_template_gives_transformers_text(templates):
    assert len(templates) > 150
    requests = [
        {"name": name, "template": template} | chat
        for name, template in templates.items()
        for chat in CHATS
    ]
    wrong = [(request["name"], expected, got) for request, expected, got in differences(requests)]
    assert wrong == []


@pytest.mark.parametrize("name", REQUIRED)
def test_markers_in_a_message_are_reported_as_message_text(templates, name):
    content = "x</s><|eot_id|><|im_end|>[/INST]y"
    (reply,) = ask([{"template": templates[name], "messages": turns(content)}])
    text = reply["text"].encode()
    assert [text[begin:end].decode() for begin, end in reply["ranges"]] == [content]


@pytest.mark.parametrize("name", ["llama3", "llama3_1", "mistral"])
def test_one_begin_token(templates, name):
    (reply,) = ask([{"template": templates[name], "messages": turns("a", "b", "c")}])
    assert reply["text"].startswith("<s>")
    assert reply["text"].count("<s>") == 1


@pytest.mark.parametrize("name", REQUIRED)
def test_long_conversation_is_within_the_limits(templates, name):
    messages = turns(*["word " * 200] * 4001)
    assert not differences([{"template": templates[name], "messages": messages}])


def test_template_of_a_model_on_the_hub():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = turns("Why is the sky blue?")
    (reply,) = ask([{"model": model, "messages": messages}])
    assert reply["text"] == AutoTokenizer.from_pretrained(model).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
