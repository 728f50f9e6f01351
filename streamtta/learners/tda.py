"""TDA (Karmanov et al., CVPR 2024)."""

import math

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

Entries = tuple[Tensor, Tensor, Tensor]
"""What a batch offers to a cache: rows, classes and entropies."""


class TdaOptions(LearnerOptions):
    positive_shots: Count = 3
    """How many of its surest samples each class keeps."""
    positive_weight: NonNegativeFloat = 2
    """The authors' alpha for ImageNet. They choose it, and beta, for each data set."""
    positive_sharpness: NonNegativeFloat = 5
    """Their beta: how fast a vote falls with the cosine distance."""
    negative_shots: Count = 2
    negative_weight: NonNegativeFloat = 0.117
    negative_sharpness: NonNegativeFloat = 1
    negative_entropy: tuple[Share, Share] = (0.2, 0.5)
    """The negative cache takes samples whose entropy, over log2 of the classes, lies between."""
    negative_probability: Share = 0.03
    """Such a sample votes against the classes to which it gave more than this."""

    @model_validator(mode="after")
    def _in_order(self) -> "TdaOptions":
        if self.negative_entropy[0] > self.negative_entropy[1]:
            raise ValueError("`negative_entropy` must give its lower bound first")
        return self


@register_learner("tda")
class Tda(Learner):
    """Leaves a zero-shot model alone, and lets cached samples vote for and against classes.

    Args:
        model: The classifier.
        options: `Tda.Options`: the shots, weight and sharpness of each cache, and the bounds of
            the negative one.

    >>> streamtta.check_learner(streamtta.learners.Tda, norm="zero-shot", positive_weight=1)
    """

    Options = TdaOptions
    options: TdaOptions
    takes_single_images = True

    def __init__(self, model: Classifier, options: TdaOptions) -> None:
        super().__init__(model, options)
        # Its weights are in the units of such a model's logits. `meta` tensors have no length.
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
        """As if they came one by one: each image sees those before it, and itself."""
        output, options = self.model(images), self.options
        positive, negative = self._entries(output)

        held, new = self._votes(self.positive, positive, options.positive_sharpness)
        support = held.sum(2) + new @ F.one_hot(positive[1], self.model.classes).to(new.dtype)

        held, new = self._votes(self.negative, negative, options.negative_sharpness)
        masks = torch.cat([self.negative.rows.flatten(0, 1), negative[0]])[:, self.model.width :]
        doubt = torch.cat([held.flatten(1), new], 1) @ masks

        change = options.positive_weight * support - options.negative_weight * doubt
        return Prediction(output.logits + change, output.features, (output,))

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        positive, negative = self._entries(current().passes[0])
        self.positive.add(*positive)
        self.negative.add(*negative)
        return {"unsure_share": negative[2].isfinite().float().mean()}

    def _entries(self, seen: Prediction) -> tuple[Entries, Entries]:
        labels, entropies = seen.logits.argmax(1), entropy(seen.logits)
        # The authors divide an entropy in nats by the highest possible in bits.
        low, high = (math.log2(self.model.classes) * x for x in self.options.negative_entropy)
        unsure = torch.where((low < entropies) & (entropies < high), entropies, torch.inf)
        mask = seen.logits.softmax(1) > self.options.negative_probability
        rows = torch.cat([seen.features, mask.to(seen.features.dtype)], 1)
        return (seen.features, labels, entropies), (rows, labels, unsure)

    def _votes(self, cache: ClassCache, batch: Entries, sharpness: float) -> tuple[Tensor, Tensor]:
        """For each image, the weights of the cache's rows and of the batch's."""
        rows, labels, entropies = batch
        features, keys = rows[:, : self.model.width], cache.rows[..., : self.model.width]
        cosines = torch.tensordot(features, keys, ([1], [2])), features @ features.T
        held, new = (
            torch.where(present, (sharpness * (cosine - 1)).exp(), 0)
            for present, cosine in zip(
                cache.as_they_arrive(labels, entropies), cosines, strict=True
            )
        )
        return held, new
