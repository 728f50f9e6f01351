"""This module implements CoTTA (Wang et al., CVPR 2022)."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from streamtta.learners.base import Batch, Current, Diagnostics, Learner
from streamtta.learners.parts.losses import soft_cross_entropy, symmetric_cross_entropy
from streamtta.learners.parts.optimizer import (
    OptimizerOptions,
    make_optimizer,
    optimizer_step,
    weights_and_biases,
)
from streamtta.learners.parts.options import Count, FlipOptions
from streamtta.learners.parts.teacher import frozen_copy, update_ema
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.settings import Share
from streamtta.vision.views import Views


class CottaOptions(FlipOptions, OptimizerOptions):
    lr: NonNegativeFloat = 0.01
    """This is the learning rate."""
    teacher_momentum: Share = 0.999
    """The teacher keeps this share of its weights at each update, and takes the rest from the
    student."""
    restore_share: Share = 0.001
    """At each step, every weight returns to its source value with this probability."""
    confidence_threshold: Share = 0.1
    """The teacher averages over augmented views when the source model's mean confidence on a batch
    is below this."""
    augmentations: Count = 32
    """The teacher averages over this many views when the source model is unsure."""
    symmetric_loss: bool = True
    """This makes the cross-entropy symmetric. The published CIFAR settings turn it off."""


@register_learner("cotta")
class Cotta(Learner):
    """CoTTA trains a mean teacher, and resets a few random weights to the source's at each step.

    >>> streamtta.check_learner(streamtta.learners.Cotta, steps=2, restore_share=0.01)
    """

    Options = CottaOptions
    options: CottaOptions

    def __init__(self, model: Classifier, options: CottaOptions) -> None:
        super().__init__(model, options)
        self.teacher, self.source = frozen_copy(model), frozen_copy(model)
        self.optimizer = make_optimizer(model, weights_and_biases(model), options)
        self.views = Views(model.size, options.flip)

    def predict(self, images: Tensor) -> Prediction:
        if not self._source_is_unsure(images):
            return self.teacher(images, "batch")
        views = (self.views.warped_noisy(images) for _ in range(self.options.augmentations))
        passes = [self.teacher(view, "batch") for view in views]
        return Prediction(
            torch.stack([output.logits for output in passes]).mean(0), passes[0].features
        )

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        compare = symmetric_cross_entropy if self.options.symmetric_loss else soft_cross_entropy
        target = current().logits
        loss = compare(self.model(batch.images, "batch").logits, target).mean()
        optimizer_step(self.optimizer, loss)
        update_ema(self.teacher, self.model, self.options.teacher_momentum)
        self._stochastic_restore()
        return {"loss": loss}

    def _source_is_unsure(self, images: Tensor) -> bool:
        threshold = self.options.confidence_threshold
        if threshold <= 1 / self.model.classes:  # Confidence is never below 1 / classes.
            return False
        return bool(self.source(images, "batch").logits.softmax(1).amax(1).mean() < threshold)

    @torch.no_grad()
    def _stochastic_restore(self) -> None:
        pairs = zip(weights_and_biases(self.model), weights_and_biases(self.source), strict=True)
        for now, source in pairs:
            now.copy_(torch.where(torch.rand_like(now) < self.options.restore_share, source, now))
