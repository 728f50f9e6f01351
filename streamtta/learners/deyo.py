"""This module implements DeYO (Lee et al., ICLR 2024)."""

import math

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from streamtta.errors import InputError
from streamtta.learners.base import Batch, Current, Diagnostics, Learner
from streamtta.learners.parts.losses import entropy
from streamtta.learners.parts.lower_norms import LowerNormOptions, lower_norms, resolve_auto_lr
from streamtta.learners.parts.optimizer import make_optimizer, optimizer_step
from streamtta.learners.parts.options import Count
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.settings import Share
from streamtta.vision.views import Views, to_device


class DeyoOptions(LowerNormOptions):
    entropy_margin: PositiveFloat = 0.5
    """A sample is reliable if its entropy is below this share of the highest possible entropy."""
    weight_margin: PositiveFloat = 0.4
    """A sample's weight has a term that grows as its entropy falls. That term is 1 when the entropy
    is this share of the highest possible entropy."""
    plpd_threshold: Share = 0.2
    """The learner trains on a sample only if shuffling the image's patches lowers the probability
    of its pseudo-label by more than this."""
    patches: Count = 4
    """An image is cut into this many patches along each side before they are shuffled."""


@register_learner("deyo")
class Deyo(Learner):
    """DeYO is Tent on reliable samples whose predicted class depends on the object's shape.

    >>> streamtta.check_learner(streamtta.learners.Deyo, steps=2, frozen_layers=[])
    """

    Options = DeyoOptions
    options: DeyoOptions

    def __init__(self, model: Classifier, options: DeyoOptions) -> None:
        super().__init__(model, options)
        trained = lower_norms(model, options.frozen_layers)
        if not 2 <= options.patches <= min(model.size):
            raise InputError(f"`patches` must be from 2 to {min(model.size)}, the images' side")
        self.optimizer = make_optimizer(model, trained, resolve_auto_lr(model, options))
        self.views = Views(model.size)

    def predict(self, images: Tensor) -> Prediction:
        return self.model(images, "batch")

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        logits, max_entropy = current().logits, math.log(self.model.classes)
        reliable = (entropy(logits) < self.options.entropy_margin * max_entropy).nonzero()[:, 0]
        if not len(reliable):
            return {"chosen_share": 0.0}

        plpd = self._plpd(batch.images[reliable], logits[reliable])
        chosen = (plpd > self.options.plpd_threshold).nonzero()[:, 0]
        if not len(chosen):
            return {"chosen_share": 0.0}

        entropies = entropy(logits[reliable])
        weights = (self.options.weight_margin * max_entropy - entropies.detach()).exp() + plpd.exp()
        loss = (weights * entropies)[chosen].mean()
        optimizer_step(self.optimizer, loss)
        return {"chosen_share": len(chosen) / len(logits), "loss": loss}

    @torch.no_grad()
    def _plpd(self, images: Tensor, logits: Tensor) -> Tensor:
        """Return how far shuffling the patches lowers each pseudo-label's probability (PLPD)."""
        shuffled = _shuffle_patches(self.views.plain(images), self.options.patches)
        drop = logits.softmax(1) - self.model(shuffled, "batch").logits.softmax(1)
        return drop.gather(1, logits.argmax(1, keepdim=True))[:, 0]


def _shuffle_patches(images: Tensor, count: int) -> Tensor:
    """Cut each image into `count` by `count` patches, and put them in a random order."""
    height, width = (side // count for side in images.shape[2:])
    grid = _resized(images, (count * height, count * width))
    patches = grid.unfold(2, height, height).unfold(3, width, width).flatten(2, 3)
    order = torch.rand(len(images), count**2, dtype=torch.float32).argsort(1)
    patches = patches.take_along_dim(to_device(order, images.device)[:, None, :, None, None], 2)
    grid = patches.unflatten(2, (count, count)).transpose(3, 4).reshape(grid.shape)
    return _resized(grid, images.shape[2:])


def _resized(images: Tensor, size: tuple[int, ...]) -> Tensor:
    if images.shape[2:] == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)
