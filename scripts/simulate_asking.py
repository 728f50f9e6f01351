"""How often the interval from drawn labels holds the gain that all labels would give.

    python scripts/simulate_asking.py [TRIALS] [DIR]

DIR is a folder of fully labelled runs with a `source`, which is tried after the made-up streams.
"""

import re
import sys
from dataclasses import dataclass

import numpy as np

import streamtta
from streamtta.results.asking.draws import Estimate, chances_of, in_random_order, weights_for

PLANS = {
    "20": [range(20)],
    "200": [range(200)],
    "200, half the losses skipped": [range(200)],
    "40 of 100, then 100": [range(40), range(100, 200)],
    "up to 4 × 100, until clear": [range(start, start + 100) for start in range(0, 400, 100)],
}
"""The rows that are reached in each round."""


@dataclass(frozen=True)
class Stream:
    """Each array is (learners, samples)."""

    differs: np.ndarray
    saved: np.ndarray


def made_up(size, *learners):
    """Each learner is the numbers of samples that it fixes, breaks, and gets wrong another way."""
    rng, differs, saved = np.random.default_rng(0), [], []
    hardness = rng.random(size)  # learners tend to disagree on the same samples
    for counts in learners:
        rows = rng.permutation(np.argsort(hardness + rng.random(size) / 10)[: sum(counts)])
        differs.append(np.isin(np.arange(size), rows))
        saved.append(np.bincount(rows, np.repeat([1, -1, 0], counts), size))
    return Stream(np.array(differs), np.array(saved))


STREAMS = {
    "30% disagree, gain 10": (20_000, (3300, 1300, 1400)),
    "5% disagree, gain 1": (20_000, (500, 300, 200)),
    "5% disagree, gain 0": (20_000, (400, 400, 200)),
    "30 disagreements": (20_000, (18, 7, 5)),
    "3 disagreements": (20_000, (3, 0, 0)),
    "2% of disagreements count": (20_000, (40, 0, 1960)),
    "4 learners, 0.1% to 80% disagree": (
        20_000,
        *[(15, 5, 0), (300, 300, 100), (2500, 1500, 1000), (500, 12_000, 3500)],
    ),
}


def from_runs(folder):
    table = streamtta.load_results(folder).predictions()
    table = table.filter(table["seed"].to_numpy() == table["seed"][0].as_py())
    names = table["learner"].to_numpy()
    guesses = {name: table["prediction"].to_numpy()[names == name] for name in dict.fromkeys(names)}
    labels, source = table["label"].to_numpy()[names == "source"], guesses.pop("source")
    others = np.array(list(guesses.values()))
    return Stream(others != source, (others == labels).astype(float) - (source == labels))


def trial(stream, plan, rng, until_clear=False, skips=False):
    """Each learner's gain from one draw, and the number of labels that the draw took."""
    weights, size = weights_for(list(stream.differs * 1.0)), stream.saved.shape[1]
    images, clocks = in_random_order(weights, rng)
    reached, gains = np.zeros(len(images), bool), {}
    # Skipping only images that a learner breaks is what flatters it most.
    hard = skips & (stream.saved[:, images] < 0).any(0) & (np.arange(len(images)) % 2 == 1)
    for rounds, rows in enumerate(plan, 1):
        if rows[0] >= len(images):
            break
        reached[[row for row in rows if row < len(images)]] = True
        chances, answered = chances_of(weights[images], clocks, reached), reached & ~hard
        for learner, (differs, saved) in enumerate(zip(stream.differs, stream.saved, strict=True)):
            if until_clear and (last := gains.get(learner)) and abs(last.value) > last.margin():
                continue
            own = differs[images]
            known, stakes = (saved[images] * answered)[own] / size, np.ones(own.sum()) / size
            skipped, count = (reached & hard)[own] / size, answered.sum()
            gains[learner] = Estimate(known, stakes, skipped, chances[own], count, rounds).gain
    return list(gains.values()), answered.sum()


def simulate(stream, name, trials):
    """For each learner: coverage, bias in standard errors, and mean half-width. And the labels."""
    rng, truth = np.random.default_rng(0), stream.saved.mean(1)
    found = [
        trial(stream, PLANS[name], rng, "until" in name, "skip" in name) for _ in range(trials)
    ]
    errors = np.array([[gain.value for gain in gains] for gains, _ in found]) - truth
    margins = np.array([[gain.margin() for gain in gains] for gains, _ in found])
    bias = errors.mean(0) / (errors.std(0) / np.sqrt(trials) + 1e-12)
    return (np.abs(errors) <= margins).mean(0), bias, margins.mean(0), found[0][1]


if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 2000
    streams = {name: made_up(*counts) for name, counts in STREAMS.items()}
    streams |= {folder: from_runs(folder) for folder in sys.argv[2:]}
    print("| Stream |", *(f"{name} |" for name in PLANS), "Labels | ± | Uniform labels |")
    biases = []
    for title, stream in streams.items():
        results = {name: simulate(stream, name, trials) for name in PLANS}
        biases += [
            np.abs(result[1]).max()
            for name, result in results.items()
            if not re.search("until|skip", name)
        ]
        _, _, margins, labels = results["200"]
        uniform = 1.96**2 * stream.saved.var(1) / margins**2  # for an interval as narrow
        cells = [f"{held.min():.1%}" for held, *_ in results.values()]
        cells += [str(labels), ", ".join(f"{100 * margin:.2g}" for margin in margins)]
        print(f"| {title} |", " | ".join([*cells, ", ".join(f"{n:,.0f}" for n in uniform)]), "|")
    print(f"The largest bias is {max(biases):.1f} of its standard errors.")
