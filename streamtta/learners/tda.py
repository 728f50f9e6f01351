"""This module implements TDA (Karmanov et al., CVPR 2024)."""

from __future__ import annotations

import math
from typing import NamedTuple, Self

import torch
from pydantic import NonNegativeFloat, model_validator
from torch import Tensor
from torch.nn import functional as F

from streamtta.errors import InputError
from streamtta.learners.base import Batch, Current, Diagnostics, Learner, LearnerOptions
from streamtta.learners.parts.class_cache import ClassCache
from streamtta.learners.parts.losses import entropy
from streamtta.learners.parts.options import Count
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.settings import Share


class TdaOptions(LearnerOptions):
    positive_shots: Count = 3
    """The positive cache keeps this many of each class's most confident samples."""
    positive_weight: NonNegativeFloat = 2
    """This is the weight of the positive cache's votes (the paper's alpha). The authors choose it
    for each data set, and the default is their value for ImageNet."""
    positive_sharpness: NonNegativeFloat = 5
    """This sets how fast a positive vote falls with the cosine distance (the paper's beta)."""
    negative_shots: Count = 2
    """The negative cache keeps this many of each class's uncertain samples."""
    negative_weight: NonNegativeFloat = 0.117
    """This is the weight of the negative cache's votes."""
    negative_sharpness: NonNegativeFloat = 1
    """This sets how fast a negative vote falls with the cosine distance."""
    negative_entropy: tuple[Share, Share] = (0.2, 0.5)
    """A sample enters the negative cache if its entropy, divided by log2 of the number of classes,
    lies between these bounds."""
    negative_probability: Share = 0.03
    """A sample in the negative cache votes against each class to which it gave more than this
    probability."""

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.negative_entropy[0] > self.negative_entropy[1]:
            raise ValueError("`negative_entropy` must give its lower bound first")
        return self


@register_learner("tda")
class Tda(Learner):
    """TDA changes no weight of a zero-shot model, and lets cached samples vote on the classes.

    >>> streamtta.check_learner(streamtta.learners.Tda, norm="zero-shot", positive_weight=1)
    """

    Options = TdaOptions
    options: TdaOptions
    takes_single_images = True

    def __init__(self, model: Classifier, options: TdaOptions) -> None:
        super().__init__(model, options)
        # The weights of the votes suit only the logits of a zero-shot model. A `meta` tensor has no
        # values, so its length cannot be checked.
        length = model(torch.zeros(1, 3, *model.size, device=model.device)).features.norm()
        if not length.is_meta and abs(length - 1) > 0.02:
            raise InputError(
                "it adapts a zero-shot model, whose features have unit length; give a CLIP or "
                "SigLIP model `prompts`"
            )
        classes, width = model.classes, model.width
        self.positive = ClassCache(classes, options.positive_shots, width, model.device)
        self.negative = ClassCache(classes, options.negative_shots, width + classes, model.device)
        """A row is a sample's features, then a mask of the classes that it votes against."""

    def predict(self, images: Tensor) -> Prediction:
        """Classify a batch as if its images arrived one at a time. The caches do not change.

        Each image gets the votes that the caches would give after learning from the batch up to and
        including that image.
        """
        output, options = self.model(images), self.options
        positive, negative = self._entries(output)

        held, new = self._votes(self.positive, positive, options.positive_sharpness)
        support = held.sum(2) + new @ F.one_hot(positive.labels, self.model.classes).to(new.dtype)

        held, new = self._votes(self.negative, negative, options.negative_sharpness)
        masks = torch.cat([self.negative.rows.flatten(0, 1), negative.rows])[:, self.model.width :]
        doubt = torch.cat([held.flatten(1), new], 1) @ masks

        change = options.positive_weight * support - options.negative_weight * doubt
        return Prediction(output.logits + change, output.features, (output,))

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        positive, negative = self._entries(current().passes[0])
        self.positive.add(*positive)
        self.negative.add(*negative)
        return {"unsure_share": negative.entropies.isfinite().float().mean()}

    def _entries(self, output: Prediction) -> tuple[Entries, Entries]:
        """Return the batch's candidate entries for the positive cache and the negative cache."""
        labels, entropies = output.logits.argmax(1), entropy(output.logits)
        # The authors divide an entropy in nats by the highest possible entropy in bits.
        low, high = (math.log2(self.model.classes) * x for x in self.options.negative_entropy)
        unsure = torch.where((low < entropies) & (entropies < high), entropies, torch.inf)
        mask = output.logits.softmax(1) > self.options.negative_probability
        rows = torch.cat([output.features, mask.to(output.features.dtype)], 1)
        return Entries(output.features, labels, entropies), Entries(rows, labels, unsure)

    def _votes(self, cache: ClassCache, batch: Entries, sharpness: float) -> tuple[Tensor, Tensor]:
        """Return how strongly each cached row, and each row of the batch, votes on each image."""
        rows, labels, entropies = batch
        features, keys = rows[:, : self.model.width], cache.rows[..., : self.model.width]
        is_held, is_new = cache.contents_after_each(labels, entropies)

        def affinity(cosines: Tensor, present: Tensor) -> Tensor:
            return torch.where(present, (sharpness * (cosines - 1)).exp(), 0)

        held = affinity(torch.tensordot(features, keys, ([1], [2])), is_held)
        return held, affinity(features @ features.T, is_new)


class Entries(NamedTuple):
    """These are a batch's candidates for a cache: each sample's row, pseudo-label and entropy."""

    rows: Tensor
    labels: Tensor
    entropies: Tensor
