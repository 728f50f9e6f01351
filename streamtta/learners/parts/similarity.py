"""The product that every search of a queue starts with."""

from torch import Tensor
from torch.nn import functional as F


def similarities(queries: Tensor, entries: Tensor) -> Tensor:
    """`queries @ entries.T`. On a CPU, a 1 x 1 convolution does it in about half the time."""
    if not entries.is_cpu or not len(entries):
        return queries @ entries.T
    as_image = entries[None, :, None].permute(0, 3, 1, 2)
    return F.conv2d(as_image, queries[:, :, None, None]).squeeze((0, 3))
