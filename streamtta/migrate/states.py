"""This module upgrades the states that earlier releases saved: stopped runs and adapters."""

import logging
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from streamtta.errors import InputError, first_few
from streamtta.migrate.methods import upgrade_options

log = logging.getLogger(__name__)

_TAG = "streamtta packed 1"
"""This key marks a packed value. `learners/parts/serialization.py` describes the format."""
_EXTRA = "_extra_state"

_MOVED_CLASSES = {"streamtta.vision.colour:Jitter": "streamtta.vision.views:Jitter"}
"""A saved dataclass, named tuple or enum may be rebuilt from its `module:Class` alone. So a class
that a learner can hold needs an entry here when it moves to another module."""

_NO_KEYS_OR_LABELS: dict[str, Any] = {"other_states": {}, "pending": {}, "next_id": 0}
"""A run or an adapter that was saved before keys and late labels existed lacks these entries."""


def upgrade_run_state(
    content: dict[str, Any],
    fresh: dict[str, Any],
    learner: Any,
    count_updates: Callable[[int], int],
) -> dict[str, Any]:
    """Return the content of a run's `state.pt` in today's format, if it has format 1 or 2.

    Args:
        content: What the file holds.
        fresh: The run's state dict before any step.
        learner: The newly built learner.
        count_updates: A function that says how many of the run's first n tasks learn.
    """
    content = _NO_KEYS_OR_LABELS | content
    if content["format"] == 1:
        content |= _from_format_1(content, count_updates)
    if "state" in content:
        content["state"] = without_earlier_steady(content["state"], fresh)
    if content["format"] == 2:
        state, lost = upgrade_state(content["state"], fresh, learner, "learner.")
        if lost:
            raise InputError(
                f"it cannot resume, since the release that stopped it did not save the learner's "
                f"{first_few([f'`{name}`' for name in lost])}; start it anew with --redo"
            )
        content = content | {"format": 3, "state": state}
    return content


def upgrade_adapter_settings(content: dict[str, Any]) -> dict[str, Any]:
    """Return a saved adapter with today's settings.

    Its states are upgraded later, by `upgrade_adapter_state`, since that needs a learner.
    """
    content = _NO_KEYS_OR_LABELS | content
    if content["streamtta_adapter"] in (1, 2):
        content["learner"] = upgrade_options(content["learner"]["method"], content["learner"])
    if content["streamtta_adapter"] != 1:
        return content
    return content | {
        "live": content["live"] is not None,
        "checkpoint": None,
        "pixel_range": None,
    }


def upgrade_adapter_state(
    content: dict[str, Any], part: str, fresh: dict[str, Any], learner: Any
) -> dict[str, Any]:
    """Return the `state` or the `initial` part of a saved adapter, in today's form.

    A run's content, which `upgrade_run_state` has upgraded already, is left as it is.
    """
    stored = without_earlier_steady(content[part], fresh)
    if content.get("streamtta_adapter") != 1:
        return stored
    state, lost = upgrade_state(stored, fresh, learner, "learner." if part == "state" else "")
    if lost and part == "state":
        log.warning(
            f"the release that saved this adapter left out the learner's {', '.join(lost)}; "
            "that starts anew, and the rest carries on"
        )
    return state


def upgrade_state(
    state: dict[str, Any], fresh: dict[str, Any], learner: Any, prefix: str = ""
) -> tuple[dict[str, Any], list[str]]:
    """Return an earlier release's state dict in today's form, and the names of any lost state.

    The releases saved no attribute of a user's own object or inner module. Such an attribute, and
    any attribute that was added later, gets the value that it has in a new learner.

    Args:
        state: The stored state dict.
        fresh: The corresponding state dict of a new learner, before any step.
        learner: The newly built learner, whose entries start with `prefix`.
        prefix: This is `learner.` if the state is that of a learner under its rules.
    """
    state, lost = dict(upgrade_learner_state(state, learner, prefix)), []
    for key, attributes in fresh.items():
        if not (key.endswith(_EXTRA) and isinstance(attributes, dict) and key in state):
            continue
        stored = {
            name: _with_moved_classes(_add_tags(value, attributes.get(name)))
            for name, value in state[key].items()
            if name != "_left_out"
        }
        state[key] = attributes | stored
        path = key.removesuffix(_EXTRA).removeprefix(prefix)
        missing = (name for name in attributes if name not in stored)
        lost += [path + name for name in missing if _can_change(attributes[name])]
    return state, lost


def upgrade_learner_state(state: dict[str, Any], learner: Any, prefix: str = "") -> dict[str, Any]:
    """Return an earlier release's state dict in the form that today's SAR or DeYO loads.

    Plugins that inherit from SAR or DeYO are upgraded too. The state of any other learner stays as
    it is, and so does every entry that does not start with `prefix`.
    """
    base_modules = {base.__module__ for base in type(learner).__mro__}
    if not base_modules & {"streamtta.learners.sar", "streamtta.learners.deyo"}:
        return state
    key = f"{prefix}_extra_state"
    attributes = dict(state[key])
    # The second release wrapped an optimiser's state in a tag, and the first did not.
    wrapper = attributes["optimizer"]
    optimizer = wrapper.get("content", wrapper)
    if "streamtta.learners.sar" in base_modules:
        optimizer = _without_frozen_parameters(optimizer, learner)
        loss = attributes["running_loss"]
        if not isinstance(loss, torch.Tensor):
            loss = math.inf if loss is None else loss
            attributes["running_loss"] = torch.tensor(loss, device=learner.model.device)
    optimizer = _with_todays_rate(optimizer, learner.optimizer)
    if "content" in wrapper:
        attributes["optimizer"] = wrapper | {"content": optimizer}
    else:
        attributes["optimizer"] = optimizer
    return state | {key: attributes}


def without_earlier_steady(state: dict[str, Any], fresh: dict[str, Any]) -> dict[str, Any]:
    """Return a state in which a new learner replaces an earlier `steady`, if it holds one.

    Version 1 learnt weights and kept images, and today's `steady` uses neither. Version 2 kept
    other numbers about each image. The state of the rules, such as the counters and the guard,
    carries over.
    """
    is_steady = "learner.committee.record" in state or "learner.memory.styles" in state
    if not is_steady or "learner.memory.hashes" in state or "learner.memory.hashes" not in fresh:
        return state
    log.warning("an earlier version of `steady` saved this state, so its memory starts empty")
    rules = {key: value for key, value in state.items() if not key.startswith("learner.")}
    return rules | {key: value for key, value in fresh.items() if key.startswith("learner.")}


def _from_format_1(content: dict[str, Any], count_updates: Callable[[int], int]) -> dict[str, Any]:
    """Convert the content of a `state.pt` from format 1 to format 2.

    Format 1 called the guard `watch`, left counting updates to the schedule, and counted no passes.
    """
    state = {re.sub(r"^watch\.", "guard.", key): value for key, value in content["state"].items()}
    state["_extra_state"] = {"updates": count_updates(content["tally"]["tasks"])}
    tally = content["tally"] | {"rows": {"predictions": content["tally"]["graded"]}}
    return {"format": 2, "tally": tally, "passes": {}, "state": state}


def _without_frozen_parameters(saved: dict[str, Any], sar: Any) -> dict[str, Any]:
    """Return SAR's saved optimiser without the parameters that SAR no longer trains.

    SAR used to match `frozen_layers` only by timm's names, so in other networks it trained them.
    """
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
    groups = []
    for group in saved["param_groups"]:
        members = [number for number in group["params"] if number in kept]
        if members:
            groups.append(group | {"params": members})
    moments = {number: value for number, value in saved["state"].items() if number in kept}
    return {"state": moments, "param_groups": groups}


def _with_todays_rate(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return a saved optimiser with the learning rate of `optimizer`, if the initial rates differ.

    The default rate for a ViT has changed, and a saved state would otherwise keep the old rate.
    """
    groups = [
        old | {"lr": new["lr"], "initial_lr": new["initial_lr"]}
        if old.get("initial_lr") != new.get("initial_lr")
        else old
        for old, new in zip(saved["param_groups"], optimizer.param_groups, strict=True)
    ]
    return saved | {"param_groups": groups}


def _add_tags(stored: Any, fresh: Any) -> Any:
    """Add the tags that the first release left off optimisers and weights outside a module.

    `fresh` is the corresponding value of a new learner, and shows where the tags belong.
    """
    if isinstance(stored, dict) and _TAG in stored:
        return stored
    if isinstance(fresh, dict) and fresh.get(_TAG) == "state dict" and isinstance(stored, dict):
        return {_TAG: "state dict", "content": stored, "class": fresh["class"]}
    if isinstance(fresh, dict) and fresh.get(_TAG) == "weight" and hasattr(stored, "shape"):
        return fresh | {"content": (stored, fresh["content"][1])}
    if (
        isinstance(stored, list | tuple)
        and isinstance(fresh, list | tuple)
        and len(stored) == len(fresh)
    ):
        return type(stored)(map(_add_tags, stored, fresh))
    if isinstance(stored, dict) and isinstance(fresh, dict) and _TAG not in fresh:
        return {key: _add_tags(value, fresh.get(key)) for key, value in stored.items()}
    return stored


def _with_moved_classes(packed: Any) -> Any:
    """Return a packed value whose classes are named by their present modules."""
    if type(packed) in (list, tuple):
        return type(packed)(map(_with_moved_classes, packed))
    if type(packed) is not dict:
        return packed
    upgraded = {key: _with_moved_classes(value) for key, value in packed.items()}
    if _TAG in packed:
        upgraded["class"] = _MOVED_CLASSES.get(packed["class"], packed["class"])
    return upgraded


def _can_change(packed: Any) -> bool:
    """Return whether a packed value is of a kind that changes along a stream."""
    if isinstance(packed, dict) and _TAG in packed:
        is_fixed = packed[_TAG] in ("constant", "alias", "weight")
        # A torchvision transform is an object with attributes, but they are its settings.
        return not is_fixed and not packed["class"].startswith("torchvision.")
    if isinstance(packed, dict):
        return any(map(_can_change, packed.values()))
    return isinstance(packed, list | tuple) and any(map(_can_change, packed))
