"""Error by round, and on the probes."""

from collections import Counter
from functools import partial
from math import gcd

import numpy as np
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from streamtta.errors import InputError
from streamtta.results.metrics.groups import Group, shared_and_own_marks
from streamtta.results.metrics.series import Array
from streamtta.results.plots.bands import bands_of, draw_bands, label_bands
from streamtta.results.plots.panels import Line, Panel, Sheet
from streamtta.results.store.folder import count_errors, graded
from streamtta.results.store.runs import Run


def names_of(groups: list[Group]) -> dict[Group, str]:
    """With the marks that set each learner apart."""
    pairs = zip(groups, shared_and_own_marks(groups)[1], strict=True)
    return {group: f"{group.name} ({marks})" if marks else group.name for group, marks in pairs}


def whole_numbers(axes: Axes, sheet: Sheet) -> None:
    axes.xaxis.set_major_locator(
        MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
    )


def round_panels(groups: list[Group]) -> list[Panel]:
    lines = []
    for group, name in names_of(groups).items():
        errors = np.array([_error_by_round(run) for run in group.runs])
        lines.append(Line(group, name, np.arange(errors.shape[1]) + 1, errors))
    return [Panel(lines, "round", "error, %", "marked curves", decorate=whole_numbers)]


def probe_panels(groups: list[Group]) -> list[Panel]:
    """One for each probed domain."""
    lines: dict[str, list[Line]] = {}
    for group, name in names_of(groups).items():
        seeds = [_probe_errors(run) for run in group.runs]
        for domain, (positions, _) in seeds[0].items():
            # A shuffled stream puts each seed's probes at other positions.
            errors = [np.interp(positions, *probes[domain]) for probes in seeds if domain in probes]
            lines.setdefault(domain, []).append(Line(group, name, positions, np.array(errors)))
    bands = bands_of([run for group in groups for run in group.runs])
    return [
        Panel(
            some,
            "samples",
            f"frozen error on {domain}, %",
            "marked curves",
            decorate=partial(draw_bands, bands),
            heading=partial(label_bands, bands),
        )
        for domain, some in lines.items()
    ]


def _error_by_round(run: Run) -> Array:
    """In percent. Segments that come only once, such as a clean start, are in no round."""
    names = [band.name for band in bands_of([run])]
    visits, seen = Counter(names), Counter[str]()
    if (rounds := gcd(*(count for count in visits.values() if count > 1))) < 2:
        raise InputError("--by round needs a stream whose segments recur, as with `repeat`")
    round_of = np.full(len(names), rounds)
    for segment, name in enumerate(names):
        if visits[name] > 1:
            round_of[segment] = seen[name] * rounds // visits[name]
            seen[name] += 1
    counts = count_errors(run)
    own = round_of[counts["segment"].to_numpy()]
    errors, samples = (
        np.bincount(own, counts[name], rounds)[:rounds] for name in ("errors", "samples")
    )
    return 100 * errors / np.where(samples, samples, np.nan)


def _probe_errors(run: Run) -> dict[str, tuple[Array, Array]]:
    """By domain, the positions of its probes and their errors in percent."""
    rows = graded(run, ["domain", "step", "position", "epoch"], "probes")
    probes = (
        rows.filter(pc.field("epoch").is_null())
        .group_by(["domain", "step"], use_threads=False)
        .aggregate([("wrong", "mean"), ("position", "min")])
    )
    found = {}
    for domain in pc.unique(probes["domain"]).to_pylist():
        own = probes.filter(pc.field("domain") == domain)
        found[domain] = own["position_min"].to_numpy(), 100 * own["wrong_mean"].to_numpy()
    return found
