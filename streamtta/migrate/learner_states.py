"""This module upgrades the saved states of built-in learners, and of plugins that inherit them."""

import math
from typing import Any

import torch
from torch import nn


def upgrade_learner_state(state: dict[str, Any], learner: Any, prefix: str = "") -> dict[str, Any]:
    """Return a released state dict in the form that `learner`, which is newly built, loads.

    The learner's entries are those that start with `prefix`. All others stay as they are.
    """
    homes = {base.__module__ for base in type(learner).__mro__}
    if not homes & {"streamtta.learners.sar", "streamtta.learners.deyo"}:
        return state
    key = f"{prefix}_extra_state"
    attributes = dict(state[key])
    # The second release wrapped an optimiser's state in a tag, and the first did not.
    wrapper = attributes["optimizer"]
    optimizer = wrapper.get("content", wrapper)
    if "streamtta.learners.sar" in homes:
        optimizer = _without_frozen_parameters(optimizer, learner)
        if not isinstance(loss := attributes["running_loss"], torch.Tensor):
            loss = math.inf if loss is None else loss
            attributes["running_loss"] = torch.tensor(loss, device=learner.model.device)
    optimizer = _with_todays_rate(optimizer, learner.optimizer)
    attributes["optimizer"] = wrapper | (
        {"content": optimizer} if "content" in wrapper else optimizer
    )
    return state | {key: attributes}


def _without_frozen_parameters(saved: dict[str, Any], sar: Any) -> dict[str, Any]:
    """SAR's optimiser also held the frozen layers that match only under timm's names."""
    trained = [each for group in sar.optimizer.param_groups for each in group["params"]]
    if sum(len(group["params"]) for group in saved["param_groups"]) == len(trained):
        return saved
    kinds = nn.modules.batchnorm._BatchNorm | nn.LayerNorm | nn.GroupNorm
    starts = tuple(f"{layer}." for layer in sar.options.frozen_layers)
    held = [
        parameter
        for layer_name, layer in sar.model.network.named_modules()
        if isinstance(layer, kinds)
        for name, parameter in layer.named_parameters(layer_name, recurse=False)
        if not name.removeprefix("encoder.0.").startswith(starts)
    ]
    head, still_trained = set(sar.model.head_parameters()), set(trained)
    held.sort(key=lambda parameter: parameter in head)  # The head's group comes last.
    kept = {number for number, parameter in enumerate(held) if parameter in still_trained}
    groups = [
        group | {"params": members}
        for group in saved["param_groups"]
        if (members := [number for number in group["params"] if number in kept])
    ]
    moments = {number: value for number, value in saved["state"].items() if number in kept}
    return {"state": moments, "param_groups": groups}


def _with_todays_rate(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A saved optimiser holds its rate, which would outlast the change of the default on a ViT."""
    groups = [
        old | {"lr": new["lr"], "initial_lr": new["initial_lr"]}
        if old.get("initial_lr") != new.get("initial_lr")
        else old
        for old, new in zip(saved["param_groups"], optimizer.param_groups, strict=True)
    ]
    return saved | {"param_groups": groups}
