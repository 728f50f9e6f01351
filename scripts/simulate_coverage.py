"""Measure how often the 95% interval covers the true gain, and how often equal learners tie.

    python scripts/simulate_coverage.py [TRIALS]

Each simulated stream has 10,000 samples in five domains, whose gains lie from -5 to 30 points.
"""

import sys
from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter

from streamtta.results.metrics.comparison import significant_gains
from streamtta.results.metrics.intervals import Samples, SamplingDesign

CLASSES = 10
DOMAIN_GAINS = np.array([-0.05, 0.3, 0.0, 0.2, 0.05])
CLASS_GAINS = np.linspace(-0.15, 0.15, CLASSES)


@dataclass(frozen=True)
class Case:
    """A case describes one kind of simulated stream and learner."""

    run: int = 1
    """This is the mean length of a run of one class."""
    drift: float = 0
    """The learner's error rises by this along the stream, and wanders by about half as much."""
    spells: int = 0
    """For about this many samples at a time, the learner is better or worse by chance."""
    rounds: int = 1
    """Each image comes this many times."""
    mixed: bool = False
    """If this is true, the domains are shuffled together."""
    seed_spread: float = 0.01
    """This is the standard deviation of the true gain over seeds."""
    size: int = 10_000


CASES = {
    "shuffled": Case(),
    "classes in runs of 50": Case(run=50),
    "classes in runs of 500": Case(run=500),
    "a learner that drifts": Case(drift=0.2),
    "runs of 200, and drift": Case(run=200, drift=0.2),
    "good and bad spells of 64": Case(spells=64),
    "good and bad spells of 200": Case(spells=200),
    "mixed domains, and spells": Case(spells=64, mixed=True),
    "each image 10 times": Case(rounds=10),
    "seeds that differ by 5 points": Case(seed_spread=0.05),
    "200 samples": Case(size=200),
}


def simulate(case, seeds, rng, learners=1):
    """Return the samples, the errors of a baseline and of equal learners, and the true gain."""
    size, pool = case.size, case.size // case.rounds
    hardness = rng.random((1 + learners, pool))  # Every seed meets the same images.
    columns, wrong, own_gains = [], [], []
    for seed in range(seeds):
        segment = np.arange(size) * 5 * case.rounds // size
        domain = segment % 5
        if case.mixed:
            segment, domain = np.zeros(size, int), rng.integers(5, size=size)
        label = rng.integers(CLASSES, size=size)[(rng.random(size) < 1 / case.run).cumsum() - 1]
        image = np.concatenate(
            [
                part * pool // 5 + rng.permutation(pool // 5)
                for part in np.tile(np.arange(5), case.rounds)
            ]
        )
        columns.append([np.full(size, seed), segment, domain, label, image])
        errors = [hardness[0, image] < 0.6]
        for learner in range(1, 1 + learners):
            wander = rng.standard_normal(size).cumsum() * case.drift / 2 / np.sqrt(size)
            gain = DOMAIN_GAINS[domain] - np.linspace(0, case.drift, size) + wander
            gain += case.seed_spread * rng.standard_normal()
            chance = CLASS_GAINS[label] + 0.1 * _spells(case.spells, size, rng)
            errors.append(hardness[learner, image] < 0.6 - gain - chance)
            own_gains.append(gain.mean())
        wrong.append(errors)
    # With one seed, the interval is for that run's gain. With more, it is for the mean over seeds.
    truth = own_gains[0] if seeds == 1 else DOMAIN_GAINS.mean() - case.drift / 2
    return Samples(*np.concatenate(columns, axis=1)), np.concatenate(wrong, axis=1), truth


def _spells(length, size, rng):
    """Return noise of unit variance that stays correlated for about `length` samples."""
    if not length:
        return 0
    keep = 1 - 1 / length
    return lfilter([np.sqrt(1 - keep**2)], [1, -keep], rng.standard_normal(2 * size))[size:]


def coverage(case, seeds, trials):
    """Return the share of intervals that cover the true gain, and their mean half-width."""
    rng, held, margins = np.random.default_rng(0), [], []
    for _ in range(trials):
        samples, (baseline, learner), truth = simulate(case, seeds, rng)
        gain = SamplingDesign(samples).gain(baseline.astype(np.int8) - learner)
        margins.append(gain.margin())
        held.append(abs(gain.value - truth) <= margins[-1])
    return np.mean(held), np.mean(margins)


def all_bold(learners, seeds, trials):
    """Return the share of trials in which a report would print all the equal learners in bold."""
    rng, found = np.random.default_rng(0), []
    case = Case(seed_spread=0.01 if seeds > 1 else 0, size=2000)
    for _ in range(trials):
        samples, wrong, _ = simulate(case, seeds, rng, learners)
        best, *others = sorted(wrong[1:], key=np.mean)
        design = SamplingDesign(samples)
        leads = {n: design.gain(other.astype(np.int8) - best) for n, other in enumerate(others)}
        found.append(not significant_gains(leads))
    return np.mean(found)


if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 500
    print("| Stream | 1 seed | 2 seeds | 3 seeds |\n|---|--:|--:|--:|")
    for name, case in CASES.items():
        results = (coverage(case, seeds, trials) for seeds in (1, 2, 3))
        print(f"| {name} |", *(f"{held:.1%} ±{100 * margin:.1f} |" for held, margin in results))
    for learners in 3, 15:
        shares = (f"{all_bold(learners, seeds, trials):.1%} |" for seeds in (1, 2, 3))
        print(f"| {learners} equal learners, all bold |", *shares)
