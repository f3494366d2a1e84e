"""Seeded random traffic with drafts, against the same requests alone and without them.

    python tests/models/draft_traffic.py [--device cuda] [--without] FOLDER...

Both models are batch-invariant, so no bit may differ. This needs no pytest or transformers.
"""

import argparse
import random
import sys
from pathlib import Path

import treadle
from invariance_traffic import Tally


def draw_settings(rng, seed):
    settings = dict(max_tokens=rng.choice([2, 30, 90]), temperature=0, logprobs=True)
    if rng.random() < 0.5:
        settings |= dict(temperature=rng.choice([0.7, 8]), top_p=0.95, seed=seed)
    if rng.random() < 0.3:
        settings |= dict(top_logprobs=5, repetition_penalty=1.001, frequency_penalty=0.1)
    # Among few tokens a lookup is right now and then. A draft model does not see a constraint.
    few = dict(logit_bias={7: 300, 8: 300})
    kinds = [few, dict(ignore_end_tokens=True), few, dict(regex="(ab[cd]-){20}")]
    return settings | kinds[seed % len(kinds)]


def draft_traffic(folder, draft, device, seed=0, **options):
    """Gives the tally, and the stats of the model with drafts."""
    rng = random.Random(seed)
    options |= dict(cache_tokens=1024, max_batch=6)
    plain = treadle.Model(folder, device, reuse_prefixes=False, **options)
    drafting = treadle.Model(folder, device, draft=draft, **options)
    tally, text = Tally(), []
    for wave in (1, 1, 2, 6, 1, 3):
        requests = []
        for _ in range(wave):
            # It may go on from an answer, and so read the pages that drafts wrote.
            prompt = rng.choice([[], text[:150]]) + rng.choices(range(200), k=rng.choice([3, 50]))
            settings = draw_settings(rng, tally.compared + len(requests))
            requests.append((prompt, settings, drafting.submit(prompt, **settings)))
        for prompt, settings, generation in requests:
            found, expected = (
                (done.tokens, done.logprobs, done.top_logprobs, done.text, done.finish_reason)
                for done in (generation.result(), plain.generate(prompt, **settings))
            )
            tally.compare(f"request {tally.compared}", found, expected)
            text = prompt + expected[0]
    return tally, drafting.stats()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--without", action="store_true", help="leave batch_invariant off")
    given = parser.parse_args()
    has_failed = False
    for folder in given.folders:
        for name, draft in [("lookup", "lookup"), ("itself", folder)]:
            tally, stats = draft_traffic(
                folder, draft, given.device, batch_invariant=not given.without
            )
            print(
                f"{folder.name}, {name}: {len(tally.different)} of {tally.compared} differ; "
                f"{stats.accepted_tokens} of {stats.drafted_tokens} drafts accepted"
            )
            has_failed |= bool(tally.different)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
