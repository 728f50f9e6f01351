"""This module implements SAR (Niu et al., ICLR 2023)."""

import math
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from streamtta.learners.base import Batch, Current, Diagnostics, Learner
from streamtta.learners.parts.losses import entropy, mean_where
from streamtta.learners.parts.lower_norms import LowerNormOptions, lower_norms, resolve_auto_lr
from streamtta.learners.parts.optimizer import make_optimizer, optimizer_step
from streamtta.learners.parts.teacher import restore, snapshot
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction


class SarOptions(LowerNormOptions):
    entropy_margin: PositiveFloat = 0.4
    """A sample is reliable if its entropy is below this share of the highest possible entropy."""
    radius: NonNegativeFloat = 0.05
    """The sharpness-aware step perturbs the weights by this distance (the paper's rho)."""
    recovery_loss: NonNegativeFloat | Literal["auto"] = "auto"
    """The weights return to the source's when the running loss falls below this. `auto` is the
    authors' 0.2 for 1,000 classes, scaled with the highest possible entropy."""


@register_learner("sar")
class Sar(Learner):
    """SAR minimises a sharpness-aware entropy on reliable samples, and recovers from collapse.

    >>> streamtta.check_learner(streamtta.learners.Sar, steps=2, frozen_layers=[])
    """

    Options = SarOptions
    options: SarOptions

    def __init__(self, model: Classifier, options: SarOptions) -> None:
        super().__init__(model, options)
        self._trained = lower_norms(model, options.frozen_layers)
        self._source = snapshot(self._trained)
        self.optimizer = make_optimizer(model, self._trained, resolve_auto_lr(model, options))
        scaled = 0.2 * (math.log(model.classes) / math.log(1000))
        self._recovery_loss = scaled if options.recovery_loss == "auto" else options.recovery_loss
        self.running_loss = torch.tensor(math.inf, device=model.device)
        """This running mean of the loss is infinite until the first reliable sample arrives."""

    def predict(self, images: Tensor) -> Prediction:
        return self.model(images, "batch")

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        margin = self.options.entropy_margin * math.log(self.model.classes)
        entropies = entropy(current().logits)
        reliable = entropies < margin
        before = snapshot(self._trained)
        self._perturb(mean_where(entropies, reliable))

        entropies = entropy(self.predict(batch.images).logits)
        reliable = reliable & (entropies < margin)
        loss = mean_where(entropies, reliable)
        loss.backward()
        restore(self._trained, before)
        optimizer_step(self.optimizer)

        recovered = self._recover(loss.detach(), reliable.any())
        return {"loss": loss, "chosen_share": reliable.float().mean(), "recovered": recovered}

    def _perturb(self, loss: Tensor) -> None:
        """Move the weights uphill by `radius`. The update takes its gradient at that point."""
        gradients = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        scale = self.options.radius / (torch.nn.utils.get_total_norm(gradients) + 1e-12)
        with torch.no_grad():
            for parameter, gradient in zip(self._trained, gradients, strict=True):
                parameter.addcmul_(gradient, scale)

    @torch.no_grad()
    def _recover(self, loss: Tensor, any_reliable: Tensor) -> Tensor:
        """Reset the weights if the running loss has collapsed, and return whether it has.

        `torch.where` is used instead of `if`, so that the CPU never waits for a GPU. The optimiser
        keeps its momentum, as it does in the reference benchmark (see docs/learners.md).
        """
        earlier = self.running_loss
        updated = torch.where(earlier.isinf(), loss, 0.9 * earlier + 0.1 * loss)
        running = torch.where(any_reliable, updated, earlier)
        collapsed = running < self._recovery_loss
        for now, source in zip(self._trained, self._source, strict=True):
            now.copy_(torch.where(collapsed, source, now))
        self.running_loss = running.masked_fill(collapsed, math.inf)
        return collapsed
