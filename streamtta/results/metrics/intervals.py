"""This module estimates one learner's gain over another, with a confidence interval and a verdict.

The gain is the baseline's error minus the learner's, on the same samples. Neighbouring samples are
correlated, so the variance is cluster-robust: residuals are summed within clusters of samples
before they are squared. docs/reports.md explains the method, and scripts/simulate_coverage.py
measures its coverage.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from streamtta.results.metrics.series import Array

ALPHA = 0.05
"""This is the significance level of a report's intervals and tests."""

_STRETCH_COUNTS = (20, 10)
"""The stream is cut once into 20 and once into 10 equal stretches, which serve as clusters.

Short stretches give a steadier estimate, and long ones capture more of a slow correlation.
"""
_MIN_STRATUM_SIZE = 5
"""In a mean over classes, the domains with fewer samples of a class than this form one stratum.

A stratum is a set of samples that share a fitted mean. A mean for each such domain would fit its
few samples too well, and hide their noise.
"""


class Samples(NamedTuple):
    """These are the graded samples of one or more seeds, in stream order, as integer columns."""

    seed: Array
    segment: Array
    domain: Array
    label: Array
    image: Array

    def take(self, rows: Array) -> "Samples":
        return Samples(*(column[rows] for column in self))


class Variance(NamedTuple):
    """This is an estimated variance, with its degrees of freedom."""

    value: float
    degrees_of_freedom: float

    def margin(self, alpha: float) -> float:
        """Return the half-width of the t interval at the significance level `alpha`."""
        from scipy.special import stdtrit  # It is slow to import, and `run` does not need it.

        quantile = stdtrit(max(self.degrees_of_freedom, 1), 1 - alpha / 2)
        return float(quantile * np.sqrt(self.value))


@dataclass(frozen=True)
class Gain:
    """A gain is the baseline's error minus the learner's, with its uncertainty."""

    value: float
    """The value is a share of the samples, so 0.1 is ten percentage points."""
    sampling_variances: tuple[Variance, ...]
    """Each way of clustering the samples gives one variance. The widest interval is used."""
    added_variances: tuple[Variance, ...]
    """These add to the sampling noise. They come from repeated images and from seeds."""
    skip_margin: float = 0
    """The interval is this much wider on each side, for drawn images that a person skipped."""

    def margin(self, alpha: float = ALPHA) -> float:
        """Return the half-width of the confidence interval at the significance level `alpha`."""
        widest = max(variance.margin(alpha) for variance in self.sampling_variances)
        added = [variance.margin(alpha) for variance in self.added_variances]
        return float(np.linalg.norm([widest, *added])) + self.skip_margin

    def negated(self) -> "Gain":
        return replace(self, value=-self.value)

    def unpaired_difference(self, other: "Gain") -> "Gain":
        """Subtract an estimate that comes from other seeds, whose noise is independent."""
        widest = max(other.sampling_variances, key=lambda variance: variance.margin(ALPHA))
        added = (*self.added_variances, widest, *other.added_variances)
        return Gain(self.value - other.value, self.sampling_variances, added)


class Verdict(NamedTuple):
    """A verdict says whether a learner beats its baseline, with the gain and its interval."""

    verdict: Literal["helps", "hurts", "unclear"]
    gain: float
    low: float
    high: float


def judge(gain: Gain, alpha: float = ALPHA) -> Verdict:
    """Give the verdict, which is `unclear` if the gain's interval contains 0."""
    margin = gain.margin(alpha)
    low, high = max(gain.value - margin, -1), min(gain.value + margin, 1)
    if low > 0:
        return Verdict("helps", gain.value, low, high)
    return Verdict("hurts" if high < 0 else "unclear", gain.value, low, high)


class _Clustering(NamedTuple):
    """This is one way to divide the samples into clusters."""

    codes: Array
    """This gives the number of each sample's cluster."""
    correction: float
    """This factor turns the sum of the clusters' squared residuals into an unbiased variance."""
    degrees_of_freedom: float


class SamplingDesign:
    """A sampling design holds the samples' weights, strata and clusters.

    These are the same for every pair of learners. The gain is a mean over seeds of a mean over
    samples. If `mean_over` is a column, such as the domains, each of its values has equal weight.
    """

    def __init__(self, samples: Samples, mean_over: Array | None = None) -> None:
        self._seed = seed = _factorize(samples.seed)
        self._images = _factorize(samples.image)
        cell = seed if mean_over is None else _factorize(seed, mean_over)
        weights = 1 / np.bincount(cell)[cell]
        self._weights = weights / np.bincount(seed, weights)[seed] / (seed.max() + 1)

        # A stratum is a set of samples with a mean of its own. The scenario fixes the domains, so
        # differences between them are not noise. The same holds for the values of `mean_over`.
        if mean_over is None:
            self._stratum = _factorize(seed, samples.domain)
        else:
            cell_and_domain = _factorize(cell, samples.domain)
            is_large = np.bincount(cell_and_domain)[cell_and_domain] >= _MIN_STRATUM_SIZE
            self._stratum = _factorize(cell, np.where(is_large, samples.domain + 1, 0))

        domains, segments = len(np.unique(samples.domain)), len(np.unique(samples.segment))
        counts = {max(count, 2 * min(domains, segments)) for count in _STRETCH_COUNTS}
        progress = np.concatenate([np.arange(size) / size for size in np.bincount(seed)])
        stretches = [(progress * count + 1e-9).astype(int) for count in counts]
        class_runs = number_class_runs(samples.label)
        clusterings = [self._clustering(clusters) for clusters in (*stretches, class_runs)]
        # If every cluster fills its stratum, that clustering says nothing about the noise.
        self._clusterings = [each for each in clusterings if each.correction] or clusterings

    def gain(self, sample_gains: Array) -> Gain:
        """Estimate the gain and its variances.

        Args:
            sample_gains: 1 where only the baseline is wrong, -1 where only the learner is, else 0.
        """
        weights, stratum = self._weights, self._stratum
        stratum_means = np.bincount(stratum, sample_gains) / np.bincount(stratum)
        residuals = weights * (sample_gains - stratum_means[stratum])
        # Add the variance of two extra disagreements, so that a few cannot give a clear verdict.
        pseudo_count_variance = 2 * float(np.average(weights**2, weights=weights**2))
        sampling = []
        for codes, correction, degrees_of_freedom in self._clusterings:
            squares = float(np.sum(np.bincount(codes, residuals) ** 2))
            variance = correction * squares + pseudo_count_variance
            sampling.append(Variance(variance, degrees_of_freedom))

        by_image = np.bincount(self._images, residuals)
        from_repeats = max(np.sum(by_image**2) - np.sum(residuals**2), 0)
        added = [Variance(from_repeats, len(by_image) - 1)]
        by_seed = np.bincount(self._seed, weights * sample_gains) / np.bincount(self._seed, weights)
        if len(by_seed) > 1:
            added.append(Variance(by_seed.var(ddof=1) / len(by_seed), len(by_seed) - 1))
        return Gain(float(by_seed.mean()), tuple(sampling), tuple(added))

    def _clustering(self, clusters: Array) -> _Clustering:
        codes, stratum = _factorize(clusters), self._stratum
        # Subtracting a stratum's mean also removes some of each cluster's noise: the more of the
        # stratum that the cluster fills, the more is removed.
        overlap = _factorize(codes, stratum)
        kept_share = 1 - np.bincount(overlap)[overlap] / np.bincount(stratum)[stratum]
        # At worst a cluster is perfectly correlated, so its variance grows as its size squared.
        size = np.bincount(codes, self._weights)
        full, kept = size**2, size * np.bincount(codes, self._weights * kept_share)
        if not kept.any():
            return _Clustering(codes, 0, 1)
        return _Clustering(codes, full.sum() / kept.sum(), kept.sum() ** 2 / (kept * full).sum())


def number_class_runs(labels: Array) -> Array:
    """Give consecutive samples of one class the same number: labels 7, 7, 3, 7 give 1, 1, 2, 3."""
    return np.diff(labels, prepend=-1).astype(bool).cumsum()


def _factorize(first: Array, second: Array | None = None) -> Array:
    """Number the distinct values of a column, or of a pair of columns, from 0."""
    values = first if second is None else first.astype(np.int64) * (int(second.max()) + 1) + second
    if values.max() < 10 * len(values):  # Counting is much faster than sorting.
        return (np.bincount(values).astype(bool).cumsum() - 1)[values]
    return np.unique(values, return_inverse=True)[1]
