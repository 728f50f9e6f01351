"""The answers in ASK.csv, as labels that a report can judge by."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from streamtta.errors import InputError, some
from streamtta.results.asking.draws import Draw, draw_path, find_draws
from streamtta.results.asking.sampling import chances_of
from streamtta.results.asking.sheet import SKIPPED, Row, label_in, read_rows, row_id
from streamtta.results.metrics.series import Array
from streamtta.results.store.record import Record


@dataclass(frozen=True)
class Answers:
    """To one draw."""

    draw: Draw
    labels: Array
    """For each image in the draw's order. `SKIPPED` where there is none."""
    marked: Array
    """Whether anything was written, even a question mark."""

    @cached_property
    def answered(self) -> Array:
        return np.asarray(self.labels != SKIPPED)

    @property
    def count(self) -> int:
        return int(self.answered.sum())

    @property
    def rounds(self) -> int:
        """Those with an answer."""
        return sum(bool(self.answered[rows].any()) for rows in self._rounds())

    @cached_property
    def chances(self) -> Array:
        weights, clocks = (self.draw.order[name].to_numpy() for name in ("weight", "clock"))
        return chances_of(weights, clocks, self.answered)

    def warnings(self) -> Iterator[str]:
        skipped = []
        for number, rows in enumerate(self._rounds(), 1):
            if len(marked := rows[self.marked[rows]]):
                skipped += [row for row in rows if row <= marked[-1] and not self.answered[row]]
            elif rows[0] < np.flatnonzero(self.marked)[-1]:
                yield f"Round {number} has no answers here. If it has a file, add it with --labels."
        if skipped:
            ids = some([row_id(self.draw.name, row) for row in skipped])
            yield (
                f"Skipped: {len(skipped):,} of {len(skipped) + self.count:,} rows ({ids}). People "
                "skip hard images, and then the gain is biased in a way that its interval does "
                "not show. Give each your best guess, or `unknown`."
            )

    def _rounds(self) -> Iterator[Array]:
        return map(np.arange, [0, *self.draw.rounds], self.draw.rounds)


def read_answers(
    files: Sequence[Path], folders: Sequence[Path], records: dict[str, Record]
) -> list[Answers]:
    """For each draw that has any. `records` are those of the finished runs, by signature."""
    draws = {draw.name: draw for folder in folders for draw in find_draws(folder)}
    rows_of = defaultdict(list)
    for row in (row for file in files for row in read_rows(file) if row.label):
        if row.draw not in draws or row.number >= draws[row.draw].asked:
            raise InputError(
                f"{row.place}: {row_id(row.draw, row.number)} was not drawn from "
                f"{some(folders)}; give the folder that `ask` read, with its "
                f"{draw_path(Path(), row.draw)}"
            )
        rows_of[row.draw].append(row)
    answers, stale = [], False
    for name, rows in rows_of.items():
        record = next((records[run] for run in draws[name].runs if run in records), None)
        stale |= record is None
        answers += [_answers(draws[name], rows, record)] if record else []
    if answers := [each for each in answers if each.count]:
        return answers
    if stale:
        raise InputError("every run that the labels were drawn for has changed since; ask again")
    raise InputError(f"no row of {some(files)} has a label yet; fill them in from the top")


def _answers(draw: Draw, rows: list[Row], record: Record) -> Answers:
    labels, marked = np.full(len(draw.order), SKIPPED), np.zeros(len(draw.order), bool)
    examples = {row.label: row for row in reversed(rows)}
    numbers = {
        text: label_in(examples[text], record) for text in dict.fromkeys(r.label for r in rows)
    }
    for row in rows:
        marked[row.number] = True
        if (label := numbers[row.label]) != SKIPPED:
            if labels[row.number] not in (SKIPPED, label):
                raise InputError(
                    f"{row.place} gives {row_id(row.draw, row.number)} a second, different label; "
                    "keep one"
                )
            labels[row.number] = label
    return Answers(draw, labels, marked)
