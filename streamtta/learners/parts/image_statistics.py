"""This module lets a method choose BatchNorm's statistics for each image separately."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from streamtta.models.classifier import BatchNorm, Classifier

Choice = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
"""This function takes a layer's number, and each image's own mean and variance at the layer's
input. It returns the mean and variance to normalise with. All have the shape (images, channels)."""


@torch.no_grad()
def batch_norms_in_order(model: Classifier, min_dimensions: int = 2) -> list[BatchNorm]:
    """Return the BatchNorm layers that can normalise each image separately, in running order.

    Such a layer has running statistics, runs once in a pass, and gets one row for each image.
    """
    images = torch.zeros(3, 3, *model.size, device=model.device)
    inputs: dict[BatchNorm, list[torch.Size]] = {}

    def note(layer: BatchNorm, values: tuple[Tensor, ...]) -> None:
        inputs.setdefault(layer, []).append(values[0].shape)

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, BatchNorm) and layer.running_mean is not None:
                hooks.enter_context(layer.register_forward_pre_hook(note))
        model(images)
    return [
        layer
        for layer, (shape, *later_calls) in inputs.items()
        if not later_calls and shape[0] == len(images) and len(shape) >= min_dimensions
    ]


def running_statistics(layer: BatchNorm) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance that the layer learnt from the source data."""
    assert layer.running_mean is not None
    assert layer.running_var is not None
    return layer.running_mean, layer.running_var


@contextmanager
def observe_statistics(layers: Sequence[BatchNorm]) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Yield a list, to which a pass adds the images' own means and variances at each layer."""
    observed = []

    def observe(layer: BatchNorm, inputs: tuple[Tensor, ...]) -> None:
        observed.append(_own_statistics(inputs[0].to(running_statistics(layer)[0].dtype)))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(observe))
        yield observed


@contextmanager
def statistics_for_each_image(layers: Sequence[BatchNorm], choose: Choice) -> Iterator[None]:
    """Make the layers normalise each image with the statistics that `choose` returns for it."""
    with ExitStack() as hooks:
        for number, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_pre_hook(partial(_rescale, choose, number)))
        yield


def _rescale(choose: Choice, number: int, layer: BatchNorm, inputs: tuple[Tensor, ...]) -> Tensor:
    """Rescale a layer's input, so that its own arithmetic gives the chosen normalisation."""
    source_mean, source_variance = running_statistics(layer)
    values = inputs[0].to(source_mean.dtype)
    own_mean, own_variance = _own_statistics(values)
    # Statistics need full precision. The `meta` device, which estimates memory, has no autocast.
    with torch.autocast("cpu" if values.is_meta else values.device.type, enabled=False):
        mean, variance = choose(number, own_mean, own_variance)
    scale = ((source_variance + layer.eps) / (variance + layer.eps)).sqrt()
    shift = source_mean.addcmul(scale, mean, value=-1)
    shape = *scale.shape, *[1] * (values.ndim - 2)
    return shift.view(shape).addcmul(values, scale.view(shape)).to(inputs[0].dtype)


def _own_statistics(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's mean and variance over its positions, in the shape (images, channels)."""
    if values.ndim == 2:  # A vector is a feature map of one position.
        values = values[:, :, None]
    positions = tuple(range(2, values.ndim))
    mean = values.mean(positions, keepdim=True)
    return mean.flatten(1), (values - mean).square_().mean(positions)
