"""One point for each learner's runs: against its cost, or against a swept setting."""

from functools import partial
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from streamtta.errors import InputError, unknown
from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.scores import mean_error, ms_per_sample
from streamtta.results.metrics.series import Array
from streamtta.results.plots.figures import shortened
from streamtta.results.plots.over_time import names_of
from streamtta.results.plots.panels import Line, Panel, Sheet


def cost_panels(groups: list[Group]) -> list[Panel]:
    lines = []
    for group, name in names_of(groups).items():
        cost = np.array([fmean(map(ms_per_sample, group.runs))])
        lines.append(Line(group, name, cost, np.array(_errors(group))[:, None]))
    lines.sort(key=lambda line: -line.y.mean())
    costs, errors = np.array(sorted((line.x[0], line.y.mean()) for line in lines)).T

    def decorate(axes: Axes, sheet: Sheet) -> None:
        """The steps are the least error that each cost can buy."""
        axes.step(costs, np.minimum.accumulate(errors), where="post", c="0.75", lw=0.7, zorder=1)
        if costs[-1] > 4 * costs[0] > 0:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(
                LogLocator(subs=(1, 2, 5) if costs[-1] < 300 * costs[0] else (1,))
            )
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.xaxis.set_minor_formatter(NullFormatter())

    return [Panel(lines, "ms per sample", "error, %", "points", decorate=decorate)]


def sweep_panel(groups: list[Group], key: str) -> Panel:
    """`key` is a swept key or its end, so `lr` takes in every learner's `lr`."""
    swept = dict.fromkeys(name for group in groups for name in group.record.sweep)
    if not (keys := [name for name in swept if f".{name}".endswith(f".{key}")]):
        raise InputError(f"--by: {unknown('setting', key, [*swept, 'round', 'cost', 'time'])}")
    curves: dict[str, dict[str, Group]] = {}
    for group in groups:
        own = [name for name in keys if name in group.record.sweep]
        if len(own) > 1:
            raise InputError(f"--by {key} could be {' or '.join(own)}; name one in full")
        if own:
            name = group.with_version(group.named_without(own))
            curves.setdefault(name, {})[group.record.sweep[own[0]]] = group
    places = _places(list(dict.fromkeys(value for curve in curves.values() for value in curve)))

    lines = []
    for name, curve in curves.items():
        values = sorted(curve, key=places.__getitem__)
        errors = [_errors(curve[value]) for value in values]
        # Points may have different numbers of seeds, so each is padded with its own mean.
        seeds = max(map(len, errors))
        padded = [some + [fmean(some)] * (seeds - len(some)) for some in errors]
        x = np.array([places[value] for value in values])
        lines.append(Line(curve[values[0]], name, x, 100 - np.array(padded).T))
    ends = np.array([min(places.values()), max(places.values())])
    for group in groups:  # a learner that no sweep reaches is a level line
        if group.record.sweep.keys() <= {"case"}:
            accuracy = 100 - np.array(_errors(group))[:, None].repeat(2, 1)
            lines.append(Line(group, group.with_version(group.name), ends, accuracy, is_level=True))
    return Panel(lines, key, "accuracy, %", "marked curves", decorate=partial(_name_ticks, places))


def _errors(group: Group) -> list[float]:
    """The mean over domains of each seed, in percent."""
    errors = [error for error in map(mean_error, group.runs) if error is not None]
    if not errors:
        raise InputError(f"no sample of {group.name} has a label, so it has no error to draw")
    return [100 * error for error in errors]


def _places(values: list[str]) -> dict[str, float]:
    """Values that are not all numbers stand evenly, in the sweep's order."""
    try:
        return {value: float(value) for value in values}
    except ValueError:
        return {value: place for place, value in enumerate(values)}


def _name_ticks(places: dict[str, float], axes: Axes, sheet: Sheet) -> None:
    """Ticks show the values as they were written, on the scale that spaces them most evenly."""
    x = np.unique(list(places.values()))

    def narrowest_gap(scaled: Array) -> float:
        return float(np.diff(scaled).min() / np.ptp(scaled)) if len(x) > 1 else 1

    gap = narrowest_gap(x)
    if x[0] > 0 and narrowest_gap(np.log(x)) > gap:
        gap = narrowest_gap(np.log(x))
        axes.set_xscale("log")
        axes.minorticks_off()
    elif x[0] == 0 and len(x) > 2 and gap < 0.1:  # as in 0, 0.01, 0.1, 1
        gap = 1 / len(x)
        axes.set_xscale("symlog", linthresh=x[1])
    names = [shortened(value, 20) for value in places]
    crowded = max(map(len, names)) + 1 > gap * sheet.characters(0.7)
    axes.set_xticks(list(places.values()), names, rotation=90 * crowded)
