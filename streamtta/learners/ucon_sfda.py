"""UCon-SFDA (Xu et al., ICLR 2025). The online form, on a bounded queue, is our extension."""

from typing import Any, ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.base import Batch, Current, Diagnostics, Learner, Target
from streamtta.learners.parts.losses import mean_where, partial_labels
from streamtta.learners.parts.neighbourhood import Neighbourhood, NeighbourhoodOptions
from streamtta.learners.parts.optimizer import make_optimizer, optimizer_step
from streamtta.learners.parts.options import Count, ViewOptions
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.settings import Share
from streamtta.vision.views import Jitter, Views

# MERGED uncertainty.py: UCon-SFDA's measures of doubt, on probabilities of (samples, classes).


def top_classes(probabilities: Tensor, count: int | Literal["auto"]) -> Tensor:
    """Each sample's likeliest classes, as (batch, classes) of bool."""
    top, classes = probabilities.topk(min(2 if count == "auto" else count, probabilities.shape[1]))
    taken = torch.ones_like(top, dtype=torch.bool)
    if count == "auto":  # the k of 1 and 2 with the higher (sum of the top k - 0.1) / k
        taken[:, 1] = (top.sum(1) - 0.1) / 2 > top[:, 0] - 0.1
    return torch.zeros_like(probabilities, dtype=torch.bool).scatter_(1, classes, taken)


def top_ratio(probabilities: Tensor) -> Tensor:
    """Each sample's highest probability over its second."""
    top = probabilities.topk(2).values
    return top[:, 0] / top[:, 1].clamp(min=1e-12)


def within_margin(probabilities: Tensor) -> Tensor:
    """Whether the highest probability is within 1 / classes of the second, or of chance."""
    first, second = probabilities.topk(2).values.T
    chance = 1 / probabilities.shape[1]
    return (first - second < chance) | (first - chance < chance)


def automatic_values(probabilities: Tensor) -> dict[str, Tensor]:
    """The rows of the poster's Table 1 that change with the epochs: k0, τ and the percentile."""
    counts = torch.arange(1, probabilities.shape[1] + 1, device=probabilities.device)
    means = (probabilities.sort(descending=True).values.cumsum(1) - 0.1) / counts
    ratio = top_ratio(probabilities)
    return {
        "auto_classes": counts[means.argmax(1)].float().mean(),
        "auto_ratio": ratio.where(within_margin(probabilities), 1).max(),
        "auto_ratio_percentile": ratio.quantile(0.1),
    }


STRONG_JITTER = Jitter(0.8, 0.8, 0.5, 0.2)


class UconOptions(ViewOptions, NeighbourhoodOptions):
    fixed: ClassVar[dict[str, Any]] = NeighbourhoodOptions.fixed | {"seed_candidates": True}

    consistency_weight: NonNegativeFloat | Literal["auto"] = 0.5
    """λ_DC. `auto`: the share of samples on whose two views the source model disagrees."""
    partial_weight: NonNegativeFloat = 0.1
    """λ_PL."""
    partial_classes: Count | Literal["auto"] = 2
    """K_PL. `auto`: one or two, chosen for each sample."""
    uncertain_ratio: PositiveFloat | Literal["percentile", "margin"] = 1.1
    """τ. `percentile`: the 10th of the first ratios. `margin`: a lead under 1 / classes."""
    smoothing: Share = 0.1

    def strong(self, views: Views, images: Tensor) -> Tensor:
        light = self.strong_view == "light"
        return views.strong(images, light, STRONG_JITTER, equalise=not light)


@register_learner("ucon-sfda")
class UconSfda(Learner):
    """AaD, with consistency between views and sets of candidate labels for uncertain samples.

    Args:
        model: The classifier.
        options: `UconSfda.Options`: those of `Aad`, the weights of the further losses, and how
            uncertain samples are found.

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
        # Automatic settings come from the whole target, or online from the first batch.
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
        self.automatic = automatic_values(self.neighbourhood.memory.probabilities)

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        options = self.options
        weight = self._consistency_weight(batch.images)
        weak = self.model(self.views.weak(batch.images), "train")
        probabilities = weak.logits.detach().softmax(1)
        candidates, uncertain = self._partial_labels(batch.ids, probabilities)
        neighbourhood = self.neighbourhood.loss(batch.ids, weak, self.optimizer)
        partial = mean_where(partial_labels(weak.logits, candidates, options.smoothing), uncertain)
        (neighbourhood + options.partial_weight * partial).backward()

        strong = self.model(options.strong(self.views, batch.images), "train").logits
        consistency = F.cross_entropy(strong, probabilities, label_smoothing=options.smoothing)
        optimizer_step(self.optimizer, weight * consistency)
        if self.automatic and self.neighbourhood.step == self.neighbourhood.steps:  # the last step
            self.automatic = automatic_values(self.neighbourhood.memory.probabilities)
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
        self.low_ratio = top_ratio(probabilities).quantile(0.1)
        # The frozen pass starts the candidate sets, and marks the first samples as uncertain.
        self._partial_labels(torch.arange(batches.size, device=probabilities.device), probabilities)
        if self.options.consistency_weight == "auto":
            self.disagreement = torch.cat([self._disagree(part.images) for part in batches]).mean()

    @torch.no_grad()
    def _disagree(self, images: Tensor) -> Tensor:
        weak = self.model(self.views.weak(images))
        strong = self.model(self.options.strong(self.views, images))
        return (weak.logits.argmax(1) != strong.logits.argmax(1)).float()

    def _consistency_weight(self, images: Tensor) -> Tensor | float:
        if self.options.consistency_weight != "auto":
            return self.options.consistency_weight
        if self.disagreement is None:
            self.disagreement = self._disagree(images).mean()
        return self.disagreement

    def _partial_labels(self, ids: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Each sample's candidate classes, and whether it has ever been uncertain."""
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
            return within_margin(probabilities)
        ratio = top_ratio(probabilities)
        if self.low_ratio is None:
            self.low_ratio = ratio.quantile(0.1)
        return ratio < (self.low_ratio if rule == "percentile" else rule)
