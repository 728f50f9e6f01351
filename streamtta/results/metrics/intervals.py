"""The gain of one learner over another on the same samples, and how far chance could move it.

docs/reports.md explains the method, and scripts/simulate_coverage.py measures its coverage.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from streamtta.errors import InputError, some
from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.series import Array

STRETCHES = (20, 10)
"""Short stretches give a steadier estimate, and long ones hold more of a slow correlation."""
_MIN_STRATUM = 5
"""A class's domains with fewer samples share one mean, or no noise would be left to see."""


class Samples(NamedTuple):
    """The graded samples of one or more seeds, in stream order. Every column holds integers."""

    seed: Array
    segment: Array
    domain: Array
    label: Array
    image: Array

    def take(self, rows: Array) -> "Samples":
        return Samples(*(column[rows] for column in self))


class Spread(NamedTuple):
    """An estimated variance, with its degrees of freedom."""

    variance: float
    freedom: float

    def margin(self, alpha: float) -> float:
        from scipy.special import stdtrit  # takes a while to import, and `run` does without

        return float(stdtrit(max(self.freedom, 1), 1 - alpha / 2) * np.sqrt(self.variance))


@dataclass(frozen=True)
class Gain:
    value: float
    """The share of errors saved, from -1 to 1."""
    sampling: tuple[Spread, ...]
    """Estimates of one thing, the noise of the samples. The widest is believed."""
    further: tuple[Spread, ...]
    """Noise that adds to it: from images that recur, and from seeds."""
    slack: float = 0
    """Missing labels could move the value this far either way, beyond all noise."""

    def margin(self, alpha: float = 0.05) -> float:
        """Half the width of the interval that misses the true gain with chance `alpha`."""
        widest = max(spread.margin(alpha) for spread in self.sampling)
        noise = np.linalg.norm([widest, *(spread.margin(alpha) for spread in self.further)])
        return float(noise) + self.slack

    def negated(self) -> "Gain":
        return replace(self, value=-self.value)

    def less(self, other: "Gain") -> "Gain":
        """The difference of two figures that come from different seeds, and so do not pair up."""
        widest = max(other.sampling, key=lambda spread: spread.margin(0.05))
        return Gain(
            self.value - other.value, self.sampling, (*self.further, widest, *other.further)
        )


class Design:
    """How samples depend on each other, which is the same for every pair of learners.

    The gain is a mean over seeds of a mean over samples. With `mean_over`, such as the column of
    domains, each of that column's values weighs the same.
    """

    def __init__(self, samples: Samples, mean_over: Array | None = None) -> None:
        self._seed = seed = _codes(samples.seed)
        cell = seed if mean_over is None else _codes(seed, mean_over)
        weights = 1 / np.bincount(cell)[cell]
        self._weights = weights / np.bincount(seed, weights)[seed] / (seed.max() + 1)

        # The scenario fixes the domains, so what differs between them is not noise.
        self._stratum = _codes(seed, samples.domain)
        if mean_over is not None:  # nor is what differs between values of a fixed weight
            both = _codes(cell, samples.domain)
            enough = np.bincount(both)[both] >= _MIN_STRATUM
            self._stratum = _codes(cell, (samples.domain + 1) * enough)
        domains, segments = len(np.unique(samples.domain)), len(np.unique(samples.segment))
        counts = {max(count, 2 * min(domains, segments)) for count in STRETCHES}
        place = np.concatenate([np.arange(size) / size for size in np.bincount(seed)])
        stretches = [(place * count + 1e-9).astype(int) for count in counts]
        clusterings = [self._clusters(each) for each in (*stretches, class_runs(samples.label))]
        # Clusters that fill their domains tell nothing of the noise.
        self._clusterings = [each for each in clusterings if each[1]] or clusterings
        self._images = _codes(samples.image)

    def gain(self, saved: Array) -> Gain:
        """`saved` is 1 where only the other learner is wrong, and -1 where only this one is."""
        weights, stratum = self._weights, self._stratum
        usual = np.bincount(stratum, saved) / np.bincount(stratum)
        residuals = weights * (saved - usual[stratum])
        # Two more disagreements than were seen, or a handful would look like certainty.
        unseen = 2 * float(np.average(weights**2, weights=weights**2))
        sampling = tuple(
            Spread(scale * float(np.sum(np.bincount(codes, residuals) ** 2)) + unseen, freedom)
            for codes, scale, freedom in self._clusterings
        )
        by_image = np.bincount(self._images, residuals)
        further = [Spread(max(np.sum(by_image**2) - np.sum(residuals**2), 0), len(by_image) - 1)]
        by_seed = np.bincount(self._seed, weights * saved) / np.bincount(self._seed, weights)
        if len(by_seed) > 1:
            further.append(Spread(by_seed.var(ddof=1) / len(by_seed), len(by_seed) - 1))
        return Gain(float(by_seed.mean()), sampling, tuple(further))

    def _clusters(self, clusters: Array) -> tuple[Array, float, float]:
        """Their codes, the factor that unbiases their summed squares, and degrees of freedom."""
        codes, stratum = _codes(clusters), self._stratum
        # Taking out a domain's mean also takes out the noise of a cluster that fills the domain.
        shared = _codes(codes, stratum)
        kept = 1 - np.bincount(shared)[shared] / np.bincount(stratum)[stratum]
        # At worst a cluster's samples move as one, so its variance grows as its size squared.
        size = np.bincount(codes, self._weights)
        whole, left = size**2, size * np.bincount(codes, self._weights * kept)
        if not left.any():
            return codes, 0, 1
        return codes, whole.sum() / left.sum(), left.sum() ** 2 / (left * whole).sum()


def class_runs(labels: Array) -> Array:
    """For each sample, the number of the run of one class that it lies in."""
    return np.diff(labels, prepend=-1).astype(bool).cumsum()


def _codes(first: Array, second: Array | None = None) -> Array:
    """Numbers from 0 for the distinct values of a column, or of a pair of columns."""
    values = first if second is None else first.astype(np.int64) * (int(second.max()) + 1) + second
    if values.max() < 10 * len(values):  # counting is much faster than sorting
        return (np.bincount(values).astype(bool).cumsum() - 1)[values]
    return np.unique(values, return_inverse=True)[1]


# MERGED verdict.py: Whether a learner beats its baseline, from a 95% interval on the gain.


class Verdict(NamedTuple):
    verdict: Literal["helps", "hurts", "unclear"]
    gain: float
    """The baseline's error less the learner's, from -1 to 1."""
    low: float
    high: float


def judge(gain: Gain, alpha: float = 0.05) -> Verdict:
    margin = gain.margin(alpha)
    low, high = max(gain.value - margin, -1), min(gain.value + margin, 1)
    return Verdict(
        "helps" if low > 0 else "hurts" if high < 0 else "unclear", gain.value, low, high
    )


def baselines_among(groups: list[Group], name: str | None) -> list[Group]:
    """The learners that `--baseline` names. Without it, they are the frozen model's."""
    if name is None:
        return [group for group in groups if group.is_source]
    return [group for group in groups if group.name == name] or [
        group for group in groups if group.is_called(name)
    ]


def baseline_for(group: Group, baselines: list[Group]) -> Group | None:
    """Of several, the one at the same point of the sweep, or else the one in the same folder."""
    if not baselines or group in baselines:
        return None
    sweep, seeds = group.record.sweep.items(), set(group.seeds)
    likeness = {
        other: (
            not seeds.isdisjoint(other.seeds),
            other.record.sweep.items() <= sweep,
            other.folder == group.folder,
        )
        for other in baselines
    }
    nearest = [other for other in baselines if likeness[other] == max(likeness.values())]
    if len(nearest) > 1 and not nearest[0].is_source:  # frozen models all predict alike
        names = some([repr(other.name) for other in nearest])
        raise InputError(
            f"the baseline of {group.name!r} could be any of {names}; name one in full"
        )
    return nearest[0]
