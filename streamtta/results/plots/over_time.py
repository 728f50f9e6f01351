"""Error by round, and on the probes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any

import matplotlib.dates
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from streamtta.errors import InputError
from streamtta.results.metrics.groups import Group, shared_and_own_marks
from streamtta.results.metrics.series import Array, count_ungraded, numbers_in
from streamtta.results.plots.bands import Band, bands_of, draw_bands, label_bands
from streamtta.results.plots.panels import Line, Panel, Sheet
from streamtta.store.folder import Run, count_errors, find_runs, graded
from streamtta.store.tables import is_wrong

# MERGED moving.py: Figures over a moving window, against the position in the stream or a log's clock.


_dates: Any = matplotlib.dates  # it has no type annotations
_POINTS = 1200
_TICKS = ["%Y", "%b", "%b %d", "%H:%M", "%H:%M", "%H:%M:%S.%f"]
_FIRST_TICKS = ["", "%Y", "%b %d", "%b %d", "%H:%M", "%H:%M:%S.%f"]
"""For ticks that are years, months, days, hours, minutes and seconds apart."""
_FEW_LABELS = 0.5
"""With a lower share of labels, the figures that need none are drawn too."""


def _means(values: Array, starts: Array, ends: Array) -> Array:
    total = np.concatenate([[0], values.cumsum(dtype=float)])
    means: Array = (total[ends] - total[starts]) / (ends - starts)
    return means


def _commonest(classes: Array, starts: Array, ends: Array) -> Array:
    codes = classes.astype(int) + 1  # an output that was not finite is -1
    windows = zip(starts, ends, strict=True)
    return np.array([np.bincount(codes[start:end]).max() / (end - start) for start, end in windows])


@dataclass(frozen=True)
class _Measure:
    name: str
    of_samples: Callable[[Run], Array]
    """NaN for a sample that has none."""
    of_windows: Callable[[Array, Array, Array], Array] = _means


def moving_panels(groups: list[Group], window: int | None, clock: bool = False) -> list[Panel]:
    """The error, and where labels are few, what can be known without them."""
    bands = bands_of([run for group in groups for run in _shown(group)])
    first = _shown(groups[0])[0]
    total, (unlabelled, unknown) = first.count_rows("predictions"), count_ungraded(first)
    graded = total - unlabelled - unknown
    x_label = _clock_label(first) if clock else "samples"

    def panel(measure: _Measure, span: int, y_label: str, x_note: str) -> Panel:
        curves = (_curve(*named, measure, span, clock) for named in names_of(groups).items())
        return Panel(
            # The legend lists them as they lie, from the top.
            [line for _, line in sorted(filter(None, curves), key=lambda curve: -curve[0])],
            x_label + x_note,
            y_label,
            # The closing table's mean is over domains, so the legend says which it gives.
            legend_title="over all samples"
            if measure.of_windows != _means
            else "mean over samples",
            decorate=partial(_decorate, None if clock else bands),
            heading=None if clock else partial(label_bands, bands),
        )

    panels = []
    if graded:
        span = window or _window_for(bands, graded / total)
        note = f" ({unlabelled:,} have no label, and are left out)" * bool(unlabelled)
        y_label = f"error over the last {span:,} {'labelled ' * (graded < total)}samples, %"
        panels.append(panel(_Measure("error", _errors), span, y_label, note))
    if not graded or unlabelled > _FEW_LABELS * total:
        measures = (
            _Measure("disagreement with source", partial(_disagreements, _sources(groups))),
            _Measure("confidence", partial(numbers_in, column="confidence")),
            _Measure("commonest class", partial(numbers_in, column="prediction"), _commonest),
        )
        span = window or _window_for(bands, 1)
        note = f" (no labels used; window of {span:,})"
        panels += (panel(each, span, f"{each.name}, %", note) for each in measures)
    return [panel for panel in panels if panel.lines]


def _errors(run: Run) -> Array:
    wrong = is_wrong(run.table("predictions", ["label", "prediction"]))
    return np.asarray(wrong.cast(pa.float32()))


def _sources(groups: list[Group]) -> dict[int, Run]:
    """By seed. `--learners` may have left the source out, so the folder is searched too."""
    runs = [*find_runs(groups[0].folder), *(run for group in groups for run in group.runs)]
    return {
        run.record.seed: run
        for run in runs
        if run.finished
        and run.record.settings.method == "source"
        and run.record.task == groups[0].record.task
    }


def _disagreements(sources: dict[int, Run], run: Run) -> Array:
    own, source = numbers_in(run, "prediction"), sources.get(run.record.seed)
    if source is None or run.record.settings.method == "source":
        return np.full(len(own), np.nan)
    differs: Array = own != numbers_in(source, "prediction")[: len(own)]
    return differs


def _shown(group: Group) -> list[Run]:
    """An unfinished run is drawn only while its learner has no finished one."""
    return [run for run in group.runs if run.finished] or group.runs[:1]


def _window_for(bands: list[Band], labelled_share: float) -> int:
    """Short enough to show the course of a segment, long enough to hide the noise."""
    total, segment = bands[-1].stop, np.median([band.stop - band.start for band in bands])
    wanted = max(min(total / 20, segment / 4), total / 100 if len(bands) > 25 else 0)
    return int(float(f"{max(wanted * labelled_share, 1):.1g}"))


def _curve(
    group: Group, name: str, measure: _Measure, window: int, clock: bool
) -> tuple[float, Line] | None:
    """With its figure for the whole stream. None if no sample has the measure."""
    runs, curves, wholes = _shown(group), [], []
    for run in runs:
        values = measure.of_samples(run)
        at = _places(run, clock)[: len(values)]  # a run that is going may have grown since
        rows = np.flatnonzero(np.isfinite(values) & np.isfinite(at))
        if count := len(rows := rows[at[rows].argsort(kind="stable")]):
            ends = np.unique(
                np.linspace(min(max(window // 2, 1), count), count, _POINTS).astype(int)
            )
            shares = measure.of_windows(values[rows], np.maximum(ends - window, 0), ends)
            curves.append((at[rows[ends - 1]], 100 * shares))
            wholes.append(measure.of_windows(values[rows], np.array([0]), np.array([count])))
    if not curves:
        return None
    at, whole = curves[0][0], 100 * float(np.mean(wholes))
    shares = np.array([np.interp(at, *curve) for curve in curves])
    state = f"{whole:.1f}%" if runs[0].finished else "unfinished"
    return whole, Line(group, name, at, shares, state, _events(runs[0], clock))


def _places(run: Run, clock: bool) -> Array:
    """Of each sample on the axis. NaN for one without a time."""
    if not clock:
        return numbers_in(run, "position") + 1
    times = run.table("predictions", ["time"])["time"]
    return np.asarray(
        _dates.date2num((pc.local_timestamp(times) if times.type.tz else times).to_numpy())
    )


def _clock_label(run: Run) -> str:
    rows = run.table("predictions", ["step", "time"])
    if "time" not in rows.column_names or rows["time"].null_count == len(rows):
        raise InputError("--by time needs a stream that plays a log with a `time` column")
    times = rows["time"]
    left_out = f" ({times.null_count:,} samples have none, and are left out)"
    start = f"time from {pc.min(times).as_py():%Y-%m-%d %H:%M %Z}".strip()
    return start + left_out * bool(times.null_count)


def _events(run: Run, clock: bool) -> dict[str, tuple[str, Array]]:
    if run.record.settings.score == "frozen":  # it learnt at other times than it was graded
        return {}
    steps = run.table("steps", ["position", "alarm", "voting"])
    events = {"guard's alarm": ("v", pc.filter(steps["position"], steps["alarm"]).to_numpy())}
    if "voting" in steps.column_names:
        voted = steps.filter(pc.is_valid(steps["voting"]))
        starts = np.diff(voted["voting"].to_numpy(), prepend=1) > 0
        events["end of warm-up"] = ("o", voted["position"].to_numpy()[starts])
    if clock:
        times = partial(np.interp, xp=numbers_in(run, "position"), fp=_places(run, clock))
        events = {name: (marker, times(at)) for name, (marker, at) in events.items()}
    return {name: event for name, event in events.items() if len(event[1])}


def _decorate(bands: list[Band] | None, axes: Axes, sheet: Sheet) -> None:
    """Without bands, the axis is the clock."""
    axes.set_ylim(0, min(axes.get_ylim()[1] * 1.05, 101))
    if bands:
        draw_bands(bands, axes, sheet)
        return
    ticks = _dates.AutoDateLocator("UTC", minticks=2, maxticks=6 if sheet.is_narrow else 10)
    axes.xaxis.set_major_locator(ticks)
    labels = _dates.ConciseDateFormatter(ticks, "UTC", _TICKS, None, _FIRST_TICKS, False)
    axes.xaxis.set_major_formatter(labels)
    axes.set_xmargin(0)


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
