"""This module upgrades `state.pt`, from which a stopped run resumes."""

import logging
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from streamtta.errors import InputError, some
from streamtta.migrate.methods import upgrade_options

log = logging.getLogger(__name__)


# MERGED learner_states.py: This module upgrades the saved states of built-in learners, and of plugins that inherit them.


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


# MERGED adapters.py: This module upgrades the files that `Adapter.save` wrote, and the learners' states in them.


_TAG = "streamtta packed 1"
_EXTRA = "_extra_state"


def upgrade_settings(content: dict[str, Any]) -> dict[str, Any]:
    """Return a saved adapter with today's settings. Its states need a learner, so they wait."""
    if content["streamtta_adapter"] != 1:
        return content
    return content | {
        "learner": upgrade_options(content["learner"]["method"], content["learner"]),
        "live": content["live"] is not None,
        "checkpoint": None,
        "pixel_range": None,
    }


def upgrade_adapter_state(
    content: dict[str, Any], part: str, fresh: dict[str, Any], learner: Any
) -> dict[str, Any]:
    """Return the `state` or the `initial` part of a saved adapter, in today's form."""
    stored: dict[str, Any] = content[part]
    if content["streamtta_adapter"] != 1:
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
    """Return a released state dict in today's form, and the names of what its release lost.

    The releases saved no attribute of a user's own object or inner module. Such an attribute, and
    any that is new since, starts as in a new learner.

    Args:
        state: The stored state dict.
        fresh: The same state dict of today, before any step.
        learner: The newly built learner, whose entries start with `prefix`.
        prefix: `learner.` in the state of a learner under its rules.
    """
    state, lost = dict(upgrade_learner_state(state, learner, prefix)), []
    for key, now in fresh.items():
        if not (key.endswith(_EXTRA) and isinstance(now, dict) and key in state):
            continue
        then = {name: value for name, value in state[key].items() if name != "_left_out"}
        state[key] = now | {name: _tagged(value, now.get(name)) for name, value in then.items()}
        missing = (name for name in now if name not in then and _learns(now[name]))
        lost += [key.removesuffix(_EXTRA).removeprefix(prefix) + name for name in missing]
    return state, lost


def _tagged(then: Any, now: Any) -> Any:
    """The first release saved optimisers and loose weights without a tag."""
    if isinstance(then, dict) and _TAG in then:
        return then
    if isinstance(now, dict) and now.get(_TAG) == "state dict" and isinstance(then, dict):
        return {_TAG: "state dict", "content": then, "class": now["class"]}
    if isinstance(now, dict) and now.get(_TAG) == "weight" and hasattr(then, "shape"):
        return now | {"content": (then, now["content"][1])}
    if isinstance(then, list | tuple) and isinstance(now, list | tuple) and len(then) == len(now):
        return type(then)(map(_tagged, then, now))
    if isinstance(then, dict) and isinstance(now, dict) and _TAG not in now:
        return {key: _tagged(value, now.get(key)) for key, value in then.items()}
    return then


def _learns(packed: Any) -> bool:
    """Tell whether a value is of a kind that changes along a stream, unlike a transform."""
    if isinstance(packed, dict) and _TAG in packed:
        is_fixed = packed[_TAG] in ("constant", "alias", "weight")
        return not is_fixed and not packed["class"].startswith("torchvision.")
    parts = packed.values() if isinstance(packed, dict) else packed
    return isinstance(packed, dict | list | tuple) and any(map(_learns, parts))


def upgrade_run_state(
    content: dict[str, Any],
    fresh: dict[str, Any],
    learner: Any,
    count_updates: Callable[[int], int],
) -> dict[str, Any]:
    """Return the content of a file of format 1 or 2 in today's format. Any other stays as it is.

    Args:
        content: What the file holds.
        fresh: The run's state dict before any step.
        learner: The newly built learner.
        count_updates: Returns how many of the run's first so many tasks learn.
    """
    if content["format"] == 1:
        content = _from_format_1(content, count_updates)
    if content["format"] == 2:
        state, lost = upgrade_state(content["state"], fresh, learner, "learner.")
        if lost:
            raise InputError(
                f"it cannot resume, since the release that stopped it did not save the learner's "
                f"{some([f'`{name}`' for name in lost])}; start it anew with --redo"
            )
        content = content | {"format": 3, "state": state}
    return content


def _from_format_1(content: dict[str, Any], count_updates: Callable[[int], int]) -> dict[str, Any]:
    """It called the guard `watch`, left counting updates to the schedule, and counted no passes."""
    state = {re.sub(r"^watch\.", "guard.", key): value for key, value in content["state"].items()}
    state["_extra_state"] = {"updates": count_updates(content["tally"]["tasks"])}
    tally = content["tally"] | {"rows": {"predictions": content["tally"]["graded"]}}
    return {"format": 2, "tally": tally, "passes": {}, "state": state}
