"""Seeded random traffic on a crowded model, against the same requests alone on an idle one.

    python tests/models/invariance_traffic.py [--device cuda] [--without] [OPTION=VALUE...] MODEL...

A model is a checkpoint, or a config.json for random weights. This needs no pytest or transformers.
"""

import argparse
import json
import random
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import treadle


@dataclass
class Tally:
    """How many results were compared, and those that had other bits."""

    compared: int = 0
    different: list[str] = field(default_factory=list)
    preemptions: int = 0
    cached_tokens: int = 0

    def compare(self, what: str, found: Any, expected: Any) -> None:
        self.compared += 1
        if found != expected:
            self.different.append(what)


def load(source: str | Path, device: str, **options: Any) -> treadle.Model:
    if Path(source).suffix == ".json":
        config = json.loads(Path(source).read_text())
        return treadle.Model.with_random_weights(config, device, **options)
    return treadle.Model(source, device, **options)


def _draw_requests(rng: random.Random, vocabulary: int, count: int) -> list[tuple[list[int], Any]]:
    openings = [rng.choices(range(vocabulary), k=length) for length in (0, 0, 70, 140)]
    requests = []
    for number in range(count):
        own = rng.choices(range(vocabulary), k=rng.choice([1, 2, 9, 60, 200]))
        options = dict(max_tokens=rng.choice([1, 12, 70, 130]), temperature=0, logprobs=True)
        opening = rng.choice(openings)
        if number >= count - 6:
            # These start together and outgrow the cache, so some are preempted.
            opening, own, options["max_tokens"] = [], own[:9], 200
        if rng.random() < 0.5:
            options |= dict(temperature=0.9, top_p=0.95, seed=number)
        if rng.random() < 0.3:
            options |= dict(top_logprobs=20)
        if rng.random() < 0.2:
            options |= dict(repetition_penalty=1.2)
        requests.append((opening + own, options | dict(ignore_end_tokens=True)))
    return requests


def _numbers(done: treadle.Completion) -> Any:
    return done.tokens, done.logprobs, done.top_logprobs


def generator_traffic(source: str | Path, device: str, seed: int = 0, **options: Any) -> Tally:
    rng = random.Random(seed)
    idle = load(source, device, reuse_prefixes=False, cache_tokens=1024, **options)
    step_tokens = rng.choice([37, 90])
    crowded = load(source, device, cache_tokens=896, max_step_tokens=step_tokens, **options)
    requests = _draw_requests(rng, idle.info.vocabulary_size, 24)
    alone = [idle.generate(prompt, **settings) for prompt, settings in requests]

    assert len({done.logprobs[0] for done in alone}) > len(alone) / 2, "the answers are all alike"

    tally = Tally()
    running = []
    for number, (prompt, settings) in enumerate(requests):
        running.append(crowded.submit(prompt, **settings))
        if number % 6 == 5:
            # This also lets the others get ahead of those that come next.
            found, expected = (model.logits(prompt).tobytes() for model in (crowded, idle))
            tally.compare(f"the logits of prompt {number}", found, expected)
    for number, (generation, expected) in enumerate(zip(running, alone, strict=True)):
        done = generation.result()
        tally.cached_tokens += done.cached_tokens
        tally.compare(f"request {number}", _numbers(done), _numbers(expected))
    tally.preemptions = crowded.stats().preemptions

    # What was decoded becomes part of a prompt.
    listing = dict(temperature=0, top_logprobs=20, ignore_end_tokens=True)
    prompt = requests[0][0]
    decoded = idle.generate(prompt, max_tokens=80, **listing)
    for position in rng.sample(range(1, 80), 4):
        prefilled = idle.generate(prompt + decoded.tokens[:position], max_tokens=1, **listing)
        tally.compare(
            f"position {position} by prefill",
            prefilled.top_logprobs[0],
            decoded.top_logprobs[position],
        )
    return tally


def embedder_traffic(source: str | Path, device: str, seed: int = 0, **options: Any) -> Tally:
    rng = random.Random(seed)
    words = ["warp", "weft", "a", "loom", "shuttle", "naïve", "of", "the"]
    texts = [" ".join(rng.choices(words, k=rng.choice([1, 3, 12, 40]))) for _ in range(24)]
    model = load(source, device, **options)

    def compute(some: list[str]) -> np.ndarray:
        return model.rerank("loom", some) if model.info.kind == "reranker" else model.embed(some)

    tally = Tally()
    together = compute(texts)
    assert len(np.unique(together, axis=0)) > 1, "the results are all alike"
    for count in (1, 1, 1, 1, 2, 5, 11):
        chosen = rng.sample(range(len(texts)), count)
        found = compute([texts[index] for index in chosen])
        tally.compare(f"texts {chosen}", found.tobytes(), together[chosen].tobytes())
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="+", metavar="MODEL")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--without", action="store_true", help="leave batch_invariant off")
    arguments = parser.parse_args()
    options: dict[str, Any] = dict(word.split("=") for word in arguments.words if "=" in word)
    has_failed = False
    for source in (word for word in arguments.words if "=" not in word):
        generates = source.endswith(".json") or treadle.Model.inspect(source).kind == "generator"
        tally = (generator_traffic if generates else embedder_traffic)(
            source,
            arguments.device,
            arguments.seed,
            batch_invariant=not arguments.without,
            **options,
        )
        print(
            f"{Path(source).name} {options}: {len(tally.different)} of {tally.compared} differ; "
            f"{tally.preemptions} preemptions, {tally.cached_tokens} cached tokens",
            *tally.different[:2],
            sep="; ",
        )
        has_failed |= bool(tally.different)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
