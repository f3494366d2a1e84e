"""A decoder with drafts, against the same decoder without them."""

import json
import random
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import treadle

from bench.case import EngineCase, Run, WrongOutput
from bench.generation import llama_config, time_requests, warmed
from bench.suites import Row

STEPS = 128
#: About 400 of SmolLM2's tokens, with 12 mistakes.
PASSAGE = """\
The mill stood at the bottom of the valley, where the river narrowed between two banks of grey \
stone. For nearly a hundred years it had ground the wheat of every farm within a day's walk, and \
the same famly had kept it for all that time. The last of them was a quiet woman named Edith \
Marsh, who had learned the trade from her father and saw no reason to change it. Each morning she \
opened the sluice, listend to the wheel take up the water, and climbed the ladder to look at the \
stones.

In the spring of that year a company from the city bought the feilds on the eastern slope. Its \
engineers arrived with maps and instruments, and they spent several weeks measuring the hieght of \
the river. Nobody in the village was told what they were planing. By the time the notice appeared \
on the door of the church, the decision had allready been made: a dam would be built above the \
bridge, and the water would be carried away in pipes to a new factory.

Edith read the notice twice and went home without speaking to anyone. That night she took down the \
wooden box in which her grandfather had kept his papers. Most of them were reciepts for flour and \
timber, but near the bottom she found a deed, signed by a judge, which gave the mill a right to \
the full flow of the river for as long as its wheel continued to turn. She copied it carefuly by \
the light of a candle, and the next day she walked eleven miles to see a lawyer.

The case lasted three years and cost her allmost everything she owned. During the whole of that \
time she never let the wheel stop, even in the coldest weeks of winter, when she had to brake the \
ice with an iron bar before dawn. Her neighbours, who had at first thought her foolish, began to \
bring their grain again. When the court finaly ruled in her favour, the company sold its land and \
moved to another valley, and the engineers were never seen their again."""
EDIT = f"Correct the spelling in this text, and change nothing else.\n\n{PASSAGE}"


def _load(source: str, device: str, options: str) -> treadle.Model:
    settings: Any = json.loads(options) | {"reuse_prefixes": False}
    if not source.startswith("{"):
        return treadle.Model(source, device, **settings)
    model = treadle.Model.with_random_weights(json.loads(source), device, **settings)
    model.warm_up()
    return model


_plain_model = lru_cache(maxsize=1)(_load)
_drafting_model = lru_cache(maxsize=1)(_load)


def _prompts(row: Row, ids: range) -> list[list[int]]:
    draw = random.Random(0)
    return [draw.choices(ids, k=row["context"]) for _ in range(row["batch"])]


def _time_misleading(row: Row, model: treadle.Model) -> float:
    """Tokens are drawn evenly from a few, so a lookup always finds a match, and seldom is right."""
    ids = range(10, 74)
    even = {"temperature": 100, "logit_bias": dict.fromkeys(ids, 1e4)}
    return time_requests(model, _prompts(row, ids), STEPS, **even)


def _time_greedy(row: Row, model: treadle.Model) -> float:
    """Two models with random weights do not agree."""
    return time_requests(model, _prompts(row, range(10, 200)), STEPS)


def _time_repeating(row: Row, model: treadle.Model, drafts: int | None = None) -> float:
    """Of one step. A bias repeats one token, so every step has all the drafts that it may."""
    drafts = row["max_drafts"] if drafts is None else drafts
    prompt = _prompts(row, range(10, 200))[0][:-32] + [10] * 32
    count = 1 + STEPS * (1 + drafts)
    done = model.generate(
        prompt, max_tokens=count, temperature=0, ignore_end_tokens=True, logit_bias={10: 1e4}
    )
    if not done.drafted_tokens == done.accepted_tokens == STEPS * drafts:
        raise WrongOutput(f"{done.accepted_tokens} of {done.drafted_tokens} drafts were accepted")
    return done.decode_seconds / STEPS


def _time_editing(row: Row, model: treadle.Model) -> float:
    """For each token of the answer, with the prompt's time too."""
    done = model.generate(EDIT, temperature=0, max_tokens=512)
    if len(done.text) < 0.9 * len(PASSAGE):
        raise WrongOutput(f"the answer is not the whole passage: {done.text!r}")
    return (done.prefill_seconds + done.decode_seconds) / len(done.tokens)


Timer = Callable[[Row, treadle.Model], float]
#: With drafts, and without.
TEXTS: dict[str, tuple[Timer, Timer]] = {
    "misleading": (_time_misleading, _time_misleading),
    "greedy": (_time_greedy, _time_greedy),
    "repeated": (_time_repeating, partial(_time_repeating, drafts=0)),
    "edit": (_time_editing, _time_editing),
}


def make_case(row: Row, device: str) -> EngineCase:
    shape, draft = row["model"], row["draft"]
    source = shape if isinstance(shape, str) else json.dumps(llama_config(shape))
    sizes = {"cache_tokens": 65536, "max_batch": 64} if device != "cpu" else {}
    drafts = {
        "draft": draft if isinstance(draft, str) else llama_config(draft),
        "max_drafts": row.get("max_drafts"),
    }

    def prepare(load: Callable[..., treadle.Model], options: Row, timer: Timer) -> Run:
        model = load(source, device, json.dumps(options))
        run = partial(timer, row, model)
        if row["text"] != "edit":
            return warmed(run)
        model.generate("Hello", max_tokens=2)
        return run

    with_drafts, without = TEXTS[row["text"]]
    return EngineCase(
        row.get("batch", 1),
        partial(prepare, _drafting_model, sizes | drafts, with_drafts),
        {"plain": partial(prepare, _plain_model, sizes, without)},
    )
