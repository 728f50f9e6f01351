"""Drawing images without replacement, and estimating a gain from those that get a label.

Each image has an exponential clock that runs as fast as its weight, and images are asked about in
the order in which their clocks ring. This is the bottom-k sampling of Cohen and Kaplan.
docs/labels.md explains it, and scripts/simulate_asking.py measures its coverage.
"""

from dataclasses import dataclass
from math import ceil
from statistics import NormalDist

import numpy as np

from streamtta.results.metrics.comparison import ALPHA
from streamtta.results.metrics.intervals import Gain, Spread
from streamtta.results.metrics.series import Array

_UNSEEN = 3
"""So many more disagreements count as noise, or a handful would look like certainty."""
_POWER = 0.8


def weights_for(stakes: list[Array]) -> Array:
    """`stakes` has for each learner how often it departs from the source on each image.

    These weights give the least sum of the learners' variances, each taken relative to how often
    it disagrees. So a learner that seldom disagrees is not crowded out.
    """
    return np.sqrt(
        sum((own**2 / own.sum() for own in stakes if own.any()), np.zeros(len(stakes[0])))
    )


def in_random_order(weights: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """The images that have any weight, in the order in which to ask, and their clocks."""
    images = np.flatnonzero(weights)
    clocks = rng.exponential(size=len(images)) / weights[images]
    order = clocks.argsort()
    return images[order], clocks[order]


def chances_of(weights: Array, clocks: Array, answered: Array) -> Array:
    """Each image's chance of landing on an answered row, given the clocks of all the others.

    It is exact for any set of rows, so a file may stop short, have gaps, or span several rounds.
    """
    rows, padded = np.arange(len(clocks)), np.concatenate([[0], clocks, [np.inf]])

    def lands_from(row: int) -> Array:
        """To land there or later, it must ring after `row` of the others."""
        return np.asarray(np.exp(-weights * padded[row + (row > rows)]))

    edges = np.flatnonzero(np.diff(answered, prepend=False, append=False)).reshape(-1, 2)
    chances = np.zeros(len(clocks))
    for start, stop in edges:
        chances += lands_from(start) - lands_from(stop)
    return chances.clip(min=1e-100)


@dataclass(frozen=True)
class Estimate:
    """Each array has an entry for each image on which two learners disagree."""

    saved: Array
    """The share of the stream's errors that the learner saves there. 0 without an answer."""
    stakes: Array
    """The most that it could save or lose there."""
    skipped: Array
    """This is the stake of an image that was reached and got no label, and 0 for the others."""
    chances: Array
    answers: int
    rounds: int

    @property
    def gain(self) -> Gain:
        """Horvitz and Thompson's estimate, which is unbiased."""
        # Whoever asks again until a verdict is clear has several chances of a wrong one.
        variance = self._variance * (_quantile(self.rounds) / _quantile(1)) ** 2
        # People skip hard images, so a skipped one may be a gain or a loss of its whole stake.
        value, slack = (float(np.sum(each / self.chances)) for each in (self.saved, self.skipped))
        return Gain(value, (Spread(variance, self.answers),), (), slack)

    def labels_wanted(self, left: int) -> int | None:
        """For one more round to be clear, if the gain is as estimated. None if all may not do."""
        gain, quantile = abs(self.gain.value) - self.gain.slack, _quantile(self.rounds + 1)
        if not left or gain <= 0:
            return None
        floor = float(np.sum(self.saved**2 / self.chances) + _UNSEEN * np.mean(self.stakes**2))
        if (gain / quantile) ** 2 <= floor:
            return None
        wanted = (gain / (quantile + NormalDist().inv_cdf(_POWER))) ** 2
        # The draw's part of the variance goes as 1 / labels, and is gone once all are labelled.
        share = max(wanted - floor, 0) / max(self._variance - floor, 1e-300)
        every = self.answers + left
        labels = 1 / (1 / every + share * (1 / self.answers - 1 / every))
        return min(max(ceil(labels) - self.answers, 1), left)

    @property
    def _variance(self) -> float:
        """Of the draw, and of the stream's own samples, which is what all labels would leave."""
        if not len(self.stakes):
            return 0
        # An image that is all but sure to come before the answered rows must not swamp the rest.
        chances = np.maximum(self.chances, self.chances.mean() / 10)
        usual = np.sum(self.stakes**2 / chances) / chances.sum()
        return float(np.sum(((self.saved + self.skipped) / self.chances) ** 2) + _UNSEEN * usual)


def _quantile(rounds: int) -> float:
    return NormalDist().inv_cdf(1 - ALPHA / rounds / 2)
