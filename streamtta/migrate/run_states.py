"""This module upgrades `state.pt`, from which a stopped run resumes."""

import re
from collections.abc import Callable
from typing import Any

from streamtta.errors import InputError, some
from streamtta.migrate.adapters import upgrade_state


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
