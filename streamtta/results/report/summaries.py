"""The tables that sum up: how learners were tuned, and all streams side by side."""

import json
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

from streamtta.results.metrics.groups import Group, shared_and_own_marks
from streamtta.results.metrics.marks import grades_tuning_samples
from streamtta.results.metrics.rankings import Standing
from streamtta.results.metrics.scores import MEAN, Scores
from streamtta.results.report.tables import BOLD, Cell, Table, cell
from streamtta.store.record import RunSettings

_TUNED_ON = {True: "graded samples", False: "other samples", None: "not recorded"}
_SUMMARY = {
    "mean": (100, ".1f"),
    "mean rank": (1, ".1f"),
    "worst error": (100, ".1f"),
    "worst gain": (100, "+.1f"),
}


def tuning_tables(groups: list[Group]) -> list[Table]:
    """One table, or none if no learner was tuned."""

    def row(group: Group) -> list[str]:
        for run in group.runs:
            if tuning := run.record.tuning:
                by, on = tuning["by"], _TUNED_ON[grades_tuning_samples(run)]
                chose = _choices(tuning.get("chose", {}), group.record.settings)
                return [group.name, by, on, chose, str(tuning.get("points") or "-")]
        return [group.name, "not tuned", "-", "-", "-"]

    if not any(run.record.tuning for group in groups for run in group.runs):
        return []
    rows = [list(map(Cell, row(group))) for group in groups]
    return [Table("Tuning", ["learner", "by", "on", "chose", "points tried"], rows, 4)]


def across_table(standings: list[Standing]) -> Table:
    titles = list(dict.fromkeys(title for learner in standings for title in learner.on))
    summaries = [name for name in _SUMMARY if any(name in each.summary for each in standings)]

    def summary(learner: Standing, name: str) -> Cell:
        scale, style = _SUMMARY[name]
        return Cell(
            format(scale * learner.summary[name], style) if name in learner.summary else "-"
        )

    rows = [
        [
            Cell(learner.name),
            *(
                cell(learner.on[title], MEAN) if title in learner.on else Cell("-")
                for title in titles
            ),
            *(summary(learner, name) for name in summaries),
        ]
        for learner in standings
    ]
    table = Table("Error by stream, %", ["learner", *titles, *summaries], rows).with_notes(
        "A stream's error is the mean over its domains, with ± the standard deviation over seeds.",
        BOLD,
        "Worst gain: the least that a learner saves over its baseline."
        * ("worst gain" in summaries),
        "Only learners that ran on every stream are ranked."
        * any(not e.summary for e in standings),
    )
    return _with_protocols(table, standings, titles)


def _with_protocols(table: Table, standings: list[Standing], titles: list[str]) -> Table:
    """The marks that a stream's learners share go in the note, and the others in a column."""
    own: dict[str, list[str]] = {learner.name: [] for learner in standings}
    streams_with: dict[str, list[str]] = {}
    for title in titles:
        groups = {each.name: each.on[title].group for each in standings if title in each.on}
        shared, _ = shared_and_own_marks(list(groups.values()))
        streams_with.setdefault(", ".join(shared), []).append(title)
        for name, group in groups.items():
            own[name] += [
                mark
                for mark in group.protocol
                if mark not in [*shared, *own[name], group.record.version_mark]
            ]
    if any(own.values()):
        table = table.with_column("protocol", list(map(", ".join, own.values())))
    for marks, some in streams_with.items():
        where = "All" if some == titles else f"On {' and '.join(some)}"
        table = table.with_notes(f"{where}: {marks}." * bool(marks))
    return table


def _choices(chose: dict[str, str], settings: RunSettings) -> str:
    """A number that was edited or overridden after tuning is shown with the one that ran."""
    shown = []
    for key, text in chose.items():
        used = (settings.model_dump() | settings.options).get(key)
        try:
            changed = type(used) in (int, float) and float(text) != used
        except ValueError:
            changed = True
        shown.append(f"{key} {text}" + f" (but ran with {used})" * changed)
    return ", ".join(shown) or "-"


# MERGED published.py: The runs' figures beside those of a scenario's `published` table, over al ...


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
