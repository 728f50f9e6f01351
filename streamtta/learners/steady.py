"""This module implements `steady`, streamtta's own method. docs/steady.md describes it.

A committee of four members votes on each image. The "frozen" member is the source model. The
"quick" member uses the BatchNorm statistics of the latest images, and the "single" member blends in
those of each image alone. The "slow" member trains on a class-balanced bank of past images. The
frozen member decides, unless another member fits the images better (see `_alignment`).
"""

from __future__ import annotations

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

QUICK_WINDOW = 16
"""The quick member's statistics average about this many recent samples, at any batch size."""
SINGLE_SHARE = 0.7
"""The single member takes this share of its statistics from the image itself."""
STATISTICS_RATE = 0.5
"""At each update, the slow member's statistics move this share of the way to the bank's."""
SOURCE_MOMENTUM = 0.995
"""Each update keeps this share of the slow member's weights, and the rest is the source's."""
MAX_GRADIENT_NORM = 5

RECORD_WINDOW = 64
"""The committee keeps a record of running means for each member, over about this many samples."""
SAMPLE_SHARE = 0.25
"""This share of a member's score comes from the sample itself, and the rest from the record."""
HANDICAPS = 0, 0, 0.2, 0
"""These are subtracted from the scores of the frozen, quick, single and slow member. The single
member has a handicap because an image's own statistics inflate its `_alignment`."""
SHARPNESS = 10
"""The members' weights are the softmax of their scores times this."""


class SteadyOptions(FlipOptions, OptimizerOptions):
    lr: NonNegativeFloat = 0.01
    """This is the learning rate of the slow member, the only one of the four that is trained."""
    bank_size: Length = 64
    """The class-balanced bank holds this many images."""
    update_every: PositiveInt = 64
    """The learner trains on its bank each time this many samples have arrived, whatever the batch
    size."""
    caution: NonNegativeFloat = 2
    """This is how strongly the vote favours the frozen model when a few classes dominate the
    stream. A lower value gains more, but is less safe."""


@register_learner("steady")
class Steady(Learner):
    """`steady` answers with the frozen model, unless an adapted copy fits the images better.

    >>> streamtta.check_learner(streamtta.learners.Steady, steps=4, bank_size=4, update_every=8)
    """

    Options = SteadyOptions
    options: SteadyOptions
    takes_single_images = True
    exportable = False
    needs_features = True

    def __init__(self, model: Classifier, options: SteadyOptions) -> None:
        super().__init__(model, options)
        # `source` is the frozen member and `model` the slow one. The quick and the single member
        # share the network `quick`.
        self.source, self.quick = frozen_copy(model), frozen_copy(model)
        layers = hook_batch_norms(self.quick)
        # Only the first half adapts, since early layers encode style and late layers the class.
        self._quick_layers = layers[: math.ceil(len(layers) / 2)]
        self._slow_layers = hook_batch_norms(model)
        self._trained, self._source_norms = _encoder_norms(model), _encoder_norms(self.source)
        self.optimizer = make_optimizer(model, self._trained, options)
        self.views = Views(model.size, options.flip)
        self.bank = BalancedBank(options.bank_size)
        self.committee = Committee(HANDICAPS, model.classes, options.caution, model.device)

    @torch.no_grad()
    def predict(self, images: Tensor) -> Vote:
        frozen = self.source(images)
        if self._quick_layers:
            quick, single, moved = self._predict_quick_and_single(images)
        else:  # Without BatchNorm, both would repeat the frozen member's answer.
            quick, single, moved = frozen, frozen, []
        passes = frozen, quick, single, self.model(images)
        logits, record = self.committee.vote(passes)
        return Vote(logits, passes[-1].features, passes, record=record, statistics=moved)

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        vote, diagnostics = current(), {}
        assert isinstance(vote, Vote)
        self.committee.record.copy_(vote.record)
        if vote.statistics:
            restore(_running_statistics(self._quick_layers), vote.statistics)
        for image, label in zip(batch.images, vote.logits.argmax(1).tolist(), strict=True):
            self.bank.add(image, label, entropy=0)
            if self.bank.offered % self.options.update_every == 0:
                diagnostics["loss"] = self._train_on_bank()
        return diagnostics

    def _predict_quick_and_single(
        self, images: Tensor
    ) -> tuple[Prediction, Prediction, list[Tensor]]:
        """Return the answers of the quick and the single member, and their updated statistics.

        The layers' own statistics are restored afterwards, since `predict` must change nothing.
        """
        statistics = _running_statistics(self._quick_layers)
        before = snapshot(statistics)
        with track_statistics(self._quick_layers, _running_mean_rate(len(images), QUICK_WINDOW)):
            quick = self.quick(images)
        with blend_instance_statistics(self._quick_layers, SINGLE_SHARE):
            single = self.quick(images)
        after = snapshot(statistics)
        restore(statistics, before)
        return quick, single, after

    def _train_on_bank(self) -> Tensor:
        """Update the slow member's statistics from the bank, and self-train it on half the bank."""
        images = torch.stack(self.bank.images)
        half = torch.randperm(len(images))[: math.ceil(self.options.bank_size / 2)]
        half = half.to(images.device)
        with torch.no_grad(), track_statistics(self._slow_layers, STATISTICS_RATE):
            own = self.model(images, "batch").logits[half]
            # The source model gives half of the target, so that mistakes do not get reinforced.
            targets = (own + self.source(images[half], "batch").logits) / 2
        logits = self.model(self.views.warped_noisy(images[half]), "batch").logits
        loss = symmetric_cross_entropy(logits, targets).mean() + diversity(logits)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._trained, MAX_GRADIENT_NORM)
        optimizer_step(self.optimizer)
        move_towards(self._trained, self._source_norms, SOURCE_MOMENTUM)
        return loss


@dataclass(frozen=True)
class Vote(Prediction):
    """This prediction also holds the updated record and statistics, for `adapt` to store."""

    record: Tensor = field(kw_only=True)
    statistics: list[Tensor] = field(kw_only=True)


class Committee(Stateful):
    """The committee weighs its members by `_alignment`, and favours the first, which is frozen."""

    record: Tensor
    """Each member has a row of running means. The columns are its alignment, its squared alignment,
    and then, for each class, how often it predicts that class minus 1 / classes."""

    _handicaps: Tensor

    def __init__(
        self, handicaps: tuple[float, ...], classes: int, caution: float, device: torch.device
    ) -> None:
        super().__init__()
        self._caution = caution
        self.register_buffer("record", torch.zeros(len(handicaps), 2 + classes, device=device))
        self.register_buffer("_handicaps", self.record.new_tensor(handicaps), persistent=False)

    def vote(self, passes: tuple[Prediction, ...]) -> tuple[Tensor, Tensor]:
        """Return the log of the pooled probabilities, and the record updated with this batch."""
        logits = torch.stack([output.logits for output in passes], 1)
        samples, _, classes = logits.shape
        alignments = torch.stack([_alignment(output) for output in passes], 1)
        excess = F.one_hot(logits.argmax(2), classes).to(alignments) - 1 / classes
        column = alignments[:, :, None]
        batch_means = torch.cat([column, column.square(), excess], 2).mean(0)
        record = self.record.lerp(batch_means, _running_mean_rate(samples, RECORD_WINDOW))

        means, squares = record[:, 0], record[:, 1]
        # Scores are in standard deviations, since each network has a scale of its own.
        spread = (squares - means.square()).mean().clamp(min=1e-12).sqrt()
        scores = means.lerp(alignments, SAMPLE_SHARE) / spread - self._handicaps
        # When a few classes dominate, an adapting member takes the imbalance for a domain shift.
        skew = record[1:, 2:].norm(dim=1) / math.sqrt(1 - 1 / max(classes, 2))
        scores[:, 1:] -= self._caution * skew
        weights = (SHARPNESS * scores).log_softmax(1)
        return (weights[:, :, None] + logits.log_softmax(2)).logsumexp(1), record


def _alignment(output: Prediction) -> Tensor:
    """Return how directly each sample's features point at a class, whatever their length.

    Confidence would mislead, since a shift often lengthens the features, which makes a model
    confident even when it is wrong.
    """
    lead = output.logits.amax(1) - output.logits.mean(1)
    return lead / output.features.norm(dim=1).clamp(min=1e-12)


def _running_mean_rate(samples: int, window: int) -> float:
    """Return the rate of a running mean that spans `window` samples, whatever the batch size."""
    return -math.expm1(-samples / window)


def _encoder_norms(model: Classifier) -> list[nn.Parameter]:
    """Return the normalisation parameters outside the head, or the head's if it alone has any.

    The head stays frozen, so that all members are measured against the same classes.
    """
    head = set(model.head_parameters())
    norms = list(norm_parameters(model).values())
    return [parameter for parameter in norms if parameter not in head] or norms


def hook_batch_norms(model: nn.Module) -> list[BatchNorm]:
    """Add two hooks to each BatchNorm layer that has running statistics, and return those layers.

    The hooks do nothing outside `track_statistics` and `blend_instance_statistics`.
    """
    layers = [m for m in model.modules() if isinstance(m, BatchNorm) and m.running_mean is not None]
    for layer in layers:
        vars(layer).update(drift_rate=0.0, own_share=0.0)
        layer.register_forward_pre_hook(_move_statistics)
        layer.register_forward_pre_hook(_blend_statistics)
    return layers


def _running_statistics(layers: Iterable[BatchNorm]) -> list[Tensor]:
    return [layer.get_buffer(name) for layer in layers for name in ("running_mean", "running_var")]


def track_statistics(layers: list[BatchNorm], rate: float) -> AbstractContextManager[None]:
    """Make each layer update its running statistics at this rate, before it uses them."""
    return _hook_setting(layers, "drift_rate", rate)


def blend_instance_statistics(
    layers: list[BatchNorm], share: float
) -> AbstractContextManager[None]:
    """Make each layer take this share of its statistics from the image, without storing them."""
    return _hook_setting(layers, "own_share", share)


@contextmanager
def _hook_setting(layers: list[BatchNorm], name: str, value: float) -> Iterator[None]:
    """Set an attribute that one of the hooks reads, and put it back to 0 afterwards."""
    for layer in layers:
        vars(layer)[name] = value
    try:
        yield
    finally:
        for layer in layers:
            vars(layer)[name] = 0.0


@torch.no_grad()
def _move_statistics(layer: BatchNorm, inputs: tuple[Tensor, ...]) -> None:
    rate = vars(layer)["drift_rate"]
    if not rate:
        return
    mean, variance = _running_statistics([layer])
    values = inputs[0].to(mean.dtype).movedim(1, -1).flatten(0, -2)
    new_mean = values.mean(0)
    new_variance = (values - new_mean).square_().mean(0)
    # This is the variance of the old and new values together. It includes the spread between
    # images, even when they arrive one at a time.
    variance.lerp_(new_variance + (1 - rate) * (new_mean - mean).square(), rate)
    mean.lerp_(new_mean, rate)


def _blend_statistics(layer: BatchNorm, inputs: tuple[Tensor, ...]) -> Tensor | None:
    """Rescale the input, so that the layer's own arithmetic gives the blended normalisation."""
    share = vars(layer)["own_share"]
    if not share or math.prod(inputs[0].shape[2:]) == 1:  # One pixel has no variance.
        return None
    pixels = tuple(range(2, inputs[0].ndim))
    mean, variance = (each.view(-1, *(1 for _ in pixels)) for each in _running_statistics([layer]))
    values = inputs[0].to(mean.dtype)
    own_mean = values.mean(pixels, keepdim=True)
    own_variance = (values - own_mean).square_().mean(pixels, keepdim=True)
    scale = ((variance + layer.eps) / (variance.lerp(own_variance, share) + layer.eps)).sqrt()
    return torch.addcmul(mean - scale * mean.lerp(own_mean, share), values, scale)
