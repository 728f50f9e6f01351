"""This module runs the members of `steady`: the frozen model, and its adapted versions.

Besides the members' answers, `run` returns each image's *prospect*, which is the log-odds in
favour of adapting before any adapted answer is looked at. It is 0 or less if nothing suggests a
gain.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.parts.image_statistics import (
    batch_norms_in_order,
    observe_statistics,
    running_statistics,
    statistics_for_each_image,
)
from streamtta.learners.steady.finite import centre_logits, is_masked, zero_non_finite
from streamtta.learners.steady.neighbours import Neighbours
from streamtta.learners.steady.recent_rows import RecentRows
from streamtta.learners.steady.shift import measure_shift
from streamtta.models.classifier import BatchNorm, Classifier, Prediction

# These turn the logarithm of the shift, or of the number of classes, into log-odds.
SHIFT_WEIGHT = 3.5
CLASS_COUNT_WEIGHT = 2.8


class BatchNormMembers:
    """These members replace the source's statistics in BatchNorm with those of the neighbours.

    Early layers respond to an image's style, and late ones to its class. So `early`, which changes
    only the first half of the layers, still works if some classes are much more common than others.
    `full` changes them all.

    `widths` gives the columns that the members need in the memory, and their widths.
    """

    names = ("frozen", "early", "full")

    def __init__(self, early: Sequence[BatchNorm], layers: Sequence[BatchNorm]) -> None:
        self._early, self._all = early, layers
        self.widths = {
            "frozen_moments": sum(_widths(early)),
            "deviations": len(early),
            "early_moments": sum(_widths(early)),
            "full_moments": sum(_widths(layers)),
        }

    def run(
        self,
        model: Classifier,
        images: Tensor,
        neighbours: Neighbours,
        memory: RecentRows,
        rows: dict[str, Tensor],
    ) -> tuple[tuple[Prediction, ...], Tensor]:
        """Return each member's answer, and each image's prospect, which grows with its shift."""
        with observe_statistics(self._early) as statistics:
            frozen = model(images)
        shift = measure_shift(self._early, statistics, neighbours.weights, memory, rows)
        early, rows["early_moments"] = normalise(
            model, images, self._early, neighbours.closest(), memory["early_moments"]
        )
        full, rows["full_moments"] = normalise(
            model, images, self._all, neighbours.latest(), memory["full_moments"]
        )
        return (frozen, early, full), SHIFT_WEIGHT * shift


class LogitMembers:
    """Without BatchNorm, the one adapted member halves the frozen model's bias to some classes."""

    names = ("frozen", "logits")

    def __init__(self, classes: int) -> None:
        self.widths = {"logits": classes}

    def run(
        self,
        model: Classifier,
        images: Tensor,
        neighbours: Neighbours,
        memory: RecentRows,
        rows: dict[str, Tensor],
    ) -> tuple[tuple[Prediction, ...], Tensor]:
        """Return each member's answer, and each image's prospect.

        Such a model keeps no statistics of its source data, so a shift cannot be measured. But if
        the answers cover many classes, none of them is common, and reducing the bias does little
        harm. The prospect therefore grows with the effective number of classes.
        """
        frozen = model(images)
        masked = is_masked(frozen.logits)
        rows["logits"] = centre_logits(frozen.logits, masked)
        logits = memory.followed_by("logits", zero_non_finite(rows["logits"]))
        halfway = (rows["logits"] + _standardise(logits, neighbours.weights)) / 2
        class_count = 1 / neighbours.chance_of_same_class(logits.argmax(1), model.classes)
        adapted = Prediction(frozen.logits.where(masked, halfway), frozen.features)
        return (frozen, adapted), CLASS_COUNT_WEIGHT * class_count.log()


def members_of(model: Classifier) -> BatchNormMembers | LogitMembers:
    """Return the members that suit a model, which depends on whether it normalises feature maps."""
    layers, on_maps = batch_norms_in_order(model), batch_norms_in_order(model, min_dimensions=3)
    if not on_maps:
        return LogitMembers(model.classes)
    # `early` takes half as many layers as `full`, and only layers that normalise feature maps.
    return BatchNormMembers(on_maps[: math.ceil(len(layers) / 2)], layers)


def normalise(
    model: Classifier, images: Tensor, layers: Sequence[BatchNorm], weights: Tensor, stored: Tensor
) -> tuple[Prediction, Tensor]:
    """Classify each image with its neighbours' statistics in these layers.

    `stored` holds the moments of the remembered images. The images' own moments are returned beside
    the answer. Moments are taken about the source's mean, which keeps the variance accurate.
    """
    of_memory, of_batch = weights.split([len(stored), len(images)], 1)
    remembered = (of_memory @ stored).split(_widths(layers), 1)
    own = []

    def pool(layer: int, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        source_mean, _ = running_statistics(layers[layer])
        offset = mean - source_mean
        own.append(torch.cat([offset, variance.addcmul(offset, offset)], 1))
        first, second = remembered[layer].addmm(of_batch, zero_non_finite(own[-1])).chunk(2, 1)
        return source_mean + first, second.addcmul(first, first, value=-1).clamp(min=0)

    with statistics_for_each_image(layers, pool):
        return model(images), torch.cat(own, 1)


def _widths(layers: Sequence[BatchNorm]) -> list[int]:
    """Return the number of moments at each layer, which is two for each channel."""
    return [2 * layer.num_features for layer in layers]


def _standardise(logits: Tensor, weights: Tensor) -> Tensor:
    """Return the batch's logits, shifted and scaled by the statistics of their neighbours.

    Every class gets a mean of 0 and the same variance. Shifting the logits is the same as moving
    the features' mean.
    """
    remembered = len(logits) - len(weights)
    # An image gets no weight for itself, since its top logit would otherwise count against it.
    others = F.normalize(weights.tril(remembered - 1) + weights.triu(remembered + 1), p=1)
    mean = others @ logits
    variance = (others @ logits.square() - mean.square()).clamp(min=0)
    # The floor keeps a class that hardly varies among a few neighbours from being magnified.
    deviation = (variance + 0.05 * variance.mean(1, keepdim=True) + 1e-4).sqrt()
    return (logits[remembered:] - mean) / deviation * deviation.mean(1, keepdim=True)
