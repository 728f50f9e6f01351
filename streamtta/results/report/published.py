"""The runs' figures beside those of a scenario's `published` table, over all of its cases."""

import json
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

from streamtta.results.metrics.groups import shared_and_own_marks
from streamtta.results.metrics.scores import MEAN, Scores
from streamtta.results.report.table import Cell, Table

Figures = list[float | None]
"""In percent: one for each column, and then their mean."""


def published_tables(scores: Iterable[Scores]) -> list[Table]:
    """One for each folder. A paper's table often spans several streams and models."""
    together: dict[tuple[object, str], list[Scores]] = {}
    for each in scores:
        if published := each.group.record.published:
            together.setdefault((each.group.folder, json.dumps(published)), []).append(each)
    return [_table(json.loads(published), own) for (_, published), own in together.items()]


def _table(published: dict[str, Any], scores: list[Scores]) -> Table:
    columns, metric = published["columns"], published["metric"]
    shared, _ = shared_and_own_marks([each.group for each in scores])
    rows = []
    for learner, figures in published["rows"].items():
        theirs: Figures = [*[None] * (len(columns) + 1 - len(figures)), *figures]
        rows.append(_row(learner, "published", theirs))
        for name, cases in _variants(learner, scores):
            ours = [_figure(column, metric, cases) for column in columns]
            known = [figure for figure in ours if figure is not None]
            ours.append(fmean(known) if known == ours else None)
            rows.append(_row(name, "here", ours))
            rows.append(_row(name, "difference", list(map(_difference, ours, theirs)), "+.1f"))
    table = Table(
        f"{published['title']}: {metric}, %",
        ["learner", "", *columns, "mean"],
        rows,
        text_columns=2,
    )
    seeds = sorted({len(each.group.runs) for each in scores})
    return table.with_notes(
        f"Here: {' or '.join(map(str, seeds))} seed{'s' * (seeds != [1])}"
        f"{''.join(f', {mark}' for mark in shared)}.",
        "A mean needs every column, and a dash was not run or not published.",
    )


def _variants(learner: str, scores: list[Scores]) -> Iterator[tuple[str, list[Scores]]]:
    """The learner at each point of a sweep, with its scores in each case."""
    by_name: dict[str, list[Scores]] = {}
    for each in scores:
        if each.group.learner == learner:
            name = each.group.with_version(each.group.named_without(["case"]))
            by_name.setdefault(name, []).append(each)
    yield from by_name.items()


def _figure(column: str, metric: str, cases: list[Scores]) -> float | None:
    """None unless exactly one figure goes by that name."""
    by_class = metric == "class accuracy"
    found = []
    for each in cases:
        case = each.group.record.sweep.get("case")
        if column == case:
            error = each.mean(("metric", "mean over classes") if by_class else MEAN)
        else:
            name = column.removeprefix(f"{case}/") if case else column
            error = each.mean(("class" if by_class else "domain", name))
            if by_class and error is not None:  # classes hold accuracy
                error = 1 - error
        if error is not None:
            found.append(100 * (error if metric == "error" else 1 - error))
    return found[0] if len(found) == 1 else None


def _difference(ours: float | None, theirs: float | None) -> float | None:
    """Of the figures as shown, so that a reader's own subtraction agrees."""
    return None if ours is None or theirs is None else round(ours, 1) - round(theirs, 1)


def _row(learner: str, kind: str, figures: Figures, style: str = ".1f") -> list[Cell]:
    texts = ("-" if figure is None else format(figure, style) for figure in figures)
    return list(map(Cell, [learner, kind, *texts]))
