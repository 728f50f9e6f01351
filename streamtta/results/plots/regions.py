"""Which learners and domains the pictures of clean and noisy samples show."""

import logging
from dataclasses import dataclass

from streamtta.errors import InputError, some
from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.regions import Window, windows_of

log = logging.getLogger(__name__)

_MAX_ROWS = 15
_WINDOW, _MAX_WINDOW = 500, 3000
"""The time and the memory of t-SNE grow with its square."""


@dataclass(frozen=True)
class Row:
    title: str
    early: Window
    late: Window


def rows_of(groups: list[Group], outputs: tuple[str, ...], window: int | None) -> list[Row]:
    """One for each domain of each learner that recorded the outputs, from its first seed."""
    if (window := window or _WINDOW) > _MAX_WINDOW:
        raise InputError(f"this picture's window is {_MAX_WINDOW:,} samples at most")
    able = [g for g in groups if set(outputs) <= set(g.record.settings.record)]
    if not able:
        raise InputError(
            f"this picture needs a learner that tells clean samples from noisy ones, such as "
            f"cng-sfda, run with `record: [{', '.join(outputs)}]` in its scenario"
        )
    rows = [
        Row(f"{group.name}, {domain}", *windows)
        for group in able
        for domain, windows in windows_of(group.runs[0], window).items()
    ]
    if not rows:
        raise InputError(
            f"{some([group.name for group in able])} judged no samples after its warm-up; "
            "give it a longer stream, or a lower `warmup`"
        )
    if len(rows) > _MAX_ROWS:
        log.warning(f"the picture shows {_MAX_ROWS} of {len(rows)} rows; choose --learners")
    return rows[:_MAX_ROWS]
