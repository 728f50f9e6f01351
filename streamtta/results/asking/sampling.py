"""This module samples images without replacement, and estimates a gain from their labels.

Each image gets a *clock*, which is an exponential random variable whose rate is the image's weight.
Images are asked about from the lowest clock to the highest. This is the bottom-k sampling of Cohen
and Kaplan. docs/labels.md explains it, and scripts/simulate_asking.py measures its coverage.
"""

from dataclasses import dataclass
from math import ceil
from statistics import NormalDist

import numpy as np

from streamtta.results.metrics.intervals import ALPHA, Gain, Variance
from streamtta.results.metrics.series import Array

_PSEUDO_COUNT = 3
"""The variance is computed as if the labels had shown this many more disagreements. Otherwise, a
handful of labelled disagreements could give a clear verdict.
"""
_POWER = 0.8
"""The advised number of further labels gives a clear verdict with this probability."""


def sampling_weights(disagreements: list[Array]) -> Array:
    """Return each image's weight, from how often each learner disagrees with the source on it.

    These weights minimise the sum of the learners' variances, each taken relative to how often that
    learner disagrees. So a learner that seldom disagrees is not crowded out.
    """
    squares = np.zeros(len(disagreements[0]))
    for counts in disagreements:
        if counts.any():
            squares += counts**2 / counts.sum()
    return np.sqrt(squares)


def random_order(weights: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the images sorted by their clocks, and the clocks. Omit images of weight 0."""
    images = np.flatnonzero(weights)
    clocks = rng.exponential(size=len(images)) / weights[images]
    order = clocks.argsort()
    return images[order], clocks[order]


def inclusion_probabilities(weights: Array, clocks: Array, included: Array) -> Array:
    """Return each image's probability of being included, given the clocks of the other images.

    Sorting the images by their clocks puts each in a row, and `included` marks the rows that count.
    The result is exact for any set of rows. So the answers may end early, have gaps, or come from
    several rounds of labelling.
    """
    rows, padded = np.arange(len(clocks)), np.concatenate([[0], clocks, [np.inf]])

    def lands_at_or_after(row: int) -> Array:
        """Return each image's probability of having at least `row` other images before it."""
        return np.exp(-weights * padded[row + (row > rows)])

    stretches = np.flatnonzero(np.diff(included, prepend=False, append=False)).reshape(-1, 2)
    probabilities = np.zeros(len(clocks))
    for start, stop in stretches:
        probabilities += lands_at_or_after(start) - lands_at_or_after(stop)
    return probabilities.clip(min=1e-100)


@dataclass(frozen=True)
class HorvitzThompson:
    """This unbiased estimator of a gain divides each image's effect by its inclusion probability.

    Each array has an entry for each image on which two learners disagree. An effect is the number
    of errors that the learner saves on an image, as a share of all the stream's samples.
    """

    effects: Array
    """An image without a label has the effect 0."""
    max_effects: Array
    """The learner could save or lose at most this much on an image."""
    skipped_effects: Array
    """This is the maximum effect of an image that was skipped, and 0 for the others."""
    probabilities: Array
    label_count: int
    rounds: int

    @property
    def gain(self) -> Gain:
        value = float(np.sum(self.effects / self.probabilities))
        # Each round is another chance of a wrong verdict, so the interval widens with the rounds.
        variance = self._variance * (_critical_z(self.rounds) / _critical_z(1)) ** 2
        # People skip hard images, so a skipped one may have its maximum effect in either direction.
        skip_margin = float(np.sum(self.skipped_effects / self.probabilities))
        return Gain(value, (Variance(variance, self.label_count),), (), skip_margin)

    def further_labels_needed(self, remaining: int) -> int | None:
        """Return how many more labels would give a clear verdict, if the gain is as estimated.

        Return None if even labelling all the `remaining` images might not be enough.
        """
        gain, z = abs(self.gain.value) - self.gain.skip_margin, _critical_z(self.rounds + 1)
        if not remaining or gain <= 0:
            return None
        # This much variance comes from the stream itself, and stays when every image has a label.
        floor = float(
            np.sum(self.effects**2 / self.probabilities)
            + _PSEUDO_COUNT * np.mean(self.max_effects**2)
        )
        if (gain / z) ** 2 <= floor:
            return None
        target = (gain / (z + NormalDist().inv_cdf(_POWER))) ** 2
        # The rest of the variance is proportional to 1 / labels - 1 / population.
        share_to_keep = max(target - floor, 0) / max(self._variance - floor, 1e-300)
        population = self.label_count + remaining
        labels = 1 / (1 / population + share_to_keep * (1 / self.label_count - 1 / population))
        return min(max(ceil(labels) - self.label_count, 1), remaining)

    @property
    def _variance(self) -> float:
        """Return the variance due to drawing the images, plus the stream's own sampling noise."""
        if not len(self.max_effects):
            return 0
        observed = np.sum(((self.effects + self.skipped_effects) / self.probabilities) ** 2)
        # An image that is almost sure to precede the answered rows has a tiny probability. Clip
        # the probabilities from below, or that one image would dominate the variance.
        probabilities = np.maximum(self.probabilities, self.probabilities.mean() / 10)
        per_disagreement = np.sum(self.max_effects**2 / probabilities) / probabilities.sum()
        return float(observed + _PSEUDO_COUNT * per_disagreement)


def _critical_z(rounds: int) -> float:
    """Return the two-sided critical value, with Bonferroni's correction for the rounds."""
    return NormalDist().inv_cdf(1 - ALPHA / rounds / 2)
