"""These panels show moving averages, against the position in the stream or against a log's time."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import matplotlib.dates
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.axes import Axes

from streamtta.errors import InputError
from streamtta.results.metrics.groups import SeedGroup
from streamtta.results.metrics.series import Array, count_ungraded, read_numbers
from streamtta.results.plots.bands import Band, draw_bands, label_bands, segment_bands
from streamtta.results.plots.figures import Layout
from streamtta.results.plots.panels import Events, Line, Panel, legend_names
from streamtta.store.folder import Run, find_runs
from streamtta.store.tables import is_wrong

_dates: Any = matplotlib.dates  # The module has no type annotations.

_MAX_POINTS = 1200
# These formats are for ticks that are years, months, days, hours, minutes and seconds apart. The
# second list is for a tick that starts a larger unit, such as the first of a month.
_TICK_FORMATS = ["%Y", "%b", "%b %d", "%H:%M", "%H:%M", "%H:%M:%S.%f"]
_ZERO_TICK_FORMATS = ["", "%Y", "%b %d", "%b %d", "%H:%M", "%H:%M:%S.%f"]


class _Measure(NamedTuple):
    """A measure is a value for each sample, and a way to reduce the values in a window."""

    name: str
    read: Callable[[Run], Array]
    """A sample that has no value gets NaN."""
    reduce: Callable[[Array, Array, Array], Array]
    """The arguments are the values, and the start and the end of each window."""
    legend_title: str = "mean over samples"
    """The title says how the legend's numbers are averaged, since `run` averages over domains."""


def moving_window_panels(
    groups: list[SeedGroup], window: int | None, by_time: bool = False
) -> list[Panel]:
    """Return a panel of the error. If most samples have no label, add measures that need none."""
    bands = segment_bands([run for group in groups for run in _runs_to_draw(group)])
    first = _runs_to_draw(groups[0])[0]
    total = first.count_rows("predictions")
    unlabelled, unknown = count_ungraded(first)
    graded = total - unlabelled - unknown
    x_label = _time_axis_label(first) if by_time else "samples"

    def panel(measure: _Measure, size: int, y_label: str, x_note: str) -> Panel:
        return Panel(
            _lines(groups, measure, size, by_time),
            x_label + x_note,
            y_label,
            legend_title=measure.legend_title,
            format_axes=_format_time_axes if by_time else partial(_format_position_axes, bands),
            draw_heading=None if by_time else partial(label_bands, bands),
        )

    panels = []
    if graded:
        size = window or _default_window(bands, graded / total)
        samples = "labelled samples" if graded < total else "samples"
        y_label = f"error over the last {size:,} {samples}, %"
        note = f" ({unlabelled:,} have no label, and are left out)" if unlabelled else ""
        panels.append(panel(_Measure("error", _errors, _window_means), size, y_label, note))
    if not graded or unlabelled > total / 2:
        size = window or _default_window(bands, 1)
        note = f" (no labels used; window of {size:,})"
        for measure in _label_free_measures(groups):
            panels.append(panel(measure, size, f"{measure.name}, %", note))
    return [panel for panel in panels if panel.lines]


def _runs_to_draw(group: SeedGroup) -> list[Run]:
    """Return a learner's finished runs, or its first run if none has finished."""
    return [run for run in group.runs if run.finished] or group.runs[:1]


def _default_window(bands: list[Band], labelled_share: float) -> int:
    """Return a window that is short enough to show change within a segment, yet hides the noise."""
    total = bands[-1].stop
    segment = np.median([band.stop - band.start for band in bands])
    size = min(total / 20, segment / 4)
    if len(bands) > 25:
        size = max(size, total / 100)
    return int(float(f"{max(size * labelled_share, 1):.1g}"))  # Round to one significant digit.


def _label_free_measures(groups: list[SeedGroup]) -> list[_Measure]:
    disagreements = partial(_disagreements, _source_runs(groups))
    confidences = partial(read_numbers, column="confidence")
    predictions = partial(read_numbers, column="prediction")
    return [
        _Measure("disagreement with source", disagreements, _window_means),
        _Measure("confidence", confidences, _window_means),
        _Measure("commonest class", predictions, _commonest_class_shares, "over all samples"),
    ]


def _errors(run: Run) -> Array:
    wrong = is_wrong(run.table("predictions", ["label", "prediction"]))
    return np.asarray(wrong.cast(pa.float32()))


def _source_runs(groups: list[SeedGroup]) -> dict[int, Run]:
    """Return the source's run for each seed, even if `--learners` has left the source out."""
    runs = [*find_runs(groups[0].folder), *(run for group in groups for run in group.runs)]
    return {
        run.record.seed: run
        for run in runs
        if run.finished
        and run.record.settings.method == "source"
        and run.record.stream_and_model == groups[0].record.stream_and_model
    }


def _disagreements(sources: dict[int, Run], run: Run) -> Array:
    predictions, source = read_numbers(run, "prediction"), sources.get(run.record.seed)
    if source is None or run.record.settings.method == "source":
        return np.full(len(predictions), np.nan)
    return predictions != read_numbers(source, "prediction")[: len(predictions)]


def _window_means(values: Array, starts: Array, ends: Array) -> Array:
    totals = np.concatenate([[0], values.cumsum(dtype=float)])
    return (totals[ends] - totals[starts]) / (ends - starts)


def _commonest_class_shares(classes: Array, starts: Array, ends: Array) -> Array:
    codes = classes.astype(int) + 1  # An output that was not finite has the class -1.
    windows = zip(starts, ends, strict=True)
    return np.array([np.bincount(codes[start:end]).max() / (end - start) for start, end in windows])


def _lines(groups: list[SeedGroup], measure: _Measure, window: int, by_time: bool) -> list[Line]:
    """Return a line for each learner that has the measure, from the highest line to the lowest."""
    ranked = []
    for group, name in legend_names(groups).items():
        runs = _runs_to_draw(group)
        curves = [curve for run in runs if (curve := _curve(run, measure, window, by_time))]
        if not curves:
            continue
        x = curves[0].x
        y = np.array([np.interp(x, curve.x, curve.y) for curve in curves])
        overall = 100 * float(np.mean([curve.overall for curve in curves]))
        summary = f"{overall:.1f}%" if runs[0].finished else "unfinished"
        ranked.append((overall, Line(group, name, x, y, summary, _events(runs[0], by_time))))
    ranked.sort(key=lambda pair: pair[0], reverse=True)
    return [line for _, line in ranked]


class _Curve(NamedTuple):
    """A curve is one run's measure along the stream, in percent."""

    x: Array
    y: Array
    overall: float
    """This is the measure over the whole stream, as a share from 0 to 1."""


def _curve(run: Run, measure: _Measure, window: int, by_time: bool) -> _Curve | None:
    values = measure.read(run)
    x = _x_values(run, by_time)[: len(values)]  # A run that is still going may have grown since.
    rows = np.flatnonzero(np.isfinite(values) & np.isfinite(x))
    if not (count := len(rows)):
        return None
    rows = rows[x[rows].argsort(kind="stable")]
    x, values = x[rows], values[rows]
    # The curve starts once its window is half full.
    first_end = min(max(window // 2, 1), count)
    ends = np.unique(np.linspace(first_end, count, _MAX_POINTS).astype(int))
    shares = measure.reduce(values, np.maximum(ends - window, 0), ends)
    (overall,) = measure.reduce(values, np.array([0]), np.array([count]))
    return _Curve(x[ends - 1], 100 * shares, overall)


def _x_values(run: Run, by_time: bool) -> Array:
    """Return each sample's place on the x axis. A sample without a time gets NaN."""
    if not by_time:
        return read_numbers(run, "position") + 1
    times = run.table("predictions", ["time"])["time"]
    if times.type.tz:
        times = pc.local_timestamp(times)
    return np.asarray(_dates.date2num(times.to_numpy()))


def _events(run: Run, by_time: bool) -> list[Events]:
    if run.record.settings.score == "frozen":  # Its events precede the pass that is drawn.
        return []
    steps = run.table("steps", ["position", "alarm", "voting"])
    alarms = pc.filter(steps["position"], steps["alarm"]).to_numpy()
    events = [Events("guard's alarm", "v", alarms)]
    if "voting" in steps.column_names:
        steps = steps.filter(pc.is_valid(steps["voting"]))
        starts_voting = np.diff(steps["voting"].to_numpy(), prepend=1) > 0
        events.append(Events("end of warm-up", "o", steps["position"].to_numpy()[starts_voting]))
    if by_time:
        positions, times = read_numbers(run, "position"), _x_values(run, by_time)
        events = [each._replace(x=np.interp(each.x, positions, times)) for each in events]
    return [each for each in events if len(each.x)]


def _time_axis_label(run: Run) -> str:
    rows = run.table("predictions", ["step", "time"])
    if "time" not in rows.column_names or rows["time"].null_count == len(rows):
        raise InputError("--by time needs a stream that plays a log with a `time` column")
    times = rows["time"]
    label = f"time from {pc.min(times).as_py():%Y-%m-%d %H:%M %Z}".strip()
    if times.null_count:
        label += f" ({times.null_count:,} samples have none, and are left out)"
    return label


def _format_position_axes(bands: list[Band], axes: Axes, layout: Layout) -> None:
    _limit_percent_axis(axes)
    draw_bands(bands, axes, layout)


def _format_time_axes(axes: Axes, layout: Layout) -> None:
    _limit_percent_axis(axes)
    # The times are local already, and UTC keeps Matplotlib from shifting them.
    locator = _dates.AutoDateLocator("UTC", minticks=2, maxticks=6 if layout.is_narrow else 10)
    formatter = _dates.ConciseDateFormatter(
        locator, "UTC", _TICK_FORMATS, zero_formats=_ZERO_TICK_FORMATS, show_offset=False
    )
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(formatter)
    axes.set_xmargin(0)


def _limit_percent_axis(axes: Axes) -> None:
    axes.set_ylim(0, min(axes.get_ylim()[1] * 1.05, 101))
