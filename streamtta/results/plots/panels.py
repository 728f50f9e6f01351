"""Lines in panels, laid out for a screen or for a paper's column."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation
from rich.cells import cell_len

from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.series import Array
from streamtta.results.plots.figures import COLOURS, apply_style, wrapped

log = logging.getLogger(__name__)

_MAX_PANELS = 40
_MAX_MARKED = 25
_DASHES: tuple[Any, ...] = ("solid", (0, (5, 1.5)), (0, (1.2, 1.2)), (0, (5, 1.5, 1.2, 1.5)))
_MARKERS = "os^DvPX*<"


@dataclass(frozen=True)
class Line:
    group: Group
    name: str
    x: Array
    y: Array
    """(seeds, points). Their mean is drawn, and their range."""
    figure: str = ""
    """Follows the name in the legend."""
    events: dict[str, tuple[str, Array]] = field(default_factory=dict)
    """By name, a marker and where it stands."""
    is_level: bool = False
    """Whether it is one figure drawn across the panel, which gets no markers."""


@dataclass(frozen=True)
class Panel:
    lines: list[Line]
    """In the order of the legend."""
    x_label: str
    y_label: str
    kind: Literal["curves", "marked curves", "points"] = "curves"
    title: str = ""
    legend_title: str | None = None
    decorate: Callable[[Axes, "Sheet"], None] = lambda axes, sheet: None
    heading: Callable[[Axes, "Sheet"], None] | None = None
    """Draws above the axes. A panel that is split has it only once, like its title."""


@dataclass(frozen=True)
class Sheet:
    width: float
    """In inches."""

    @property
    def is_narrow(self) -> bool:
        """Whether legends go below their panels, instead of beside them."""
        return self.width < 6

    @property
    def font_size(self) -> float:
        return 7 if self.width < 8 else 9

    def characters(self, share: float) -> int:
        """How many fit in a share of the width."""
        return int(share * self.width * 72 / (0.58 * self.font_size))


def draw_panels(panels: list[Panel], width: float) -> Figure:
    # Looks go by the scenario's order, so that a learner has the same one in every panel.
    lines = [line for panel in panels for line in panel.lines if not line.group.is_source]
    lines.sort(key=lambda line: (line.group.record.place, line.name))
    names = list(dict.fromkeys(line.name for line in lines))
    sheet, figure = Sheet(width), Figure(layout="constrained")
    parts = [(panel, part) for panel in panels for part in _uncrowded(panel, names)]
    if len(parts) > _MAX_PANELS:
        log.warning(f"the plot shows {_MAX_PANELS} of {len(parts)} panels; choose --learners")
        parts = parts[:_MAX_PANELS]
    height = min(0.5 * width, 1.05 if len(parts) > 2 and sheet.is_narrow else 2.9)
    figure.set_size_inches(width, 2 * height * len(parts))
    first: dict[int, Axes] = {}
    entries = []
    for axes, (panel, part) in zip(
        figure.subplots(len(parts), squeeze=False)[:, 0], parts, strict=True
    ):
        if (leader := first.setdefault(id(panel), axes)) is not axes:
            axes.sharey(leader)
        entries.append(_draw(axes, part, names, sheet))
    for axes, (_, part), own in zip(figure.axes, parts, entries, strict=True):
        part.decorate(axes, sheet)
        if part.heading:
            part.heading(axes, sheet)
        apply_style(axes, sheet.font_size)  # the legend's place depends on the size of the labels
        if own:
            _add_legend(axes, part, own, sheet)
            apply_style(axes, sheet.font_size)
    _fit_height(figure, height, sheet)
    return figure


def _uncrowded(panel: Panel, names: list[str]) -> Iterator[Panel]:
    """Split into parts with no more lines than there are colours. Each shows the source."""
    others = sorted(
        (line.name for line in panel.lines if not line.group.is_source), key=names.index
    )
    count = 1 if panel.kind == "points" else max(-(-len(others) // len(COLOURS)), 1)
    for number, some in enumerate(np.array_split(np.array(others, object), count)):
        lines = [line for line in panel.lines if line.group.is_source or line.name in some]
        part = replace(panel, lines=lines, x_label=panel.x_label * (number == count - 1))
        yield replace(part, title="", legend_title=None, heading=None) if number else part


def _draw(axes: Axes, panel: Panel, names: list[str], sheet: Sheet) -> dict[str, Line2D]:
    """Returns the entries of the legend."""
    entries, events = {}, {}
    thin = 0.7 if sheet.font_size < 9 else 1
    sources = [line.name for line in panel.lines if line.group.is_source]
    for line in panel.lines:
        number = (sources if line.group.is_source else names).index(line.name)
        colour = "0.5" if line.group.is_source else COLOURS[number % len(COLOURS)]
        look: dict[str, Any] = {
            "color": colour,
            "linewidth": 1.4 * thin,
            "linestyle": _DASHES[number % 4],
        }
        if panel.kind != "curves" and len(line.x) <= _MAX_MARKED and not line.is_level:
            look |= {"marker": _MARKERS[number % len(_MARKERS)], "markersize": 5 * thin}
        middle, low, high = line.y.mean(0), line.y.min(0), line.y.max(0)
        if panel.kind == "points":
            look |= {"linestyle": "", "markersize": 6.5 * thin, "markeredgewidth": 0.5}
            axes.vlines(line.x, low, high, color=colour, linewidth=0.7 * thin)
        elif len(line.y) > 1:
            axes.fill_between(line.x, low, high, color=colour, alpha=0.18, linewidth=0)
        label = f"{line.name}: {line.figure}" if line.figure else line.name
        (entries[label],) = axes.plot(line.x, middle, **look)
        for name, (marker, at) in line.events.items():
            hollow: dict[str, Any] = {"marker": marker, "ls": "", "mfc": "white", "ms": 6 * thin}
            axes.plot(at, np.interp(at, line.x, middle), color=colour, zorder=3, **hollow)
            events[name] = Line2D([], [], color="0.2", **hollow)

    seeds = max((len(line.y) for line in panel.lines), default=1)
    spread = f" ({'bars' if panel.kind == 'points' else 'shaded'}: range of {seeds} seeds)"
    if panel.x_label:
        axes.set_xlabel(wrapped(panel.x_label + spread * (seeds > 1), sheet.characters(0.85)))
    axes.set_ylabel(wrapped(panel.y_label, 21 if sheet.is_narrow else 42))
    axes.grid(axis="y", color="0.85", linewidth=0.5)
    if panel.title:
        title = wrapped(panel.title, sheet.characters(0.65))
        axes.set_title(title, loc="left", fontsize=sheet.font_size + 1)
    return entries | events


def _add_legend(axes: Axes, panel: Panel, entries: dict[str, Line2D], sheet: Sheet) -> None:
    labels = [
        wrapped(label, sheet.characters(0.72 if sheet.is_narrow else 0.28)) for label in entries
    ]
    handles = list(entries.values())
    handle = 1 if panel.kind == "points" else 2.8
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    if sheet.is_narrow:
        longest = max(cell_len(row) for label in labels for row in label.splitlines())
        below = (axes.xaxis.get_tightbbox() or axes.bbox).y0 - axes.bbox.y0
        drop = ScaledTranslation(0, below / axes.figure.dpi - 0.06, axes.figure.dpi_scale_trans)
        place = {"loc": "upper center", "bbox_to_anchor": (0.45, 0), "borderaxespad": 0}
        place |= {"ncols": max(int(sheet.characters(0.95) / (longest + 1.7 * handle + 1)), 1)}
        place |= {"bbox_transform": axes.transAxes + drop, "labelspacing": 0.25, "borderpad": 0}
    sizes: dict[str, Any] = {"fontsize": sheet.font_size, "title_fontsize": sheet.font_size}
    spacing: dict[str, Any] = {"handlelength": handle, "columnspacing": 0.8, "handletextpad": 0.5}
    axes.legend(
        handles, labels, title=panel.legend_title, frameon=False, **place, **sizes, **spacing
    )


def _fit_height(figure: Figure, height: float, sheet: Sheet) -> None:
    """The figure grows with its legends and labels, so that they never squeeze the axes."""
    legends = [legend for axes in figure.axes if (legend := axes.get_legend())]
    if legends and not sheet.is_narrow:
        height = max(
            height, *(each.get_window_extent().height / figure.dpi + 0.1 for each in legends)
        )
        figure.set_figheight(2 * height * len(figure.axes))
    boxes = [(axes.get_tightbbox() or axes.bbox, axes.bbox) for axes in figure.axes]
    around = sum(outer.height - inner.height for outer, inner in boxes) / figure.dpi
    figure.set_figheight(around + (height + 0.1) * len(figure.axes))
