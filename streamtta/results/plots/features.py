"""The features in two dimensions, with clean and noisy samples marked, early and late."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from numpy.typing import NDArray

from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.regions import Window
from streamtta.results.metrics.scores import class_name
from streamtta.results.metrics.tsne import tsne
from streamtta.results.plots.figures import apply_style, style_texts
from streamtta.results.plots.fonts import shortened, wrapped
from streamtta.results.plots.panels import Sheet
from streamtta.results.plots.regions import Row, rows_of

_OUTPUTS = ("features", "pseudo_labels", "clean")
_COLOURS = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])
"""The strong ones first."""
_NOISY = {
    "noisy, pseudo-label wrong": "black",
    "noisy, pseudo-label right": "white",
    "noisy, no label": "0.6",
}


def draw_features(groups: list[Group], window: int | None, width: float) -> Figure:
    rows, sheet = rows_of(groups, _OUTPUTS, window), Sheet(width)
    figure = Figure(layout="constrained")
    grid = figure.subplots(len(rows), 2, squeeze=False)
    for row, pair in zip(rows, grid, strict=True):
        for axes, own in zip(pair, (row.early, row.late), strict=True):
            _scatter(axes, own, sheet)
            lines = [wrapped(line, sheet.characters(0.42)) for line in _caption(own)]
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


def _caption(window: Window) -> list[str]:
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
