"""The picture of a stress test: a panel for each learner, and a bar for each condition."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from streamtta.results.metrics.stress import ALPHA, Outcome, in_order
from streamtta.results.plots.figures import (
    COLOURS,
    SCREEN_WIDTH,
    apply_style,
    legible,
    style_texts,
    wrapped,
)

_COLOURS = {"helps": COLOURS[0], "hurts": COLOURS[1], "unclear": "0.72"}
_ACROSS = 5
_FONT = 9
_GAP = 0.45
"""Between stresses, in rows."""
_ROW_INCHES = 0.19
_TALLEST_INCHES = 300


def draw_stress(outcomes: list[Outcome]) -> Figure:
    learners = list(dict.fromkeys(each.learner for each in outcomes))
    places = _places(outcomes)
    down = -(-len(learners) // _ACROSS)
    across = -(-len(learners) // down)
    height = down * (_ROW_INCHES * (max(places.values()) + 1) + 0.9) + 0.4
    width = SCREEN_WIDTH if across > 1 else 0.7 * SCREEN_WIDTH
    figure = Figure((width, min(height, _TALLEST_INCHES)), layout="constrained")
    grid = figure.subplots(down, across, sharex=True, sharey=True, squeeze=False)
    for axes, learner in zip(grid.flat, learners, strict=False):
        _draw_bars(axes, [each for each in outcomes if each.learner == learner], places)
        axes.set_title(wrapped(learner, 70 // across), fontsize=_FONT + 1, fontweight="bold")
        apply_style(axes, _FONT)
    for axes in grid.flat[len(learners) :]:
        axes.remove()
    figure.legend(
        handles=[Patch(color=colour, label=verdict) for verdict, colour in _COLOURS.items()],
        title=f"Points of error saved over the frozen model, with {1 - ALPHA:.0%} intervals",
        loc="outside lower center",
        ncols=len(_COLOURS),
        frameon=False,
        fontsize=_FONT,
        title_fontsize=_FONT,
    )
    style_texts(figure)
    return figure


def _places(outcomes: list[Outcome]) -> dict[str, float]:
    stresses = {each.condition: each.stress for each in in_order(outcomes)}
    groups = list(dict.fromkeys(stresses.values()))
    return {
        name: row + _GAP * groups.index(own) for row, (name, own) in enumerate(stresses.items())
    }


def _draw_bars(axes: Axes, outcomes: list[Outcome], places: dict[str, float]) -> None:
    for each in outcomes:
        place, (verdict, gain, low, high) = places[each.condition], each.verdict
        axes.barh(place, 100 * gain, 0.8, color=_COLOURS[verdict], zorder=2)
        axes.plot([100 * low, 100 * high], [place, place], c="0.15", lw=0.8, zorder=3)
    axes.axvline(0, c="black", lw=0.8, zorder=4)
    axes.grid(axis="x", c="0.9", lw=0.6, zorder=0)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    axes.set_yticks(list(places.values()), list(map(legible, places)))
    axes.set_ylim(max(places.values()) + 0.7, -0.7)
    axes.tick_params(axis="x", labelbottom=True)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.use_sticky_edges = False
