"""This module upgrades the files that `Adapter.save` wrote, and the learners' states in them."""

import logging
from typing import Any

from streamtta.migrate.learner_states import upgrade_learner_state
from streamtta.migrate.methods import upgrade_options

log = logging.getLogger(__name__)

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
