"""This module implements RoTTA (Yuan et al., CVPR 2023)."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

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
from streamtta.learners.parts.teacher import frozen_copy, update_ema
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import BatchNorm, Classifier, Prediction
from streamtta.settings import Share
from streamtta.vision.views import Views, to_device


class RottaOptions(FlipOptions, OptimizerOptions):
    optimizer: Literal["sgd", "adam"] = "adam"
    """This chooses the optimiser, SGD or Adam."""
    lr: NonNegativeFloat = 1e-3
    """This is the learning rate."""
    teacher_momentum: Share = 0.999
    """The teacher keeps this share of its weights at each update, and takes the rest from the
    student."""
    bank_size: Length = 64
    """The class-balanced memory bank holds this many images."""
    update_every: PositiveInt = 64
    """The learner trains on its bank each time this many samples have arrived, whatever the batch
    size."""
    statistics_rate: Share = 0.05
    """At each update, the BatchNorm statistics move this share of the way to the bank's."""


@register_learner("rotta")
class Rotta(Learner):
    """RoTTA trains a mean teacher on a class-balanced bank, to cope with class-correlated streams.

    >>> streamtta.check_learner(streamtta.learners.Rotta, steps=4, bank_size=4, update_every=8)
    """

    Options = RottaOptions
    options: RottaOptions
    takes_single_images = True

    def __init__(self, model: Classifier, options: RottaOptions) -> None:
        super().__init__(model, options)
        trained = norm_parameters(model).values()
        _use_robust_norm(model.network, options.statistics_rate)
        self.teacher = frozen_copy(model)
        self.optimizer = make_optimizer(model, trained, options)
        self.views = Views(model.size, options.flip)
        self.bank = BalancedBank(options.bank_size, model.classes)

    def predict(self, images: Tensor) -> Prediction:
        return self.teacher(images)

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        logits, diagnostics = current().logits, {}
        labels, entropies = logits.argmax(1).tolist(), entropy(logits).tolist()
        for image, label, uncertainty in zip(batch.images, labels, entropies, strict=True):
            self.bank.add(image, label, uncertainty)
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


def _use_robust_norm(network: nn.Module, rate: float) -> None:
    """Replace each BatchNorm layer that has weights and running statistics by a `RobustNorm`."""
    for name, layer in list(network.named_modules()):
        if isinstance(layer, BatchNorm) and layer.affine and layer.running_mean is not None:
            network.set_submodule(name, RobustNorm(layer, rate))


class RobustNorm(nn.Module):
    """RoTTA's robust BatchNorm uses running statistics that move slowly towards each batch's."""

    def __init__(self, norm: BatchNorm, rate: float) -> None:
        super().__init__()
        self.rate, self.eps = rate, norm.eps
        self.weight, self.bias = norm.weight, norm.bias
        # The buffers keep their names, so that the adapted weights load into the plain network.
        for name, buffer in norm.named_buffers():
            self.register_buffer(name, buffer)
        self.act = getattr(norm, "act", nn.Identity())  # timm's layers include the activation.

    def forward(self, values: Tensor) -> Tensor:
        mean, variance = self.get_buffer("running_mean"), self.get_buffer("running_var")
        if self.training:
            values = self._normalise_and_drift(values, mean, variance)
        else:
            values = F.batch_norm(values, mean, variance, self.weight, self.bias, eps=self.eps)
        activated: Tensor = self.act(values)
        return activated

    def _normalise_and_drift(self, values: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        axes, shape = [0, *range(2, values.ndim)], (-1, *[1] * (values.ndim - 2))
        batch_mean = values.to(mean.dtype).mean(axes)
        batch_variance = (values - batch_mean.view(shape)).square().mean(axes)
        new_mean = (1 - self.rate) * mean + self.rate * batch_mean
        new_variance = (1 - self.rate) * variance + self.rate * batch_variance
        mean.copy_(new_mean.detach())
        variance.copy_(new_variance.detach())
        scale = self.weight * (new_variance + self.eps).rsqrt()
        return torch.addcmul((self.bias - new_mean * scale).view(shape), values, scale.view(shape))
