"""This module makes a mean teacher, and copies and blends sets of weights."""

import copy
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


def frozen_copy(model: Network) -> Network:
    """Return a copy that no gradient reaches, to use as a teacher or as the source model.

    Args:
        model: A learner's classifier, or any network.

    >>> from torch import nn
    >>> streamtta.learners.frozen_copy(nn.Linear(2, 2)).weight.requires_grad
    False
    """
    return copy.deepcopy(model).requires_grad_(False)


def update_ema(teacher: nn.Module, student: nn.Module, momentum: float) -> None:
    """Update a teacher's parameters, which are an exponential moving average of a student's.

    Args:
        teacher: A `frozen_copy` of the student. It keeps BatchNorm statistics of its own.
        student: The network that is trained.
        momentum: The share of its own parameters that the teacher keeps, such as 0.999.

    >>> from torch import nn
    >>> teacher, student = nn.PReLU(init=0), nn.PReLU(init=1)
    >>> streamtta.learners.update_ema(teacher, student, momentum=0.75)
    >>> teacher.weight.item()
    0.25
    """
    move_towards(teacher.parameters(), student.parameters(), momentum)


@torch.no_grad()
def move_towards(moved: Iterable[Tensor], goals: Iterable[Tensor], momentum: float) -> None:
    """Move each tensor towards its goal in place, keeping the share `momentum` of its value."""
    torch._foreach_lerp_(list(moved), list(goals), 1 - momentum)


def snapshot(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


@torch.no_grad()
def restore(tensors: Iterable[Tensor], saved: list[Tensor]) -> None:
    """Copy the saved values into the tensors."""
    torch._foreach_copy_(list(tensors), saved)
