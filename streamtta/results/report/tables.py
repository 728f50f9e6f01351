"""The tables of one task's figures."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from rich.cells import cell_len

from streamtta.results.metrics.groups import shared_and_own_marks
from streamtta.results.metrics.rankings import MAX_COLUMNS
from streamtta.results.metrics.scores import MEAN, Key, Scores

# MERGED table.py: A table of text, which every format then shows in its own way.


class Cell(NamedTuple):
    text: str
    best: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]]
    text_columns: int = 1
    """The leading ones, which are set flush left. The rest are figures."""
    note: str = ""

    def with_column(self, name: str, texts: list[str], is_text: bool = True) -> "Table":
        """With one more column, after those of text."""
        at = self.text_columns
        rows = [
            [*row[:at], Cell(text), *row[at:]] for row, text in zip(self.rows, texts, strict=True)
        ]
        header = [*self.header[:at], name, *self.header[at:]]
        return replace(self, header=header, rows=rows, text_columns=at + is_text)

    def with_notes(self, *sentences: str) -> "Table":
        return replace(self, note=" ".join(filter(None, [self.note, *sentences])))

    def split(self, width: int) -> Iterator["Table"]:
        """Into tables of about `width` characters, each of which starts with the learner."""
        columns = zip(self.header, *([cell.text for cell in row] for row in self.rows), strict=True)
        widths = [max(map(cell_len, column)) + 2 for column in columns]
        pieces = [[0]]
        for number in range(1, len(widths)):
            if len(pieces[-1]) > 1 and sum(widths[n] for n in pieces[-1]) + widths[number] > width:
                pieces.append([0])
            pieces[-1].append(number)
        for piece in pieces:
            yield Table(
                self.title if piece is pieces[0] else f"{self.title}, continued",
                [self.header[n] for n in piece],
                [[row[n] for n in piece] for row in self.rows],
                sum(n < self.text_columns for n in piece),
                self.note if piece is pieces[-1] else "",
            )


BOLD = "Bold: the best, and all that cannot be told from it."

_COSTS = {
    "forward passes": ".1f",
    "backward passes": ".1f",
    "ms per sample": ".2f",
    "ms per step": ",.0f",
    "time × source": ".1f",
    "peak GB": ".2f",
    "memory × source": ".1f",
    "parameters trained": ",.0f",
}
_COUNTS = ("recovery", "collapse at", "alarms", "non-finite", "skipped", "unlabelled", "unknown")
_PLAIN_NUMBERS = _COSTS | dict.fromkeys(_COUNTS, ",.0f")
"""All other figures are shares, and are shown in percent."""
_UNITS = {
    "recovery": "recovery, samples",
    "adapted on": "adapted on, %",
    "learnt from": "learnt from, %",
}
_MAX_MOMENTS = 12


def error_table(scores: list[Scores]) -> Table:
    title = "Error by domain, %"
    table = figures(title, scores, [*_columns(scores, "domain"), MEAN])
    ranges = _range_notes(scores)
    if not table.rows:
        note = "No sample has a label, so none is graded."
        return Table(title, ["learner"], [], note=note).with_notes(*ranges)
    scores = [each for each in scores if MEAN in each.values]
    table = replace(table, header=[*table.header[:-1], "mean"])
    table = table.with_notes("The mean is over domains.")
    shared, protocols = shared_and_own_marks([each.group for each in scores])
    if any(protocols):
        table = table.with_column("protocol", protocols)
    if max(seeds := [len(each.group.runs) for each in scores]) > 1:
        table = table.with_column("n", list(map(str, seeds)), is_text=False)
        table = table.with_notes("Mean ± standard deviation over n seeds.")
    if unlabelled := scores[0].mean(("metric", "unlabelled")):
        table = table.with_notes(
            f"Left out: {unlabelled:,.0f} samples a run that have no label.",
            "The others were not drawn at random, so errors speak for them alone.",
        )
    if unknown := scores[0].mean(("metric", "unknown")):
        table = table.with_notes(f"Left out: {unknown:,.0f} samples a run of unknown classes.")
    return table.with_notes(f"All: {', '.join(shared)}." * bool(shared), *ranges)


def _range_notes(scores: list[Scores]) -> list[str]:
    """Say where each open range of shards was found to end."""
    notes = (
        f"The range {end.pattern} of domain {domain!r} ended at {end.last}, after "
        f"{end.shards:,} shard{'s' * (end.shards != 1)}."
        for each in scores
        for run in each.group.runs
        for domain, ends in run.record.range_ends.items()
        for end in ends
    )
    return list(dict.fromkeys(notes))


def figure_tables(scores: list[Scores]) -> list[Table]:
    def metrics(title: str, *names: str) -> Table:
        return figures(title, scores, [("metric", name) for name in names])

    means = (f"mean over {units}" for units in ("domains", "samples", "classes"))
    events = ("adapted on", "learnt from", "alarms", "non-finite", "skipped", "unlabelled")
    cost = metrics("Cost", *_COSTS)
    if "forward passes" in cost.header:
        cost = cost.with_notes("Passes are those of the network, for each sample learnt from.")
    without_labels = metrics(
        "Without labels, %", "disagrees with source", "confidence", "commonest class"
    ).with_notes("Over all samples. None of these says which learner is right.")
    unknown = metrics("Unknown classes, %", "error on known classes", "AUROC", "FPR95").with_notes(
        "By confidence. FPR95: the unknown samples that pass where 95% of the known ones do."
    )
    tables = [
        without_labels,
        *_disagreements(scores),
        figures("Predicted classes, %", scores, _columns(scores, "predicted")),
        unknown,
        metrics("Error overall, %", *means, "worst window", "calibration error"),
        cost,
        metrics("Recovery and events", "recovery", *events),
        metrics("Pseudo-labels, %", "called clean", "clean labels right", "noisy labels right"),
        *_over_time(scores),
        figures("Accuracy by class, %", scores, _columns(scores, "class")),
    ]
    if len(segments := _columns(scores, "segment")) != len(_columns(scores, "domain")):
        tables.append(figures("Error by segment, %", scores, segments))
    return [error_table(scores), *(_if_it_fits(table) for table in tables if table.rows)]


def figures(title: str, scores: list[Scores], keys: list[Key]) -> Table:
    """Rows and columns that have no figure at all are left out."""
    keys = [key for key in keys if any(key in each.values for each in scores)]
    rows = [
        [Cell(each.group.name), *(cell(each, key) for key in keys)]
        for each in scores
        if any(key in each.values for key in keys)
    ]
    header = [_UNITS.get(name, name) if table == "metric" else name for table, name in keys]
    bold = any(key in each.leads for each in scores for key in keys)
    return Table(title, ["learner", *header], rows, note=BOLD * bold)


def cell(scores: Scores, key: Key) -> Cell:
    if not (values := scores.values.get(key)):
        return Cell("-")
    plain = _PLAIN_NUMBERS.get(key[1]) if key[0] == "metric" else None
    scale, style = (1, plain) if plain else (100, ".1f")
    text, seeds = format(scale * statistics.fmean(values), style), len(scores.group.runs)
    if key[0] == "metric" and key[1] in _COSTS:  # their spread says more of the machine
        return Cell(text)
    if len(values) > 1:
        text += f" ± {scale * statistics.stdev(values):{style}}"
    text += f" ({len(values)} of {seeds})" * (len(values) < seeds)
    return Cell(text, key in scores.leads)


def _if_it_fits(table: Table) -> Table:
    if (columns := len(table.header) - 1) <= MAX_COLUMNS:
        return table
    return Table(
        table.title, ["learner"], [], note=f"Its {columns:,} columns are in a .csv report."
    )


def _disagreements(scores: list[Scores]) -> Iterator[Table]:
    for table in dict.fromkeys(table for each in scores for table, _ in each.values):
        kind, _, column = table.partition(":")
        if kind == "disagrees":
            yield figures(
                f"Disagreement with source by {column}, %", scores, _columns(scores, table)
            )


def _over_time(scores: list[Scores]) -> Iterator[Table]:
    for table in dict.fromkeys(table for each in scores for table, _ in each.values):
        kind, _, domain = table.partition(":")
        if kind in ("probe", "epoch"):
            keys = _columns(scores, table)
            moments = [key for key in keys if key[1] != "forgetting"]
            moments.sort(key=lambda key: int(key[1].replace(",", "")))
            stride = -(-len(moments) // _MAX_MOMENTS)
            shown = [*moments[:-1:stride], moments[-1], (table, "forgetting")]
            when = "position" if kind == "probe" else "epoch"
            yield figures(f"Frozen error on {domain} by {when}, %", scores, shown)


def _columns(scores: list[Scores], table: str) -> list[Key]:
    return list(dict.fromkeys(key for each in scores for key in each.values if key[0] == table))
