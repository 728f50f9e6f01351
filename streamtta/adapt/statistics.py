"""This module measures batch statistics on some images, and holds them fixed for others.

A learner that normalises each batch by its own statistics cannot answer a single image well, and
has no fixed statistics to export. In both cases, statistics of the recent images are used instead.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from streamtta.learners.base import Learner
from streamtta.models.classifier import BatchNorm, Classifier

BUFFERS = ("running_mean", "running_var")
CHUNK_SIZE = 64
"""Statistics are measured on this many images at a time."""
_SIMILAR_CONTRAST = 1.5
"""Two contrasts count as similar if they differ by less than this factor."""

Statistics = dict[str, Tensor]
"""This maps the name of each BatchNorm layer to its mean and variance, of shape (2, channels)."""


@torch.no_grad()
def measure_statistics(learner: Learner, batches: Iterable[Tensor]) -> Statistics:
    """Return the statistics of all the batches, for each layer that uses batch statistics."""
    seen: dict[str, list[Tensor]] = defaultdict(list)

    def note(name: str, layer: BatchNorm, values: Tensor) -> None:
        if values.numel() > values.shape[1]:  # A single value has no variance.
            axes = [0, *range(2, values.ndim)]
            seen[name].append(torch.stack(torch.var_mean(values.float(), axes, correction=0)))

    with _before_batch_statistics(learner, note):
        for images in batches:
            learner.predict(images)
    return {name: _pooled(*torch.stack(parts, 1)) for name, parts in seen.items()}


@torch.no_grad()
def recent_statistics(learner: Learner, images: Tensor) -> Statistics:
    """Return the statistics of all the images, or of the last chunk if the stream just shifted."""
    if not measure_statistics(learner, [images[-2:]]):
        return {}
    latest = measure_statistics(learner, [images[-CHUNK_SIZE:]])
    if len(images) <= CHUNK_SIZE:
        return latest
    # The chunks are interleaved, so that they differ only by chance and not by time.
    count = math.ceil(len(images) / CHUNK_SIZE)
    chunks = [images[start::count] for start in range(count)]
    pooled = measure_statistics(learner, chunks)

    def change(chunk: Tensor, own: Statistics) -> float:
        """Return how far the chunk's answers move if it uses `own` in place of `pooled`."""
        with_pooled, with_own = (_probabilities(learner, each, chunk) for each in (pooled, own))
        return float((with_pooled - with_own).abs().sum(1).mean())

    by_chance = change(chunks[0], measure_statistics(learner, chunks[:1]))
    return pooled if change(images[-CHUNK_SIZE:], latest) <= 2 * by_chance else latest


def come_from_few_classes(learner: Learner, statistics: Statistics, images: Tensor) -> bool:
    """Tell, without labels, whether `statistics` were measured on images of only a few classes.

    Early layers respond to an image's style, and late ones to its class. If the late layers use the
    statistics of one class, the answers spread over all classes and lose confidence. So the images
    are classified again, with the source's statistics in the later half of the layers. The result
    is True if the new answers are more confident, and fall into fewer than half as many classes.

    A sharper test uses the source's statistics in every layer. It is tried only on images of about
    the source's contrast, since a far higher or lower contrast would by itself make the source
    put most images in one class.
    """
    early: Statistics = {}
    for network in networks_of(learner):
        layers = [name for name in statistics if name.startswith(f"{network}.")]
        early |= {name: statistics[name] for name in layers[: math.ceil(len(layers) / 2)]}

    def classes_and_confidence(used: Statistics) -> tuple[float, float]:
        confidence, classes = _probabilities(learner, used, images).max(1)
        shares = classes.cpu().bincount() / len(classes)
        return float(torch.special.entr(shares).sum().exp()), float(confidence.mean())

    own_classes, own_confidence = classes_and_confidence(statistics)
    alternatives = [early, {}] if _has_source_contrast(learner, statistics) else [early]
    return any(
        classes < own_classes / 2 and confidence > own_confidence
        for classes, confidence in map(classes_and_confidence, alternatives)
    )


def _has_source_contrast(learner: Learner, statistics: Statistics) -> bool:
    """Return whether the first layer's standard deviations are, on average, near the source's."""
    name, (_, variance) = next(iter(statistics.items()))
    layer = learner.get_submodule(name)
    if not isinstance(layer, BatchNorm) or layer.running_var is None:
        return False
    ratios = ((variance + layer.eps) / (layer.running_var + layer.eps)).sqrt()
    return float(ratios.log().abs().mean().exp()) < _SIMILAR_CONTRAST


def networks_of(learner: Learner) -> dict[str, Classifier]:
    """Return the learner's model and its copies, such as a teacher, by name."""
    return {name: part for name, part in learner.named_modules() if isinstance(part, Classifier)}


@torch.no_grad()
def _probabilities(learner: Learner, statistics: Statistics, images: Tensor) -> Tensor:
    with fixed_statistics(learner, statistics):
        return learner.predict(images).logits.softmax(1)


def _pooled(variances: Tensor, means: Tensor) -> Tensor:
    return torch.stack([means.mean(0), variances.mean(0) + means.var(0, correction=0)])


@contextmanager
def fixed_statistics(learner: Learner, statistics: Statistics) -> Iterator[None]:
    """Use `statistics` in place of each batch's own. Other layers use their running statistics."""
    with ExitStack() as undo:

        def fix(name: str, layer: BatchNorm, values: Tensor) -> None:
            layer.training = False  # The classifier sets this anew for every pass.
            for buffer, value in zip(BUFFERS, statistics.get(name, ()), strict=False):
                undo.callback(setattr, layer, buffer, getattr(layer, buffer))
                setattr(layer, buffer, value)

        with _before_batch_statistics(learner, fix):
            yield


@contextmanager
def _before_batch_statistics(
    learner: Learner, action: Callable[[str, BatchNorm, Tensor], None]
) -> Iterator[None]:
    """Call `action` with each layer that is about to use batch statistics, and with its input."""

    def hook(name: str, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if isinstance(layer, BatchNorm) and layer.training and not layer.track_running_stats:
            action(name, layer, inputs[0])

    with ExitStack() as hooks:
        for name, layer in learner.named_modules():
            if isinstance(layer, BatchNorm):
                hooks.enter_context(
                    layer.register_forward_pre_hook(partial(hook, name), prepend=True)
                )
        yield
