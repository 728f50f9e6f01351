"""A gallery of clean and noisy samples, with each one's pseudo-label and clean probability."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from streamtta.errors import InputError, some
from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.regions import Window, windows_of
from streamtta.results.metrics.scores import class_name
from streamtta.results.metrics.tsne import tsne
from streamtta.results.plots.figures import COLOURS, apply_style, shortened, style_texts, wrapped
from streamtta.results.plots.panels import Sheet
from streamtta.store.folder import Run
from streamtta.store.images import Images

log = logging.getLogger(__name__)


# MERGED regions.py: Which learners and domains the pictures of clean and noisy samples show.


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


# MERGED features.py: The features in two dimensions, with clean and noisy samples marked, early and late.


_FEATURE_OUTPUTS = ("features", "pseudo_labels", "clean")
_COLOURS = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])
"""The strong ones first."""
_NOISY = {
    "noisy, pseudo-label wrong": "black",
    "noisy, pseudo-label right": "white",
    "noisy, no label": "0.6",
}


def draw_features(groups: list[Group], window: int | None, width: float) -> Figure:
    rows, sheet = rows_of(groups, _FEATURE_OUTPUTS, window), Sheet(width)
    figure = Figure(layout="constrained")
    grid = figure.subplots(len(rows), 2, squeeze=False)
    for row, pair in zip(rows, grid, strict=True):
        for axes, own in zip(pair, (row.early, row.late), strict=True):
            _scatter(axes, own, sheet)
            lines = [wrapped(line, sheet.characters(0.42)) for line in _features_caption(own)]
            axes.set_title("\n".join(lines), loc="left", fontsize=sheet.font_size)
        pair[0].set_ylabel(wrapped(row.title, sheet.characters(0.35)))
    entries = _legend(rows)
    columns = max(sheet.characters(0.95) // (max(map(len, entries)) + 4), 2)
    legend = figure.legend(
        entries.values(),
        entries,
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        handletextpad=0,
        columnspacing=0.5,
        fontsize=sheet.font_size,
    )
    for axes in figure.axes:
        apply_style(axes, sheet.font_size)
        axes.spines[:].set(visible=True, color="0.8")
    style_texts(legend)
    below = legend.get_window_extent().height / figure.dpi
    figure.set_size_inches(width, len(rows) * (0.4 * width + 0.6) + below)
    return figure


def _scatter(axes: Axes, window: Window, sheet: Sheet) -> None:
    features = window.features()
    finite = np.isfinite(features).all(1)  # a learner may have diverged
    x, y = np.full((2, len(features)), np.nan)
    x[finite], y[finite] = tsne(features[finite]).T
    labels, guesses, clean = window.column("label"), window.column("pseudo_labels"), window.clean
    size = 1.8 * sheet.width
    colours = _COLOURS[_classes(window)[clean] % len(_COLOURS)]
    axes.scatter(x[clean], y[clean], s=size, c=colours, linewidths=0)
    kinds = (labels >= 0) & (labels != guesses), labels == guesses, labels < 0
    for fill, kind in zip(_NOISY.values(), kinds, strict=True):
        look: dict[str, Any] = {"marker": "^", "c": fill, "edgecolors": "black", "linewidths": 0.4}
        axes.scatter(x[kind & ~clean], y[kind & ~clean], s=size, **look)
    axes.set(xticks=[], yticks=[])


def _classes(window: Window) -> NDArray[np.int64]:
    """The true ones, or else the pseudo-labels."""
    labels = window.column("label")
    return np.where(labels >= 0, labels, window.column("pseudo_labels"))


def _features_caption(window: Window) -> list[str]:
    labels, clean = window.column("label"), window.clean
    right = labels == window.column("pseudo_labels")
    shares = [
        f"{right[own].mean():.0%} of {name}"
        for name, own in {"clean": clean & (labels >= 0), "noisy": ~clean & (labels >= 0)}.items()
        if own.any()
    ]
    lines = [f"{window.when.capitalize()}: {clean.mean():.0%} clean"]
    if shares:
        lines.append(f"Pseudo-labels right: {', '.join(shares)}")
    if window.run.record.settings.score == "frozen" and not window.epoch:
        lines.append("Features from the frozen second pass")
    return lines


def _legend(rows: list[Row]) -> dict[str, Line2D]:
    windows = [window for row in rows for window in (row.early, row.late)]
    classes = np.unique(np.concatenate([_classes(window)[window.clean] for window in windows]))
    entries = {
        f"clean, {shortened(class_name(windows[0].run, label), 18)}": _COLOURS[label]
        for label in classes[classes < len(_COLOURS)]
    }
    if len(entries) < len(classes):  # the colours repeat
        entries = {"clean, coloured by class": _COLOURS[0]}
    unlabelled = any((window.column("label") < 0).any() for window in windows)
    return {
        name: Line2D([], [], marker="o", ls="", color=colour) for name, colour in entries.items()
    } | {
        name: Line2D([], [], marker="^", ls="", color="black", mfc=fill, mew=0.5)
        for name, fill in list(_NOISY.items())[: 2 + unlabelled]
    }


_GALLERY_OUTPUTS = ("pseudo_labels", "clean", "clean_probability")
_INCHES = 0.95
"""About the side of an image."""
_WRONG = COLOURS[1]
_KEY = "Under each image: its pseudo-label, its clean probability, and its class if that differs."


def draw_gallery(groups: list[Group], window: int | None, width: float) -> Figure:
    rows, sheet = rows_of(groups, _GALLERY_OUTPUTS, window), Sheet(width)
    count = max(round(width / _INCHES / 2), 2)
    height = (
        len(rows) * (width / (2 * count) + (6 + 2 * sheet.is_narrow) * sheet.font_size / 72) + 0.3
    )
    figure = Figure((width, height), layout="constrained")
    runs = {row.late.run.folder: row.late.run for row in rows}
    images = {folder: Images(run) for folder, run in runs.items()}
    for row, halves in zip(rows, figure.subfigures(len(rows), 2, False, wspace=0.04), strict=True):
        late = row.late
        for half, kind, own in zip(
            halves, ("clean", "noisy"), (late.clean, ~late.clean), strict=True
        ):
            title = f"{row.title}, {late.when}: {own.mean():.0%} {kind}"
            half.suptitle(wrapped(title, sheet.characters(0.47)), fontsize=sheet.font_size)
            samples = _spread(late.rows.filter(own), count)
            pixels = images[late.run.folder].at([sample["position"] for sample in samples])
            cells = half.subplots(1, count)
            for axes in cells:
                axes.set_axis_off()
            for axes, sample, image in zip(cells, samples, pixels, strict=False):
                axes.imshow(image)
                axes.set_anchor("N")
                _gallery_caption(axes, sample, late.run, sheet.characters(0.51 / count), sheet)
    figure.supxlabel(wrapped(_KEY, sheet.characters(1)), fontsize=sheet.font_size, color="0.35")
    style_texts(figure)
    return figure


def _spread(rows: pa.Table, count: int) -> list[dict[str, Any]]:
    """Evenly from the highest clean probability to the lowest, since the extremes would flatter."""
    count = min(count, len(rows))
    ranks = ((np.arange(count) + 0.5) * len(rows) / max(count, 1)).astype(int)
    return rows.sort_by([("clean_probability", "descending")]).take(ranks).to_pylist()


def _gallery_caption(
    axes: Axes, sample: dict[str, Any], run: Run, width: int, sheet: Sheet
) -> None:
    guess, label = int(sample["pseudo_labels"]), sample["label"]
    lines = [class_name(run, guess), f"{sample['clean_probability']:.2f}"]
    if wrong := label not in (None, guess):
        lines.append(f"is {class_name(run, label)}")
    axes.annotate(
        "\n".join(shortened(line, width) for line in lines) + "\n" * (not wrong),
        (0.5, 0),
        (0, -3),
        "axes fraction",
        "offset points",
        ha="center",
        va="top",
        fontsize=sheet.font_size,
        color=_WRONG if wrong else "black",
    )
