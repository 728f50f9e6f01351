"""The figure of a stress test has a panel for each learner, and a bar for each condition."""

from math import ceil

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from streamtta.results.metrics.stress import STRESS_ALPHA, StressOutcome, sort_by_stress
from streamtta.results.plots.figures import (
    COLOURS,
    SCREEN_WIDTH,
    Layout,
    apply_style,
    escape_undrawable,
    style_texts,
    wrap,
)

_VERDICT_COLOURS = {"helps": COLOURS[0], "hurts": COLOURS[1], "unclear": "0.72"}
_MAX_COLUMNS = 5
_FONT_SIZE = 9
_GAP_BETWEEN_STRESSES = 0.45
"""The unit is the distance from one bar to the next."""
_BAR_INCHES = 0.19
_MAX_HEIGHT_INCHES = 300


def draw_stress(outcomes: list[StressOutcome], notes: list[str]) -> Figure:
    """Draw the gains, with `notes` as lines of text above them."""
    learners = list(dict.fromkeys(outcome.learner for outcome in outcomes))
    y_of = _y_of_conditions(outcomes)
    rows = ceil(len(learners) / _MAX_COLUMNS)
    columns = ceil(len(learners) / rows)
    width = SCREEN_WIDTH if columns > 1 else 0.7 * SCREEN_WIDTH
    heading = "\n".join(wrap(note, Layout(width).characters(0.7)) for note in notes)
    bars = max(y_of.values()) + 1
    height = rows * (_BAR_INCHES * bars + 0.9) + 0.4 + _BAR_INCHES * len(heading.splitlines())
    figure = Figure((width, min(height, _MAX_HEIGHT_INCHES)), layout="constrained")
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)
    for axes, learner in zip(grid.flat, learners, strict=False):
        _draw_bars(axes, [outcome for outcome in outcomes if outcome.learner == learner], y_of)
        axes.set_title(wrap(learner, 70 // columns), fontsize=_FONT_SIZE + 1, fontweight="bold")
        apply_style(axes, _FONT_SIZE)
    for axes in grid.flat[len(learners) :]:
        axes.remove()
    if heading:
        figure.suptitle(heading, fontsize=_FONT_SIZE)
    figure.legend(
        handles=[Patch(color=colour, label=name) for name, colour in _VERDICT_COLOURS.items()],
        title=f"Points of error saved over the frozen model, with {1 - STRESS_ALPHA:.0%} intervals",
        loc="outside lower center",
        ncols=len(_VERDICT_COLOURS),
        frameon=False,
        fontsize=_FONT_SIZE,
        title_fontsize=_FONT_SIZE,
    )
    style_texts(figure)
    return figure


def _y_of_conditions(outcomes: list[StressOutcome]) -> dict[str, float]:
    stress_of = {outcome.condition: outcome.stress for outcome in sort_by_stress(outcomes)}
    stresses = list(dict.fromkeys(stress_of.values()))
    return {
        condition: row + _GAP_BETWEEN_STRESSES * stresses.index(stress)
        for row, (condition, stress) in enumerate(stress_of.items())
    }


def _draw_bars(axes: Axes, outcomes: list[StressOutcome], y_of: dict[str, float]) -> None:
    for outcome in outcomes:
        y = y_of[outcome.condition]
        verdict, gain, low, high = outcome.verdict
        axes.barh(y, 100 * gain, 0.8, color=_VERDICT_COLOURS[verdict], zorder=2)
        axes.plot([100 * low, 100 * high], [y, y], c="0.15", lw=0.8, zorder=3)
    axes.axvline(0, c="black", lw=0.8, zorder=4)
    axes.grid(axis="x", c="0.9", lw=0.6, zorder=0)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    axes.set_yticks(list(y_of.values()), list(map(escape_undrawable, y_of)))
    axes.set_ylim(max(y_of.values()) + 0.7, -0.7)
    axes.tick_params(axis="x", labelbottom=True)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.use_sticky_edges = False
