"""The statistics of a batch's features, which FOA and DPCore hold to those of the source."""

import torch
from torch import Tensor

from streamtta.errors import InputError


def mean_and_spread(features: Tensor) -> Tensor:
    """(2, width): the mean over the samples, and the standard deviation."""
    return torch.stack([features.mean(0), features.std(0)])


def source_statistics(features: Tensor) -> Tensor:
    if len(features) < 2:
        raise InputError("`source_data` needs at least two images, or it has no spread")
    return mean_and_spread(features)
