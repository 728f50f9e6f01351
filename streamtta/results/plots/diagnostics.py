"""Accuracy and what learners log, against the epoch or the step."""

import numpy as np

from streamtta.results.metrics.diagnostics import SHARES, course
from streamtta.results.metrics.groups import Group
from streamtta.results.plots.curves import names_of, whole_numbers
from streamtta.results.plots.panels import Line, Panel


def diagnostic_panels(groups: list[Group], names: list[str], window: int | None) -> list[Panel]:
    """One for each name, or two where some learners are offline and some online."""
    lines: dict[tuple[str, str], list[Line]] = {}
    for name in names:
        for group, shown in names_of(groups).items():
            if seeds := list(filter(None, (course(run, name, window) for run in group.runs))):
                at = seeds[0].at
                values = np.array([np.interp(at, *seed) for seed in seeds])
                unit = "epoch" if group.record.settings.epochs else "step"
                lines.setdefault((name, unit), []).append(Line(group, shown, at, values))
    return [
        Panel(
            some,
            unit,
            f"{SHARES[name]}, %" if name in SHARES else name,
            "marked curves",
            decorate=whole_numbers,
        )
        for (name, unit), some in lines.items()
    ]
