"""`plot`: every figure of a folder's runs."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from streamtta.errors import InputError, unknown
from streamtta.files import PathLike
from streamtta.results.metrics.diagnostics import SHARES, course, diagnostics_of
from streamtta.results.metrics.groups import Group, by_task, task_title, under_title
from streamtta.results.outputs import check_figure_path
from streamtta.results.plots.figures import COLUMN_WIDTH, SCREEN_WIDTH, save_figure
from streamtta.results.plots.over_time import (
    moving_panels,
    names_of,
    probe_panels,
    round_panels,
    whole_numbers,
)
from streamtta.results.plots.panels import Line, Panel, draw_panels
from streamtta.results.plots.samples import draw_features, draw_gallery
from streamtta.results.plots.tradeoffs import cost_panels, sweep_panel
from streamtta.results.text import readable
from streamtta.store.folder import Run, left_out, require_runs

log = logging.getLogger(__name__)


# MERGED diagnostics.py: Accuracy and what learners log, against the epoch or the step.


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


Names = str | Sequence[str]
Drawer = Callable[[list[Group]], list[Panel]]


def plot(
    folder: PathLike,
    out: PathLike | None = None,
    *,
    window: int | None = None,
    learners: Names | None = None,
    by: str | None = None,
    diagnostic: Names | None = None,
    probes: bool = False,
    features: bool = False,
    gallery: bool = False,
    width: float | None = None,
) -> Figure:
    """Draw a folder's runs, by default as error over time, and return the Matplotlib figure.

    Args:
        folder: The folder that `run` wrote to.
        out: A .png, .pdf or .svg file to save the figure in.
        window: The number of samples that each point averages, or that a picture draws on.
        learners: The names of those to draw. By default all are.
        by: Draw error against `round`, `cost` or a log's `time`, or accuracy against a swept key.
        diagnostic: Draw `accuracy`, `pseudo_label_accuracy` or a number that learners log, such
            as `clean_share`, against the epoch or the step. Several names give a panel each.
        probes: Draw the frozen error on each probed domain.
        features: Draw the features in two dimensions, with clean and noisy samples marked.
        gallery: Show clean and noisy samples, with pseudo-label and clean probability.
        width: In inches. By default a PDF fits a paper's column, and the others a screen.

    >>> short = {"stream.sequence": [{"domain": "noise", "samples": 64}], "learners": "source"}
    >>> _ = streamtta.run("quickstart", "out", overrides=short)
    >>> streamtta.plot("out", "cost.png", by="cost").axes[0].get_xlabel()
    'ms per sample'
    """
    if (chosen := bool(by) + bool(diagnostic) + probes + features + gallery) > 1:
        raise InputError(
            "a plot is one of --by, --diagnostic, --probes, --features and --gallery; "
            "draw them in turn"
        )
    if width is None:
        width = COLUMN_WIDTH if out and Path(out).suffix.lower() == ".pdf" else SCREEN_WIDTH
    if not 2.5 <= width <= 30 or (window is not None and window < 1):
        raise InputError("a plot's width is from 2.5 to 30 inches, and its window is 1 or more")
    if out is not None:
        check_figure_path(Path(out))
    tasks = _tasks(Path(folder), learners, finished_only=bool(chosen))
    groups = [group for groups in tasks for group in groups]

    if features or gallery:
        return _saved((draw_features if features else draw_gallery)(groups, window, width), out)
    if by == "time":
        panels = _by_task(tasks, partial(moving_panels, window=window, clock=True))
    elif by and by not in ("round", "cost"):
        panels = [sweep_panel(groups, readable(by))]
    elif by:
        panels = _by_task(tasks, round_panels if by == "round" else cost_panels)
    elif diagnostic:
        names = _known_diagnostics(_listed(diagnostic), groups)
        panels = _by_task(tasks, partial(diagnostic_panels, names=names, window=window))
    else:
        panels = _by_task(tasks, probe_panels if probes else partial(moving_panels, window=window))
    if not panels:
        lacking = "probes; add `probes` to the scenario" if probes else "value of that diagnostic"
        raise InputError(f"the runs in {folder} have no {lacking}")
    return _saved(draw_panels(panels, width), out)


def _saved(figure: Figure, out: PathLike | None) -> Figure:
    if out is not None:
        save_figure(figure, Path(out))
    return figure


def draw_errors(groups: list[Group]) -> Figure:
    """Error over time for the learners of one task."""
    return draw_panels(moving_panels(groups, None), SCREEN_WIDTH)


def _tasks(folder: Path, learners: Names | None, finished_only: bool) -> list[list[Group]]:
    def has_started(run: Run) -> bool:
        return not (run.damage or run.record.outdated) and any(
            map(len, run.parts("predictions", ["step"]))
        )

    runs = require_runs(folder)
    shown = [run for run in runs if (run.finished if finished_only else has_started(run))]
    for warning in left_out([run for run in runs if run not in shown]):
        log.warning(warning)
    if not (tasks := by_task(shown)):
        state = "finished" if finished_only else "saved a prediction"
        raise InputError(f"no run in {folder} has {state} yet")
    if not learners:
        return tasks
    names, groups = _listed(learners), [group for groups in tasks for group in groups]
    for name in names:
        if not any(group.is_called(name) for group in groups):
            raise InputError(unknown("learner", name, dict.fromkeys(g.name for g in groups)))
    chosen = ([g for g in groups if any(map(g.is_called, names))] for groups in tasks)
    return list(filter(None, chosen))


def _by_task(tasks: list[list[Group]], draw: Drawer) -> list[Panel]:
    if len(tasks) == 1:
        return draw(tasks[0])
    return [
        replace(panel, title=task_title(groups))
        for groups in tasks
        for panel in draw(under_title(groups))
    ]


def _known_diagnostics(names: list[str], groups: list[Group]) -> list[str]:
    known = dict.fromkeys(name for group in groups for name in diagnostics_of(group.runs[0]))
    names = [name if name in known else re.sub("[- ]", "_", name) for name in names]
    for name in names:
        if name not in known:
            raise InputError(unknown("diagnostic", name, known))
    return names


def _listed(names: Names) -> list[str]:
    """Text is split at commas, but not at those in a name like `tent (lr 1, steps 2)`."""
    listed = re.split(r",(?![^()]*\))", names) if isinstance(names, str) else names
    return [readable(name).strip() for name in listed if name.strip()]
