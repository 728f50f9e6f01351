"""This module draws panels of lines, one above another, for a screen or for a paper's column."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation
from rich.cells import cell_len

from streamtta.results.metrics.groups import SeedGroup, shared_and_own_marks
from streamtta.results.metrics.series import Array
from streamtta.results.plots.figures import COLOURS, Layout, apply_style, wrap

log = logging.getLogger(__name__)

_MAX_PANELS = 40
_MAX_MARKED_POINTS = 25
_DASHES: tuple[Any, ...] = ("solid", (0, (5, 1.5)), (0, (1.2, 1.2)), (0, (5, 1.5, 1.2, 1.5)))
_MARKERS = "os^DvPX*<"


class Events(NamedTuple):
    """Events of one kind, such as a guard's alarms, are drawn as hollow markers on a line."""

    name: str
    marker: str
    x: Array


@dataclass(frozen=True)
class Line:
    """A line shows one learner's mean over seeds, and the range of its seeds."""

    group: SeedGroup
    name: str
    x: Array
    y: Array
    """The shape is (seeds, points)."""
    summary: str = ""
    """The summary, such as the overall error, follows the name in the legend."""
    events: list[Events] = field(default_factory=list)
    is_constant: bool = False
    """A constant line is drawn across the whole panel, without markers."""


@dataclass(frozen=True)
class Panel:
    """A panel describes one set of axes. Its lines are in the order of the legend."""

    lines: list[Line]
    x_label: str
    y_label: str
    kind: Literal["curves", "marked curves", "points"] = "curves"
    title: str = ""
    legend_title: str | None = None
    format_axes: Callable[[Axes, Layout], None] | None = None
    """This is called after the lines are drawn, to set limits, ticks and background."""
    draw_heading: Callable[[Axes, Layout], None] | None = None
    """This function draws above the axes. In a split panel, only the first part has it."""


def draw_panels(panels: list[Panel], width: float) -> Figure:
    # A learner's style depends on its place in the scenario, so it is the same in every panel.
    lines = [line for panel in panels for line in panel.lines if not line.group.is_source]
    lines.sort(key=lambda line: (line.group.record.place, line.name))
    style_order = list(dict.fromkeys(line.name for line in lines))
    parts = [
        (number, part)
        for number, panel in enumerate(panels)
        for part in _split_crowded(panel, style_order)
    ]
    if len(parts) > _MAX_PANELS:
        log.warning(f"the plot shows {_MAX_PANELS} of {len(parts)} panels; choose --learners")
        parts = parts[:_MAX_PANELS]

    layout = Layout(width)
    axes_height = min(0.5 * width, 1.05 if len(parts) > 2 and layout.is_narrow else 2.9)
    figure = Figure((width, 2 * axes_height * len(parts)), layout="constrained")
    figure.subplots(len(parts))
    first_axes: dict[int, Axes] = {}
    legends = []
    for axes, (number, part) in zip(figure.axes, parts, strict=True):
        if number in first_axes:
            axes.sharey(first_axes[number])
        first_axes.setdefault(number, axes)
        legends.append(_draw_lines(axes, part, style_order, layout))
        _label_axes(axes, part, layout)
    # The parts of a panel share their limits, so all lines are drawn before any axes are formatted.
    for axes, (_, part), entries in zip(figure.axes, parts, legends, strict=True):
        if part.format_axes:
            part.format_axes(axes, layout)
        if part.draw_heading:
            part.draw_heading(axes, layout)
        apply_style(axes, layout.font_size)  # The legend's place depends on the size of the labels.
        if entries:
            _add_legend(axes, part, entries, layout)
            apply_style(axes, layout.font_size)
    _fit_height(figure, axes_height, layout)
    return figure


def legend_names(groups: list[SeedGroup]) -> dict[SeedGroup, str]:
    """Return each learner's name, followed by the protocol marks that not all learners share."""
    _, own_marks = shared_and_own_marks(groups)
    return {
        group: f"{group.name} ({marks})" if marks else group.name
        for group, marks in zip(groups, own_marks, strict=True)
    }


def _split_crowded(panel: Panel, style_order: list[str]) -> list[Panel]:
    """Split a panel into parts with at most one line per colour. Every part shows the source."""
    names = [line.name for line in panel.lines if not line.group.is_source]
    if panel.kind == "points" or len(names) <= len(COLOURS):
        return [panel]
    names.sort(key=style_order.index)
    count = ceil(len(names) / len(COLOURS))
    parts = []
    for number, shown in enumerate(np.array_split(np.array(names, object), count)):
        lines = [line for line in panel.lines if line.group.is_source or line.name in shown]
        part = replace(panel, lines=lines)
        if number > 0:
            part = replace(part, title="", legend_title=None, draw_heading=None)
        if number < count - 1:
            part = replace(part, x_label="")
        parts.append(part)
    return parts


def _draw_lines(
    axes: Axes, panel: Panel, style_order: list[str], layout: Layout
) -> dict[str, Line2D]:
    """Draw a panel's lines and their events, and return the entries for its legend."""
    line_entries, event_entries = {}, {}
    scale = 0.7 if layout.font_size < 9 else 1
    sources = [line.name for line in panel.lines if line.group.is_source]
    for line in panel.lines:
        if line.group.is_source:
            number, colour = sources.index(line.name), "0.5"
        else:
            number = style_order.index(line.name)
            colour = COLOURS[number % len(COLOURS)]
        style: dict[str, Any] = {
            "color": colour,
            "linewidth": 1.4 * scale,
            "linestyle": _DASHES[number % len(_DASHES)],
        }
        if panel.kind != "curves" and len(line.x) <= _MAX_MARKED_POINTS and not line.is_constant:
            style |= {"marker": _MARKERS[number % len(_MARKERS)], "markersize": 5 * scale}
        mean, low, high = line.y.mean(0), line.y.min(0), line.y.max(0)
        if panel.kind == "points":
            style |= {"linestyle": "", "markersize": 6.5 * scale, "markeredgewidth": 0.5}
            axes.vlines(line.x, low, high, color=colour, linewidth=0.7 * scale)
        elif len(line.y) > 1:
            axes.fill_between(line.x, low, high, color=colour, alpha=0.18, linewidth=0)
        label = f"{line.name}: {line.summary}" if line.summary else line.name
        line_entries[label] = axes.plot(line.x, mean, **style)[0]
        for name, marker, x in line.events:
            hollow: dict[str, Any] = {"marker": marker, "ls": "", "mfc": "white", "ms": 6 * scale}
            axes.plot(x, np.interp(x, line.x, mean), color=colour, zorder=3, **hollow)
            event_entries[name] = Line2D([], [], color="0.2", **hollow)
    return line_entries | event_entries


def _label_axes(axes: Axes, panel: Panel, layout: Layout) -> None:
    if x_label := panel.x_label:
        seeds = max((len(line.y) for line in panel.lines), default=1)
        if seeds > 1:
            shown_as = "bars" if panel.kind == "points" else "shaded"
            x_label += f" ({shown_as}: range of {seeds} seeds)"
        axes.set_xlabel(wrap(x_label, layout.characters(0.85)))
    axes.set_ylabel(wrap(panel.y_label, 21 if layout.is_narrow else 42))
    axes.grid(axis="y", color="0.85", linewidth=0.5)
    if panel.title:
        title = wrap(panel.title, layout.characters(0.65))
        axes.set_title(title, loc="left", fontsize=layout.font_size + 1)


def _add_legend(axes: Axes, panel: Panel, entries: dict[str, Line2D], layout: Layout) -> None:
    """Put the legend beside the axes, or in a narrow figure below their labels."""
    label_width = layout.characters(0.72 if layout.is_narrow else 0.28)
    labels = [wrap(label, label_width) for label in entries]
    handle_length = 1 if panel.kind == "points" else 2.8
    placement: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    if layout.is_narrow:
        longest = max(cell_len(row) for label in labels for row in label.splitlines())
        below = (axes.xaxis.get_tightbbox() or axes.bbox).y0 - axes.bbox.y0
        drop = ScaledTranslation(0, below / axes.figure.dpi - 0.06, axes.figure.dpi_scale_trans)
        placement = {
            "loc": "upper center",
            "bbox_to_anchor": (0.45, 0),
            "bbox_transform": axes.transAxes + drop,
            "ncols": max(int(layout.characters(0.95) / (longest + 1.7 * handle_length + 1)), 1),
            "labelspacing": 0.25,
            "borderaxespad": 0,
            "borderpad": 0,
        }
    axes.legend(
        list(entries.values()),
        labels,
        title=panel.legend_title,
        frameon=False,
        fontsize=layout.font_size,
        title_fontsize=layout.font_size,
        handlelength=handle_length,
        handletextpad=0.5,
        columnspacing=0.8,
        **placement,
    )


def _fit_height(figure: Figure, axes_height: float, layout: Layout) -> None:
    """Make the figure tall enough that its legends and labels never squeeze the axes."""
    legends = [legend for axes in figure.axes if (legend := axes.get_legend())]
    if legends and not layout.is_narrow:
        tallest = max(legend.get_window_extent().height for legend in legends) / figure.dpi
        axes_height = max(axes_height, tallest + 0.1)
        figure.set_figheight(2 * axes_height * len(figure.axes))
    boxes = [(axes.get_tightbbox() or axes.bbox, axes.bbox) for axes in figure.axes]
    margins = sum(outer.height - inner.height for outer, inner in boxes) / figure.dpi
    figure.set_figheight(margins + (axes_height + 0.1) * len(figure.axes))
