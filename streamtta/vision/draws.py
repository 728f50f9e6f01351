"""One random number for each image of a batch.

They are drawn on the CPU, so a seed gives the same views on every device.
"""

import torch
from torch import Tensor


def uniform(images: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    return torch.empty(len(images)).uniform_(low, high).to(images.device, non_blocking=True)


def chance(images: Tensor, probability: float) -> Tensor:
    return uniform(images) < probability
