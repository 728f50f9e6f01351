"""This module implements EATA (Niu et al., ICML 2022).

Without source images there is no Fisher regulariser, and the method is the paper's ETA.
"""

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.base import Batch, Current, Diagnostics, Learner
from streamtta.learners.parts.losses import entropy
from streamtta.learners.parts.optimizer import (
    OptimizerOptions,
    make_optimizer,
    norm_parameters,
    optimizer_step,
)
from streamtta.learners.parts.teacher import snapshot
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction

# These are the published settings for CIFAR-10, CIFAR-100, DomainNet-126 and ImageNet. The first
# and last come from the authors, and the others from the reference benchmark in docs/learners.md.
_CLASSES = np.array([10, 100, 126, 1000])
_SIMILARITY_MARGINS = np.array([0.4, 0.1, 0.1, 0.05])
_FISHER_WEIGHTS = np.array([1, 1, 2000, 2000])


class EataOptions(OptimizerOptions):
    entropy_margin: PositiveFloat = 0.4
    """A sample is reliable if its entropy is below this share of the highest possible entropy."""
    similarity_margin: PositiveFloat | Literal["auto"] = "auto"
    """A sample is redundant if its prediction has at least this cosine similarity to the running
    mean prediction of the samples trained on so far. `auto` goes from 0.4 for 10 classes to 0.05
    for 1,000."""
    fisher_weight: NonNegativeFloat | Literal["auto"] = "auto"
    """This is the weight of the Fisher regulariser, which needs `source_data`. `auto` is 1 for up
    to 100 classes, and 2,000 for 126 classes or more."""


@register_learner("eata")
class Eata(Learner):
    """EATA is Tent on reliable, non-redundant samples, with a Fisher term against forgetting.

    >>> streamtta.check_learner(streamtta.learners.Eata, steps=2, fisher_weight=1)
    """

    Options = EataOptions
    options: EataOptions
    uses_source_data_by_default = True

    def __init__(self, model: Classifier, options: EataOptions) -> None:
        super().__init__(model, options)
        margin, weight = options.similarity_margin, options.fisher_weight
        classes = model.classes
        self._similarity_margin = (
            published_similarity_margin(classes) if margin == "auto" else margin
        )
        self._fisher_weight = published_fisher_weight(classes) if weight == "auto" else weight
        self._trained = list(norm_parameters(model).values())
        self._source = snapshot(self._trained)
        self.optimizer = make_optimizer(model, self._trained, options)
        self.mean_probabilities: Tensor | None = None
        self.fisher: list[Tensor] = []

    def predict(self, images: Tensor) -> Prediction:
        return self.model(images, "batch")

    def study_source(self, batches: Iterable[Batch]) -> None:
        """Estimate each parameter's Fisher information, as the mean of its squared gradients."""
        self.fisher = [torch.zeros_like(parameter) for parameter in self._source]
        for count, batch in enumerate(batches, 1):
            logits = self.predict(batch.images).logits
            loss = F.cross_entropy(logits, logits.argmax(1))
            gradients = torch.autograd.grad(loss, self._trained, materialize_grads=True)
            for mean, gradient in zip(self.fisher, gradients, strict=True):
                mean.lerp_(gradient**2, 1 / count)

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        logits = current().logits
        entropies, probabilities = entropy(logits), logits.detach().softmax(1)
        margin = self.options.entropy_margin * math.log(self.model.classes)
        chosen = entropies < margin
        if self.mean_probabilities is not None:
            similarity = F.cosine_similarity(self.mean_probabilities[None], probabilities)
            chosen &= similarity < self._similarity_margin
        rows = chosen.nonzero()[:, 0]  # Only this line makes the CPU wait for a GPU.
        if not len(rows):
            return {"chosen_share": 0.0}

        mean, earlier = probabilities[rows].mean(0), self.mean_probabilities
        self.mean_probabilities = mean if earlier is None else earlier.lerp(mean, 0.1)
        loss = (entropies * (margin - entropies.detach()).exp())[rows].mean()
        # `fisher` is empty without source data.
        for fisher, now, source in zip(self.fisher, self._trained, self._source, strict=False):
            loss = loss + self._fisher_weight * (fisher * (now - source) ** 2).sum()
        optimizer_step(self.optimizer, loss)
        return {"chosen_share": chosen.float().mean(), "loss": loss}


def published_similarity_margin(classes: int) -> float:
    """Return the published margin for this many classes, or interpolate it for another number.

    A confident prediction has a cosine of 1 / sqrt(classes) with a uniform mean, so a margin far
    below that rejects every sample. Each published margin is from 1 to 1.6 times that cosine.
    """
    return _interpolate(classes, _SIMILARITY_MARGINS * np.sqrt(_CLASSES)) / math.sqrt(classes)


def published_fisher_weight(classes: int) -> float:
    """Return the published weight for this many classes, or interpolate between the nearest two."""
    return _interpolate(classes, _FISHER_WEIGHTS)


def _interpolate(classes: int, values: np.ndarray) -> float:
    """Interpolate on logarithmic scales, and keep the nearest value beyond either end."""
    return math.exp(np.interp(math.log(classes), np.log(_CLASSES), np.log(values)))
