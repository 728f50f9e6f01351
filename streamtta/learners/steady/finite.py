"""This module keeps infinite and undefined numbers out of the averages that `steady` takes."""

from torch import Tensor

MASKED_BELOW = 1000
"""A class is taken to be masked if its logit is this far below the top one."""


def zero_non_finite(values: Tensor) -> Tensor:
    """Replace NaN and infinities with 0. Even at a weight of 0, they would spoil an average."""
    return values.nan_to_num(0, 0, 0)


def is_masked(logits: Tensor) -> Tensor:
    """Return which classes the frozen model rules out, as with a logit of minus infinity."""
    return logits < logits.amax(-1, keepdim=True) - MASKED_BELOW


def centre_logits(logits: Tensor, masked: Tensor) -> Tensor:
    """Return each image's logits minus their mean. Masked classes are left out, and get 0."""
    mean = logits.masked_fill(masked, 0).sum(-1, keepdim=True) / (~masked).sum(-1, keepdim=True)
    return (logits - mean).masked_fill(masked, 0)
