"""This module implements UCon-SFDA (Xu et al., ICLR 2025), which builds on AaD.

The paper's method is offline. The online form, on a bounded queue, is our extension.
"""

from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.aad import Neighbourhood, NeighbourhoodOptions
from streamtta.learners.base import Batch, Current, Diagnostics, Learner, Target
from streamtta.learners.parts.losses import mean_where
from streamtta.learners.parts.optimizer import make_optimizer, optimizer_step
from streamtta.learners.parts.options import Count, ViewOptions
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.settings import Share
from streamtta.vision.views import Jitter, Views

_STRONG_JITTER = Jitter(0.8, 0.8, 0.5, 0.2)


class UconOptions(ViewOptions, NeighbourhoodOptions):
    fixed: ClassVar[dict[str, Any]] = NeighbourhoodOptions.fixed | {"seed_candidates": True}

    consistency_weight: NonNegativeFloat | Literal["auto"] = 0.5
    """This is the weight of the consistency between the weak and the strong view (λ_DC). `auto` is
    the share of samples for which the source model gives the two views different classes."""
    partial_weight: NonNegativeFloat = 0.1
    """This is the weight of the partial-label loss on uncertain samples (λ_PL)."""
    partial_classes: Count | Literal["auto"] = 2
    """This many of a sample's likeliest classes become its candidate labels (K_PL). `auto` chooses
    one or two for each sample."""
    uncertain_ratio: PositiveFloat | Literal["percentile", "margin"] = 1.1
    """A sample is uncertain if the ratio of its two highest probabilities is below this (τ).
    `percentile` uses the 10th percentile of the initial ratios. With `margin`, a sample is
    uncertain if its top class leads by less than 1 / classes."""
    smoothing: Share = 0.1
    """This is the label smoothing of the consistency loss and the partial-label loss."""

    def strong(self, views: Views, images: Tensor) -> Tensor:
        light = self.strong_view == "light"
        return views.strong(images, light, _STRONG_JITTER, equalise=not light)


@register_learner("ucon-sfda")
class UconSfda(Learner):
    """UCon-SFDA extends AaD with a consistency loss, and candidate labels for uncertain samples.

    >>> streamtta.check_learner(streamtta.learners.UconSfda, steps=2, uncertain_ratio="margin")
    """

    Options = UconOptions
    options: UconOptions
    needs_features = True
    sample_outputs = ("uncertain", "candidates")

    def __init__(self, model: Classifier, options: UconOptions) -> None:
        super().__init__(model, options)
        self.optimizer = make_optimizer(model, model.parameters(), options)
        self.views = Views(model.size, options.flip)
        self.neighbourhood = Neighbourhood(model, options, first_dispersion_step=1)
        # These two are the values for `consistency_weight: auto` and `uncertain_ratio: percentile`.
        # Offline, they are measured on the whole target. Online, the first batch is used.
        self.disagreement: Tensor | None = None
        self.low_ratio: Tensor | None = None
        # Offline, these two accumulate for each sample. Online, a sample is seen only once.
        self.candidates: Tensor | None = None
        self.uncertain: Tensor | None = None
        self.automatic: dict[str, Tensor] = {}

    @torch.no_grad()
    def predict(self, images: Tensor) -> Prediction:
        return self.model(images, self.options.prediction_mode)

    def survey(self, batches: Target) -> None:
        if batches.epoch == 0:
            self._start_offline(batches)
        self.automatic = _automatic_values(self.neighbourhood.memory.probabilities)

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        options = self.options
        weight = self._consistency_weight(batch.images)
        weak = self.model(self.views.weak(batch.images), "train")
        probabilities = weak.logits.detach().softmax(1)
        candidates, uncertain = self._update_candidates(batch.ids, probabilities)
        neighbourhood = self.neighbourhood.loss(batch.ids, weak, self.optimizer)
        partial_losses = partial_label_loss(weak.logits, candidates, options.smoothing)
        partial = mean_where(partial_losses, uncertain)
        (neighbourhood + options.partial_weight * partial).backward()

        strong = self.model(options.strong(self.views, batch.images), "train").logits
        consistency = F.cross_entropy(strong, probabilities, label_smoothing=options.smoothing)
        optimizer_step(self.optimizer, weight * consistency)
        is_last_step = self.neighbourhood.step == self.neighbourhood.steps
        if self.automatic and is_last_step:
            self.automatic = _automatic_values(self.neighbourhood.memory.probabilities)
        return {
            **self.automatic,
            "consistency_weight": weight,
            "loss_neighbourhood": neighbourhood,
            "loss_consistency": consistency,
            "loss_partial": partial,
            "uncertain_share": uncertain.float().mean(),
            "uncertain": uncertain,
            "candidates": candidates,
        }

    def _start_offline(self, batches: Target) -> None:
        self.neighbourhood.start_offline(batches, self.model)
        probabilities = self.neighbourhood.memory.probabilities
        self.candidates = torch.zeros_like(probabilities, dtype=torch.bool)
        self.uncertain = self.candidates.any(1)
        self.low_ratio = _top_ratio(probabilities).quantile(0.1)
        # The predictions before training give the first candidates and uncertain samples.
        self._update_candidates(
            torch.arange(batches.size, device=probabilities.device), probabilities
        )
        if self.options.consistency_weight == "auto":
            self.disagreement = torch.cat([self._disagree(part.images) for part in batches]).mean()

    @torch.no_grad()
    def _disagree(self, images: Tensor) -> Tensor:
        """Return 1 for each image whose two views get different classes, and 0 for the others."""
        weak = self.model(self.views.weak(images))
        strong = self.model(self.options.strong(self.views, images))
        return (weak.logits.argmax(1) != strong.logits.argmax(1)).float()

    def _consistency_weight(self, images: Tensor) -> Tensor | float:
        if self.options.consistency_weight != "auto":
            return self.options.consistency_weight
        if self.disagreement is None:
            self.disagreement = self._disagree(images).mean()
        return self.disagreement

    def _update_candidates(self, ids: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sample's candidate classes, and whether it has ever been uncertain.

        Offline, both accumulate over the epochs.
        """
        candidates = top_classes(probabilities, self.options.partial_classes)
        uncertain = self._is_uncertain(probabilities)
        if self.candidates is None or self.uncertain is None:
            return candidates, uncertain
        self.candidates[ids] |= candidates
        self.uncertain[ids] |= uncertain
        return self.candidates[ids], self.uncertain[ids]

    def _is_uncertain(self, probabilities: Tensor) -> Tensor:
        rule = self.options.uncertain_ratio
        if rule == "margin":
            return _within_margin(probabilities)
        ratio = _top_ratio(probabilities)
        if self.low_ratio is None:
            self.low_ratio = ratio.quantile(0.1)
        return ratio < (self.low_ratio if rule == "percentile" else rule)


def partial_label_loss(logits: Tensor, candidates: Tensor, smoothing: float) -> Tensor:
    """Return each sample's cross-entropy against the classes marked in the mask `candidates`."""
    target = (1 - smoothing) * candidates + smoothing / candidates.shape[1]
    return F.cross_entropy(logits, target / target.sum(1, keepdim=True), reduction="none")


def top_classes(probabilities: Tensor, count: int | Literal["auto"]) -> Tensor:
    """Return a mask of each sample's likeliest classes, (batch, classes)."""
    top, classes = probabilities.topk(min(2 if count == "auto" else count, probabilities.shape[1]))
    taken = torch.ones_like(top, dtype=torch.bool)
    if count == "auto":  # Take k = 1 or 2, whichever maximises (sum of the top k - 0.1) / k.
        taken[:, 1] = (top.sum(1) - 0.1) / 2 > top[:, 0] - 0.1
    return torch.zeros_like(probabilities, dtype=torch.bool).scatter_(1, classes, taken)


def _top_ratio(probabilities: Tensor) -> Tensor:
    """Return each sample's highest probability divided by its second highest."""
    top = probabilities.topk(2).values
    return top[:, 0] / top[:, 1].clamp(min=1e-12)


def _within_margin(probabilities: Tensor) -> Tensor:
    """Return whether the highest probability is within 1 / classes of the second, or of chance."""
    first, second = probabilities.topk(2).values.T
    chance = 1 / probabilities.shape[1]
    return (first - second < chance) | (first - chance < chance)


def _automatic_values(probabilities: Tensor) -> dict[str, Tensor]:
    """Return the `auto_*` diagnostics that each epoch logs. docs/method.md defines them."""
    counts = torch.arange(1, probabilities.shape[1] + 1, device=probabilities.device)
    means = (probabilities.sort(descending=True).values.cumsum(1) - 0.1) / counts
    ratio = _top_ratio(probabilities)
    return {
        "auto_classes": counts[means.argmax(1)].float().mean(),
        "auto_ratio": ratio.where(_within_margin(probabilities), 1).max(),
        "auto_ratio_percentile": ratio.quantile(0.1),
    }
