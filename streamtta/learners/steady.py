"""Our own method: a committee in which the frozen model decides, unless another fits better."""

import math
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from streamtta.learners.base import Batch, Current, Diagnostics, Learner
from streamtta.learners.parts.balanced_bank import BalancedBank
from streamtta.learners.parts.losses import diversity, symmetric_cross_entropy
from streamtta.learners.parts.optimizer import (
    OptimizerOptions,
    make_optimizer,
    norm_parameters,
    optimizer_step,
)
from streamtta.learners.parts.options import FlipOptions, Length
from streamtta.learners.parts.state import Stateful
from streamtta.learners.parts.teacher import frozen_copy, move_towards, restore, snapshot
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import BatchNorm, Classifier, Prediction
from streamtta.vision.views import Views

# MERGED committee.py: Which of several versions of a classifier to believe, judged without labels.


WINDOW = 64
OWN_SHARE = 0.25  # of a member's score, from the sample itself; the rest is from its record
SHARPNESS = 10


class Committee(Stateful):
    """Weighs its members by their alignment. The first is trusted unless another does better."""

    record: Tensor
    """A row for each member, of running means: alignment, its square, each class's excess share."""

    _handicaps: Tensor

    def __init__(
        self, handicaps: tuple[float, ...], classes: int, caution: float, device: torch.device
    ) -> None:
        super().__init__()
        self._caution = caution
        self.register_buffer("record", torch.zeros(len(handicaps), 2 + classes, device=device))
        self.register_buffer("_handicaps", self.record.new_tensor(handicaps), persistent=False)

    def vote(self, passes: tuple[Prediction, ...]) -> tuple[Tensor, Tensor]:
        """The log of the pooled probabilities, and the record with this batch in it."""
        logits = torch.stack([seen.logits for seen in passes], 1)
        samples, _, classes = logits.shape
        own = torch.stack([alignment(seen) for seen in passes], 1)
        excess = F.one_hot(logits.argmax(2), classes).to(own) - 1 / classes
        news = torch.cat([own[:, :, None], own[:, :, None].square(), excess], 2).mean(0)
        record = self.record.lerp(news, rate_for(samples, WINDOW))

        usual, squares = record[:, 0], record[:, 1]
        # In standard deviations, since each network has a scale of its own.
        spread = (squares - usual.square()).mean().clamp(min=1e-12).sqrt()
        scores = usual.lerp(own, OWN_SHARE) / spread - self._handicaps
        # Where a few classes prevail, a member that adapts takes them for a shift.
        skew = record[1:, 2:].norm(dim=1) / math.sqrt(1 - 1 / max(classes, 2))
        scores[:, 1:] -= self._caution * skew
        weights = (SHARPNESS * scores).log_softmax(1)
        return (weights[:, :, None] + logits.log_softmax(2)).logsumexp(1), record


def alignment(seen: Prediction) -> Tensor:
    """How squarely each sample's features point at a class, whatever their length.

    Confidence would not do: a shift often lengthens the features, and makes a model sure and wrong.
    """
    lead = seen.logits.amax(1) - seen.logits.mean(1)
    return lead / seen.features.norm(dim=1).clamp(min=1e-12)


def rate_for(samples: int, window: int) -> float:
    """The step of a running mean that spans `window` samples, whatever the batch size."""
    return -math.expm1(-samples / window)


# MERGED drift.py: BatchNorm statistics that move towards those of the images that pass through.


def drifting_layers(model: nn.Module) -> list[BatchNorm]:
    """The layers that have running statistics, each made ready for `drift` and `lean`."""
    layers = [m for m in model.modules() if isinstance(m, BatchNorm) and m.running_mean is not None]
    for layer in layers:
        vars(layer).update(drift_rate=0.0, own_share=0.0)
        layer.register_forward_pre_hook(_move_statistics)
        layer.register_forward_pre_hook(_lean_on_each_image)
    return layers


def statistics_of(layers: Iterable[BatchNorm]) -> list[Tensor]:
    return [layer.get_buffer(name) for layer in layers for name in ("running_mean", "running_var")]


def drift(layers: list[BatchNorm], rate: float) -> AbstractContextManager[None]:
    """Each layer first moves its running statistics this share of the way to its input's."""
    return _setting(layers, "drift_rate", rate)


def lean(layers: list[BatchNorm], share: float) -> AbstractContextManager[None]:
    """Each image is normalised with this share of its own statistics, which are not kept."""
    return _setting(layers, "own_share", share)


@contextmanager
def _setting(layers: list[BatchNorm], name: str, value: float) -> Iterator[None]:
    for layer in layers:
        vars(layer)[name] = value
    try:
        yield
    finally:
        for layer in layers:
            vars(layer)[name] = 0.0


@torch.no_grad()
def _move_statistics(layer: BatchNorm, inputs: tuple[Tensor, ...]) -> None:
    if not (rate := vars(layer)["drift_rate"]):
        return
    mean, variance = statistics_of([layer])
    values = inputs[0].to(mean.dtype).movedim(1, -1).flatten(0, -2)
    new_mean = values.mean(0)
    new_variance = (values - new_mean).square_().mean(0)
    # The variance of old and new together, so that single images add up to that of a batch.
    variance.lerp_(new_variance + (1 - rate) * (new_mean - mean).square(), rate)
    mean.lerp_(new_mean, rate)


def _lean_on_each_image(layer: BatchNorm, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """Restyle the input, so that the layer's own arithmetic gives the blended normalisation."""
    pixels = tuple(range(2, inputs[0].ndim))
    if not (share := vars(layer)["own_share"]) or math.prod(inputs[0].shape[2:]) == 1:
        return None
    mean, variance = (each.view(-1, *(1 for _ in pixels)) for each in statistics_of([layer]))
    values = inputs[0].to(mean.dtype)
    own_mean = values.mean(pixels, keepdim=True)
    own_variance = (values - own_mean).square_().mean(pixels, keepdim=True)
    scale = ((variance + layer.eps) / (variance.lerp(own_variance, share) + layer.eps)).sqrt()
    return torch.addcmul(mean - scale * mean.lerp(own_mean, share), values, scale)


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
