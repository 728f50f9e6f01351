"""This module upgrades the scenarios that `stress` and `tune` wrote in format 1.

Format 1 has no mark of its own, so it is known by the exact comment on its first line. Later
formats start with another line. A scenario that a person wrote is never changed.
"""

import re
from typing import Any

from streamtta.migrate.methods import upgrade_options

_CONDITION = (
    "(the stream as given|no shift|N domains mixed|domains of (N samples|one sample)|batches of N"
    "|a horizon of N samples|a burst of N (black|noise) frames|(unshifted )?classes in runs of N"
    "|a long tail of N to 1)"
).replace("N", r"[\d,]+")
_FIRST_LINES = {
    "stress": rf"# (With|.+ loses to the source with) {_CONDITION}\.( Give `run` .+)?",
    "tune": r"# Tuned by \S+\. To grade it on another stream, add --set stream=FILE to `run`\.",
}


def format_1_writer(text: str) -> str | None:
    """Return the command that wrote this text in format 1, if one did."""
    line = text.partition("\n")[0]
    return next((name for name, first in _FIRST_LINES.items() if re.fullmatch(first, line)), None)


def upgrade_scenario(text: str, scenario: Any) -> Any:
    """Return today's content of a scenario file, given its text and its plain content."""
    if not (command := format_1_writer(text)) or not isinstance(scenario, dict):
        return scenario
    scenario = dict(scenario)
    if isinstance(scenario.get("learners"), list):
        scenario["learners"] = list(map(_upgrade_learner, scenario["learners"]))
    if command == "stress" and isinstance(scenario.get("stream"), dict):
        # A segment without an order was shuffled, even that of a log.
        scenario["stream"] = {"order": "shuffled"} | scenario["stream"]
    return scenario


def _upgrade_learner(entry: Any) -> Any:
    if not isinstance(entry, dict) or not isinstance(method := entry.get("method"), str):
        return entry
    entry = upgrade_options(method, entry)
    if isinstance(tuned := entry.get("tuned"), dict) and isinstance(tuned.get("chose"), dict):
        entry["tuned"] = tuned | {"chose": upgrade_options(method, tuned["chose"])}
    return entry
