"""This module measures how far images have shifted from a model's source data.

BatchNorm keeps the mean and the variance that each channel had on the source data. This module
takes a channel's statistics in units in which those are 0 and 1.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from streamtta.learners.parts.image_statistics import running_statistics
from streamtta.learners.steady.recent_rows import RecentRows
from streamtta.models.classifier import BatchNorm

MIN_SHIFT, MAX_SHIFT = 0.05, 20
"""At each layer, a shift counts only between these limits."""
STRAY_WEIGHT = 1.5
"""An image that is nearer to the source data than to its neighbours has its shift lowered. This
sets by how much."""
TINY_VARIANCE = 1e-5


def measure_shift(
    layers: Sequence[BatchNorm],
    statistics: Sequence[tuple[Tensor, Tensor]],
    weights: Tensor,
    memory: RecentRows,
    rows: dict[str, Tensor],
) -> Tensor:
    """Return the logarithm of each image's shift, in units of `MIN_SHIFT`.

    The shift is the neighbours' squared distance from the source data, divided by their own spread.
    A skew of the classes moves the statistics about as far as images differ from each other, and a
    new domain moves them much further. The result is lowered for an image that is nearer to the
    source data than to its neighbours.

    Args:
        layers: The shift is averaged over these layers.
        statistics: These are the images' own means and variances there, in the frozen model.
    """
    means, variances = _in_source_units(layers, statistics)
    rows["frozen_moments"] = torch.cat([means, variances + means.square()], 1)
    mean, square = memory.weighted_sum("frozen_moments", rows["frozen_moments"], weights).chunk(
        2, 1
    )
    variance = (square - mean.square()).clamp(min=1e-7)

    def by_layer(values: Tensor) -> Tensor:
        parts = values.split([layer.num_features for layer in layers], 1)
        return torch.stack([part.mean(1) for part in parts], 1).clamp(min=1e-6)

    # The first term is the change of the mean, in units halfway between the two domains' standard
    # deviations. The second is the change of the standard deviation.
    distance = by_layer(mean.square() / variance.sqrt() + variance.log().square() / 4)
    rows["deviations"] = by_layer(
        _deviation((means - mean) / variance.sqrt(), variances / variance)
    )
    spread = memory.weighted_sum("deviations", rows["deviations"], weights)
    shift = (distance / spread).clamp(MIN_SHIFT, MAX_SHIFT) / MIN_SHIFT
    # A clean image can stray into the cluster of a shifted domain, and must not share its shift.
    stray = (rows["deviations"] / by_layer(_deviation(means, variances))).log().mean(1).clamp(min=0)
    return shift.log().mean(1) - STRAY_WEIGHT * stray


def _in_source_units(
    layers: Sequence[BatchNorm], statistics: Sequence[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Return the images' means and variances, with the channels of all layers side by side."""
    source = [running_statistics(layer) for layer in layers]
    source_mean, source_variance = (torch.cat(each) for each in zip(*source, strict=True))
    means, variances = (torch.cat(each, 1) for each in zip(*statistics, strict=True))
    unit = source_variance + TINY_VARIANCE
    return (means - source_mean) / unit.sqrt(), (variances + TINY_VARIANCE) / unit


def _deviation(means: Tensor, variances: Tensor) -> Tensor:
    """Return the squared distance of an image's first two moments from 0 and 1."""
    return means.square() + (variances + means.square() - 1).square() / 4
