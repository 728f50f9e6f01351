"""Our own method: a committee in which the frozen model decides, unless another fits better."""

import math
from dataclasses import dataclass, field

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from streamtta.learners.base import Batch, Current, Diagnostics, Learner
from streamtta.learners.parts.balanced_bank import BalancedBank
from streamtta.learners.parts.committee import Committee, rate_for
from streamtta.learners.parts.drift import drift, drifting_layers, lean, statistics_of
from streamtta.learners.parts.losses import diversity, symmetric_cross_entropy
from streamtta.learners.parts.optimizer import (
    OptimizerOptions,
    make_optimizer,
    norm_parameters,
    optimizer_step,
)
from streamtta.learners.parts.options import FlipOptions, Length
from streamtta.learners.parts.teacher import frozen_copy, move_towards, restore, snapshot
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.vision.views import Views

QUICK_WINDOW = 16  # in samples, so that the batch size hardly matters
SINGLE_SHARE = 0.7
HANDICAPS = 0, 0, 0.2, 0
"""Of the frozen, quick, single and slow member. An image's own statistics flatter its alignment."""
STATISTICS_RATE, MAX_GRADIENT, KEEP = 0.5, 5, 0.995  # at each update on the bank


class SteadyOptions(FlipOptions, OptimizerOptions):
    lr: NonNegativeFloat = 0.01
    bank_size: Length = 64
    update_every: PositiveInt = 64
    """In samples, whatever the batch size."""
    caution: NonNegativeFloat = 2
    """The frozen model's head start where a few classes prevail. Less gains more, and is unsafe."""


@dataclass(frozen=True)
class Vote(Prediction):
    """With what `adapt` will keep, since `predict` may change nothing."""

    record: Tensor = field(kw_only=True)
    statistics: list[Tensor] = field(kw_only=True)


@register_learner("steady")
class Steady(Learner):
    """A learner that is meant to be left on. docs/steady.md has the method and its limits.

    Args:
        model: The classifier.
        options: `Steady.Options`: the optimiser's, `bank_size`, `update_every` and `caution`.

    >>> streamtta.check_learner(streamtta.learners.Steady, steps=4, bank_size=4, update_every=8)
    """

    Options = SteadyOptions
    options: SteadyOptions
    takes_single_images = True
    exportable = False
    needs_features = True

    def __init__(self, model: Classifier, options: SteadyOptions) -> None:
        super().__init__(model, options)
        self.source, self.quick = frozen_copy(model), frozen_copy(model)
        layers = drifting_layers(self.quick)
        # Early layers see the style of an image, and late ones its class.
        self._quick_layers = layers[: math.ceil(len(layers) / 2)]
        self._slow_layers = drifting_layers(model)
        self._trained, self._anchors = _encoder_norms(model), _encoder_norms(self.source)
        self.optimizer = make_optimizer(model, self._trained, options)
        self.views = Views(model.size, options.flip)
        self.bank = BalancedBank(options.bank_size)
        self.committee = Committee(HANDICAPS, model.classes, options.caution, model.device)

    @torch.no_grad()
    def predict(self, images: Tensor) -> Vote:
        frozen = self.source(images)
        quick, single, moved = self._glance(images) if self._quick_layers else (frozen, frozen, [])
        passes = frozen, quick, single, self.model(images)
        logits, record = self.committee.vote(passes)
        return Vote(logits, passes[-1].features, passes, record=record, statistics=moved)

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        vote, diagnostics = current(), {}
        assert isinstance(vote, Vote)
        self.committee.record.copy_(vote.record)
        if vote.statistics:
            restore(statistics_of(self._quick_layers), vote.statistics)
        for image, label in zip(batch.images, vote.logits.argmax(1).tolist(), strict=True):
            self.bank.add(image, label, entropy=0)
            if self.bank.offered % self.options.update_every == 0:
                diagnostics["loss"] = self._train_on_bank()
        return diagnostics

    def _glance(self, images: Tensor) -> tuple[Prediction, Prediction, list[Tensor]]:
        """The quick and the single member's answers, and the statistics that they would move to."""
        statistics = statistics_of(self._quick_layers)
        before = snapshot(statistics)
        with drift(self._quick_layers, rate_for(len(images), QUICK_WINDOW)):
            quick = self.quick(images)
        with lean(self._quick_layers, SINGLE_SHARE):
            single = self.quick(images)
        after = snapshot(statistics)
        restore(statistics, before)
        return quick, single, after

    def _train_on_bank(self) -> Tensor:
        images = torch.stack(self.bank.images)
        half = torch.randperm(len(images))[: math.ceil(self.options.bank_size / 2)]
        half = half.to(images.device)
        with torch.no_grad(), drift(self._slow_layers, STATISTICS_RATE):
            own = self.model(images, "batch").logits[half]
            # With the source weights' too, so that a mistake cannot feed on itself for long.
            targets = (own + self.source(images[half], "batch").logits) / 2
        logits = self.model(self.views.warped_noisy(images[half]), "batch").logits
        loss = symmetric_cross_entropy(logits, targets).mean() + diversity(logits)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._trained, MAX_GRADIENT)
        optimizer_step(self.optimizer)
        move_towards(self._trained, self._anchors, KEEP)
        return loss


def _encoder_norms(model: Classifier) -> list[nn.Parameter]:
    """The head stays frozen, so that all members are measured against the same classes."""
    head = set(model.head_parameters())
    norms = list(norm_parameters(model).values())
    return [parameter for parameter in norms if parameter not in head] or norms
