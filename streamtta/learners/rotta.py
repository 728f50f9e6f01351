"""RoTTA (Yuan et al., CVPR 2023)."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from streamtta.learners.base import Batch, Current, Diagnostics, Learner
from streamtta.learners.parts.balanced_bank import BalancedBank
from streamtta.learners.parts.losses import entropy, soft_cross_entropy
from streamtta.learners.parts.optimizer import (
    OptimizerOptions,
    make_optimizer,
    norm_parameters,
    optimizer_step,
)
from streamtta.learners.parts.options import FlipOptions, Length
from streamtta.learners.parts.robust_norm import use_robust_norm
from streamtta.learners.parts.teacher import frozen_copy, update_ema
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.settings import Share
from streamtta.vision.draws import to_device
from streamtta.vision.views import Views


class RottaOptions(FlipOptions, OptimizerOptions):
    optimizer: Literal["sgd", "adam"] = "adam"
    lr: NonNegativeFloat = 1e-3
    teacher_momentum: Share = 0.999
    bank_size: Length = 64
    update_every: PositiveInt = 64
    """In samples, whatever the batch size."""
    statistics_rate: Share = 0.05
    """How far the BatchNorm statistics move towards the bank's at each update."""


@register_learner("rotta")
class Rotta(Learner):
    """A mean teacher trained on a class-balanced bank, for streams whose classes come in runs.

    Args:
        model: The classifier.
        options: `Rotta.Options`: the optimiser's, `bank_size` and `update_every`.

    >>> streamtta.check_learner(streamtta.learners.Rotta, steps=4, bank_size=4, update_every=8)
    """

    Options = RottaOptions
    options: RottaOptions
    takes_single_images = True

    def __init__(self, model: Classifier, options: RottaOptions) -> None:
        super().__init__(model, options)
        trained = norm_parameters(model).values()
        use_robust_norm(model.network, options.statistics_rate)
        self.teacher = frozen_copy(model)
        self.optimizer = make_optimizer(model, trained, options)
        self.views = Views(model.size, options.flip)
        self.bank = BalancedBank(options.bank_size, model.classes)

    def predict(self, images: Tensor) -> Prediction:
        return self.teacher(images)

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        logits, diagnostics = current().logits, {}
        labels, entropies = logits.argmax(1).tolist(), entropy(logits).tolist()
        for sample in zip(batch.images, labels, entropies, strict=True):
            self.bank.add(*sample)
            if self.bank.offered % self.options.update_every == 0:
                diagnostics["loss"] = self._train_on_bank()
        return diagnostics

    def _train_on_bank(self) -> Tensor:
        images = torch.stack(self.bank.images)
        target = self.teacher(images, "train").logits
        logits = self.model(self.views.warped_noisy(images), "train").logits
        weights = to_device(self.bank.timeliness(), logits.device)
        loss = (weights * soft_cross_entropy(logits, target)).mean()
        optimizer_step(self.optimizer, loss)
        update_ema(self.teacher, self.model, self.options.teacher_momentum)
        return loss
