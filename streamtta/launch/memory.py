"""This module estimates the memory that a run needs."""

import os
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from streamtta.adapt.config import AdapterConfig
from streamtta.errors import InputError
from streamtta.learners.base import Learner
from streamtta.models.classifier import Classifier


def machine_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def refuse_oversized_state(config: AdapterConfig, size: tuple[int, int]) -> None:
    """Raise an error if the learner's state would not fit in memory, without allocating it."""
    learner = _build_on_meta_device(config, size)
    if learner is not None and (needed := _state_bytes(learner)) > machine_memory():
        raise InputError(
            f"its state alone would take {needed / 1e9:,.0f} GB, and this machine has "
            f"{machine_memory() / 1e9:,.0f}; lower the size of its queue or bank"
        )


def estimate_memory(config: AdapterConfig, size: tuple[int, int], batch_size: int) -> int:
    """Estimate the bytes of the state, its copies, the optimiser and one pass's activations."""
    if (learner := _build_on_meta_device(config, size)) is None:
        learner = config.build_learner(config.classifier(size))
    copies = 1 + config.rules.may_reset + bool(config.rules.guard)
    trained = sum(each.nbytes for each in learner.parameters() if each.requires_grad)
    layers = _activation_bytes(config.classifier(size))
    # Without gradients, only a layer's input and output are held at once.
    activations = sum(layers) if trained else 2 * max(layers, default=0)
    return copies * _state_bytes(learner) + 2 * trained + batch_size * activations


def _activation_bytes(model: Classifier) -> list[int]:
    """Return the size of each tensor that a backward pass needs for one image."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:  # This leaves out the weights, which are frozen.
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(torch.zeros(2, 3, *model.size, requires_grad=True), "batch")
    return [tensor.nbytes // 2 for tensor in kept.values()]


def _build_on_meta_device(config: AdapterConfig, size: tuple[int, int]) -> Learner | None:
    """Build the learner on torch's `meta` device, whose tensors take no memory and hold no values.

    Return None if that fails, as it does for a learner that needs values. The learner is later
    built on the CPU, which raises any real error.
    """
    config = replace(config, device=torch.device("meta"))
    try:
        return config.build_learner(config.classifier(size))
    except Exception:
        return None


def _state_bytes(learner: Learner) -> int:
    leaves = tree_leaves(dict(learner.state_dict()))
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
