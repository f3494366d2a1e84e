"""What a constraint allows, against jsonschema, Pydantic and Python's regular expressions."""

import datetime
import enum
import ipaddress
import itertools
import json
import os
import random
import re
import subprocess
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

BUILD = Path(os.environ.get("TREADLE_BUILD_DIR", Path(__file__).parents[2] / "build" / "test"))
# Tokens that cross the edges of strings, escapes and characters.
WORDS = ['":', '",', '"}', '{"', '":"', "},{", "ab", "abc", "a" * 20, "12", "0.", "\\n", "Ã©", "aÃ"]


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    spellings = sorted(pre_tokenizers.ByteLevel.alphabet()) + WORDS
    vocabulary = {spelling: index for index, spelling in enumerate(spellings)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b"), ("ab", "c"), ('"', ":"), ("1", "2")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|call|>"])
    path = tmp_path_factory.mktemp("grammar") / "tokenizer.json"
    tokenizer.save(str(path))
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    with subprocess.Popen([BUILD / "tests/bin/grammar_probe", path], **pipes) as process:

        def ask(texts=(), **request):
            print(json.dumps(dict(prompt="", texts=texts, **request)), file=process.stdin)
            return json.loads(process.stdout.readline())

        yield ask


def spelled(value):
    return json.dumps(value, ensure_ascii=False)


def test_a_character_counts_once_however_it_is_spelled(probe):
    texts = {r'"\""': True, r'"\ud83d\ude00"': True, '"😀"': True, '"\t"': False, '"ab"': False}
    texts |= {r'"\ud83d"': False, r'"\x"': False, '""': True, '"<|call|>"': False}
    assert probe(list(texts), json_schema={"maxLength": 1})["accepts"] == list(texts.values())


def test_a_token_must_fit_what_is_left_of_a_string(probe):
    texts = {'"abc"': True, '"xab"': True, '"xabc"': False, '"xyab"': False, '"x12"': True}
    assert probe(list(texts), json_schema={"maxLength": 3})["accepts"] == list(texts.values())
    # Another way may take more.
    either = {"anyOf": [{"maxLength": 1}, {"const": "abc"}], "type": "string"}
    assert probe(['"abc"', '"ab"'], json_schema=either)["accepts"] == [True, False]
    # So may what follows the string.
    bare = [{"json_schema": {"type": "string", "maxLength": 1}, "bare_until": "<"}, "bc"]
    assert probe(["abc", "xabc"], structure=bare)["accepts"] == [True, False]


@pytest.mark.parametrize("pattern", ["^(aa)+$", "^a*bcb$|^c$", "b", "^[^b]*$"])
def test_lengths_beside_a_pattern_are_exact_and_leave_no_dead_end(probe, pattern):
    texts = ["".join(each) for size in range(6) for each in itertools.product("abc", repeat=size)]
    texts += ["a" * size + end for size in range(14, 23) for end in ("", "bcb", "abc")]
    for least, most in [(0, 2), (3, 4), (1, 20), (19, 21)]:
        schema = {"type": "string", "pattern": pattern, "minLength": least, "maxLength": most}
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        result = probe([spelled(text) for text in texts], json_schema=schema, walks=20)
        assert result["accepts"] == [is_valid(text) for text in texts], schema
        assert result["walks"] and all(is_valid(json.loads(text)) for text in result["walks"])
    assert "no output" in probe(json_schema=schema | {"pattern": "a{22}"})["error"]


def test_a_generous_length_costs_nothing_to_compile(probe):
    url = pydantic.TypeAdapter(pydantic.HttpUrl).json_schema() | {"id": "Link"}
    links = {"properties": {f"link{index}": url for index in range(30)}}
    assert probe(['{"link7":"https://example.com/a"}'], json_schema=links)["accepts"] == [True]
    bare = {"json_schema": {"type": "string", "maxLength": 10**9}, "bare_until": "</a>"}
    assert probe(["a <b>", "</a>"], structure=bare)["accepts"] == [True, False]


def test_a_reference_is_unescaped(probe):
    for name, escaped in [("a b", "a%20b"), ("5%zz", "5%zz"), ("a/%", "a~1%")]:
        schema = {"$ref": f"#/$defs/{escaped}", "$defs": {name: {"const": 1}}}
        assert probe(["1", "2"], json_schema=schema)["accepts"] == [True, False]


def test_any_json(probe):
    value = {"a": [1, -2.5e-30, {"": None}], "é\n": [[], {}, True]}
    good = [json.dumps(value, indent=indent) for indent in [None, 2, "\t"]]
    bad = ["[1,]", "01", "{a:1}", "[1] ", "[" + " " * 5 + "]", "nul", '{"a":1,}']
    result = probe(good + bad, json_schema={}, walks=200)
    assert result["accepts"] == [True] * len(good) + [False] * len(bad)
    assert len({type(json.loads(text)) for text in result["walks"]}) >= 6


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_bounds_are_exact(probe, kind):
    texts = "0 1 -1 9 10 11 -10 -9 99 100 101 -100 0.5 -0.5 0.05 0.25 0.251 0.249 9.99 10.01 10.0"
    texts = [text for text in texts.split() if kind == "number" or "." not in text]
    keywords = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    for keyword, bound in itertools.product(keywords, [0, 10, -10, 100, 0.25, -0.5, 1e-7, 1e15]):
        schema = {"type": kind, keyword: bound}
        result = probe(texts, json_schema=schema, walks=10)
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        assert result["accepts"] == [is_valid(json.loads(text)) for text in texts], schema
        assert all(is_valid(json.loads(text)) for text in result["walks"]), schema
    assert probe(["0." + "9" * 19], json_schema={"exclusiveMaximum": 1})["accepts"] == [False]


def random_schema(draw, depth=0):
    def some(**keywords):
        return {name: value for name, value in keywords.items() if draw.random() < 0.4}

    def inner():
        return random_schema(draw, depth + 1)

    low, high = sorted(draw.choices(range(4), k=2))
    names = draw.sample(["a", "b", 'c"', "é"], 3)
    leaves = [
        lambda: {"type": draw.sample(["null", "boolean", "integer", "string"], 2)},
        lambda: {"type": "integer"} | some(minimum=-7 * low, exclusiveMaximum=9, multipleOf=3),
        lambda: {"type": "number"} | some(exclusiveMinimum=low / 4, maximum=high * 1.5),
        lambda: {"type": "string"} | some(minLength=low, maxLength=high * 9, pattern='^[a"]+|b$'),
        lambda: {"enum": draw.sample([1, 2.5, "a", "ab\n", None, [1, {"a": "b"}]], 3)},
    ]
    branches = [
        lambda: (
            {"type": "array", "items": inner()}
            | some(minItems=low, maxItems=high, prefixItems=[inner(), inner()])
        ),
        lambda: (
            {"type": "object", "properties": {name: inner() for name in names[:2]}}
            | some(required=names[low:], additionalProperties=inner())
            | some(patternProperties={"^a": inner()}, minProperties=1)
        ),
        lambda: {draw.choice(["anyOf", "anyOf", "allOf", "oneOf"]): [inner(), inner()]},
        lambda: {"type": "array", "items": {"$ref": "#"}, "maxItems": 2},
    ]
    return draw.choice(leaves * (depth > 0) + branches * 2 * (depth < 3))()


def test_all_that_generated_schemas_allow_is_valid(probe):
    checked = 0
    for seed in range(300):
        schema = random_schema(random.Random(seed))
        result = probe(json_schema=schema, walks=8)
        if "error" in result:
            assert re.search("no output|oneOf|beside keywords", result["error"]), schema
            continue
        for text in result["walks"]:
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), (seed, text)
            checked += 1
    assert checked > 1200


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=1, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    colour: Colour = Colour.RED


class Person(pydantic.BaseModel):
    name: Annotated[str, pydantic.Field(pattern="^[A-Z][a-z]+$", max_length=8)]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    place: tuple[float, bool]
    scores: dict[Colour, int]
    friend: "Person | None" = None


def test_a_pydantic_model(probe):
    ann = Person(name="Ann", pet=Dog(kind="dog"), place=(1.5, True), scores={Colour.RED: 1})
    bob = ann.model_copy(update=dict(pet=Cat(kind="cat", lives=9), friend=ann))
    texts = [bob.model_dump_json(), bob.model_dump_json(indent=4)]
    result = probe(texts, json_schema=Person.model_json_schema(), walks=60)
    assert result["accepts"] == [True, True]
    assert len([Person.model_validate_json(text) for text in result["walks"]]) > 20


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        (datetime.date, "2024-02-29"),
        (datetime.time, "23:59:00Z"),
        (datetime.datetime, "1999-12-31T01:02:03.5+05:30"),
        (uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
        (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
        (pydantic.UUID7, "123e4567-e89b-72d3-a456-426614174000"),
        (pydantic.Base64Bytes, "YQ=="),
        (pydantic.IPvAnyAddress, "::1"),
        (ipaddress.IPv4Address, "192.0.2.255"),
        (ipaddress.IPv6Address, "2001:db8::1"),
        (pydantic.HttpUrl, "http://example.com:8080/a"),
        (pydantic.AnyUrl, "https://example.com/a%20b?c=d#e"),
    ],
)
def test_formats_parse(probe, kind, example):
    adapter = pydantic.TypeAdapter(kind)
    result = probe([spelled(example)], json_schema=adapter.json_schema(), walks=100)
    assert result["accepts"] == [True]
    assert len([adapter.validate_json(text) for text in result["walks"]]) > 50


@pytest.mark.parametrize(
    "pattern",
    [
        r"(ab|a)*c?",
        r"[^a\d]{1,2}|\.",
        r"^a|b$|(?:c{2,})+?",
        r"^(?!\.)(?!.*\.\.)(?=.*1)[\w.]+",
        r"[a-c-]\x31?\u00e9*|()",
        r"(a*)*.{,2}",
    ],
)
def test_regular_expressions(probe, pattern):
    texts = [
        "".join(each) for size in range(5) for each in itertools.product("abc1.é", repeat=size)
    ]
    whole = probe(texts, regex=pattern, walks=30)
    assert whole["accepts"] == [bool(re.fullmatch(pattern, text, re.ASCII)) for text in texts]
    assert whole["walks"] and all(re.fullmatch(pattern, text, re.ASCII) for text in whole["walks"])
    anywhere = probe([spelled(text) for text in texts], json_schema={"pattern": pattern})
    assert anywhere["accepts"] == [bool(re.search(pattern, text, re.ASCII)) for text in texts]


def test_choices_and_structures(probe):
    choices = ["a", "abc", "é 😀", ""]
    assert set(probe(choices=choices, walks=100)["walks"]) == set(choices)
    call = ["<|call|>", {"json_schema": {"type": "string", "maxLength": 1}, "quote": "''"}]
    structure = [{"text_without": ["ab"]}, {"repeat": {"any_of": [call]}, "min": 1, "max": 2}]
    texts = ["ba<|call|>''\"''", "<|call|>''''" * 2, "<|call|>''''" * 3, "ab<|call|>''''", "b"]
    assert probe(texts, structure=structure)["accepts"] == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("constraint", "words"),
    [
        (dict(json_schema={"items": {"uniqueItems": True}}), "items.uniqueItems"),
        (dict(json_schema={"not": {"type": "null"}}), "not is a keyword"),
        (dict(json_schema={"format": "colour"}), "colour"),
        (dict(json_schema={"multipleOf": 0.1}), "multipleOf"),
        (dict(json_schema={"oneOf": [{"type": "number"}, {"type": "integer"}]}), "oneOf"),
        (dict(json_schema={"$ref": "other.json"}), "$ref"),
        (dict(json_schema={"$ref": "#/$defs/a"}), "does not exist"),
        (dict(json_schema={"type": "array", "items": {"$ref": "#"}, "minItems": 1}), "no output"),
        (dict(json_schema='{"items":' * 200), "128"),
        (dict(json_schema={"title": "a" * (1 << 20)}), "at most"),
        (dict(regex="(a|b)*a(a|b){30}"), "too complex"),
        (dict(regex="((a{999}){999}){999}"), "too complex"),
        (dict(regex="(" * 999), "nests"),
        (dict(regex=r"(a)\1"), r"\1"),
        (dict(regex="a(?=b)"), "look-around"),
        (dict(choices=[]), "choices"),
        (dict(regex="a", choices=["a"]), "only one"),
        (dict(structure={"repeat": {"regex": "a?"}, "max": 10**9}), "ambiguous"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_their_cause(probe, constraint, words):
    assert words in probe(**constraint)["error"]


@pytest.mark.skipif("JSON_SCHEMA_TEST_SUITE" not in os.environ, reason="needs the suite's folder")
def test_the_public_suite(probe):
    """No invalid instance is allowed. A valid one may not be, as with keys in another order."""
    counts = dict(refused=0, invalid=0, valid=0, allowed=0)
    for file in Path(os.environ["JSON_SCHEMA_TEST_SUITE"], "tests/draft2020-12").glob("*.json"):
        # Its custom metaschemas turn keywords off, which no request can do.
        for group in json.loads(file.read_text()) if file.stem != "vocabulary" else []:
            texts = [spelled(test["data"]) for test in group["tests"]]
            result = probe(texts, json_schema=json.dumps(group["schema"]), walks=5)
            if "error" in result and "no output" not in result["error"]:
                counts["refused"] += len(texts)
                continue
            verdicts = result.get("accepts", [False] * len(texts))
            for test, is_allowed in zip(group["tests"], verdicts, strict=True):
                assert test["valid"] or not is_allowed, (file.name, test)
                counts["valid" if test["valid"] else "invalid"] += 1
                counts["allowed"] += is_allowed
            for text in result.get("walks", []):
                jsonschema.Draft202012Validator(group["schema"]).validate(json.loads(text))
    print(counts)
    assert counts["allowed"] > 0.8 * counts["valid"]
