"""A mixture of two Gaussians in one dimension, fitted by expectation-maximisation."""

import math

import torch
from torch import Tensor

_K_MEANS_ROUNDS = 10
_MAX_ROUNDS = 50
_TOLERANCE = 1e-3
_VARIANCE_FLOOR = 1e-6
_TINY = 1e-10


def fit_mixture(values: Tensor) -> Tensor:
    """Rows of shares, means and variances, (3, 2), for values from 0 to 1.

    The start from k-means, the stopping rule and the floor are scikit-learn's, which the
    authors of CNG-SFDA call.
    """
    mixture = _maximise(values, _two_means(values))
    previous = values.new_tensor(-math.inf)
    settled = values.new_zeros((), dtype=torch.bool)
    for _ in range(_MAX_ROUNDS):
        joint = _log_joint(mixture, values)
        likelihood = torch.logaddexp(*joint)
        mixture = torch.where(settled, mixture, _maximise(values, (joint - likelihood).exp()))
        mean = likelihood.mean()
        settled, previous = settled | ((mean - previous).abs() < _TOLERANCE), mean
        if settled.is_cpu and settled:  # elsewhere, asking would stall the device
            break
    return mixture


def high_posterior(mixture: Tensor, values: Tensor) -> Tensor:
    """How likely each value is to come from the component with the higher mean."""
    first, second = _log_joint(mixture, values)
    means = mixture[1]
    return torch.where(means[1] >= means[0], second - first, first - second).sigmoid()


def _two_means(values: Tensor) -> Tensor:
    threshold, total = values.mean(), values.sum()
    for _ in range(_K_MEANS_ROUNDS):
        high = (values >= threshold).float()
        count, high_total = high.sum(), high @ values
        low_mean = (total - high_total) / (len(values) - count + _TINY)
        threshold = (low_mean + high_total / (count + _TINY)) / 2
    return torch.stack([1 - high, high])


def _maximise(values: Tensor, membership: Tensor) -> Tensor:
    counts = membership.sum(1) + _TINY
    means = membership @ values / counts
    variances = (membership * (values - means[:, None]) ** 2).sum(1) / counts + _VARIANCE_FLOOR
    return torch.stack([counts / len(values), means, variances])


def _log_joint(mixture: Tensor, values: Tensor) -> Tensor:
    shares, means, variances = mixture[:, :, None]
    scale = shares.log() - 0.5 * (2 * math.pi * variances).log()
    return scale - (values - means) ** 2 / (2 * variances)
