"""Mixed requests from several threads to three models, with an eye on their results and on memory.

    PYTHONPATH=build/test/python python tests/models/soak.py SECONDS

The first third of the time is for the caches to fill. It fails if memory grows after that.
"""

import ctypes
import itertools
import random
import resource
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import treadle
from model_oracles import tiny_decoder, tiny_encoder

THREADS = 4
REQUESTS_IN_A_TURN = 10
MOST_GROWTH_BYTES = 3_000_000
SHARED_OPENING = "The same words open many prompts, whose pages then come from the cache. "


class Workload:
    def __init__(self):
        # A cache this small makes the requests preempt one another.
        self.decoder = treadle.Model(tiny_decoder("mistral"), device="cpu", cache_tokens=384)
        self.embedder = treadle.Model(tiny_encoder("bert", False), device="cpu")
        self.reranker = treadle.Model(tiny_encoder("bert", True), device="cpu")
        for model in (self.decoder, self.embedder, self.reranker):
            model.warm_up()
        self.known_tokens = self.decoder.generate(SHARED_OPENING, max_tokens=8).tokens
        self.known_vector = self.embedder.embed([SHARED_OPENING])[0]

    def take_turn(self, seed):
        rng = random.Random(seed)
        kinds = [
            self.repeat,
            self.sample,
            self.abandon,
            self.err,
            self.embed,
            self.rerank,
            self.load,
        ]
        for kind in rng.choices(kinds, [2, 6, 3, 1, 3, 2, 0.2], k=REQUESTS_IN_A_TURN):
            text = "".join(rng.choices("abc é😀\n", k=rng.randrange(1, 60)))
            kind(rng, rng.choice(["", SHARED_OPENING]) + text)

    def repeat(self, rng, text):
        assert self.decoder.generate(SHARED_OPENING, max_tokens=8).tokens == self.known_tokens

    def sample(self, rng, text):
        limit = rng.randrange(1, 40)
        settings = {"temperature": 1.0, "top_p": rng.random(), "stop": ["zz"], "logprobs": True}
        result = self.decoder.generate(text, max_tokens=limit, **settings)
        assert result.finish_reason == "stop" or len(result.tokens) == limit
        assert len(result.logprobs) == len(result.tokens)

    def abandon(self, rng, text):
        generation = self.decoder.submit([{"role": "user", "content": text}], max_tokens=100)
        list(itertools.islice(generation, rng.randrange(3)))
        if rng.random() < 0.5:
            generation.cancel()
            generation.result()

    def err(self, rng, text):
        with pytest.raises(ValueError, match="context"):
            self.decoder.generate(text + "x" * 400)

    def embed(self, rng, text):
        vectors = self.embedder.embed([text] * rng.randrange(4) + [SHARED_OPENING])
        np.testing.assert_allclose(vectors[-1], self.known_vector, atol=1e-4)

    def rerank(self, rng, text):
        assert np.isfinite(self.reranker.rerank("query", [text, text[::-1]])).all()

    def load(self, rng, text):
        treadle.Model(tiny_decoder("llama"), device="cpu", cache_tokens=384).generate(
            text, max_tokens=2
        )


def resident_bytes():
    # glibc holds on to freed pages, and takes longer than a short run to settle on how many.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def soak(seconds):
    warnings.simplefilter("ignore")
    workload = Workload()
    samples = []
    end = time.monotonic() + seconds
    with ThreadPoolExecutor(THREADS) as threads:
        while len(samples) < 9 or time.monotonic() < end:
            first = len(samples) * THREADS
            list(threads.map(workload.take_turn, range(first, first + THREADS)))
            samples.append(resident_bytes())
    _, middle, last = (float(np.median(third)) for third in np.array_split(samples, 3))
    print(
        f"{len(samples) * THREADS * REQUESTS_IN_A_TURN} requests; the median resident memory went "
        f"from {middle / 1e6:.1f} MB in the middle third to {last / 1e6:.1f} MB in the last"
    )
    return last - middle < MOST_GROWTH_BYTES


if __name__ == "__main__":
    sys.exit(0 if soak(float(sys.argv[1])) else 1)
