"""This module judges a learner against its baseline by the answers to `ask`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from streamtta.errors import InputError, some
from streamtta.results.asking.draws import (
    Draw,
    Estimate,
    chances_of,
    draw_path,
    find_draws,
    images_of,
)
from streamtta.results.asking.sheet import SKIPPED, Row, check_rows, label_in, read_rows, row_id
from streamtta.results.metrics.columns import CLASS, column_of, split
from streamtta.results.metrics.evidence import Finding, Part, f1_scores
from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.series import Array, numbers_in, unknown_in
from streamtta.store.folder import Run


@dataclass(frozen=True)
class Answers:
    """These are the labels that a person gave for one random draw of images."""

    draw: Draw
    runs: set[Path]
    """These are the folders of the runs that the draw covers."""
    labels: Array
    """It has an entry for each image in the draw's order, which is `SKIPPED` without a label."""
    marked: Array
    """This tells whether anything was written for an image, even a question mark."""

    @cached_property
    def answered(self) -> Array:
        return np.asarray(self.labels != SKIPPED)

    @cached_property
    def reached(self) -> Array:
        """Tell for each row whether it lies above the last mark of its round, or holds that."""
        rounds = (self.marked[rows][::-1].cumsum()[::-1] > 0 for rows in self._rounds())
        return np.concatenate([*rounds, self.marked[self.draw.asked :]])

    @property
    def skipped(self) -> Array:
        return np.asarray(self.reached & ~self.answered)

    @property
    def count(self) -> int:
        return int(self.answered.sum())

    @property
    def rounds(self) -> int:
        """Count the rounds that have an answer."""
        return sum(bool(self.answered[rows].any()) for rows in self._rounds())

    @cached_property
    def chances(self) -> Array:
        weights, clocks = (self.draw.order[name].to_numpy() for name in ("weight", "clock"))
        return chances_of(weights, clocks, self.reached)

    def warnings(self) -> Iterator[str]:
        for number, rows in enumerate(self._rounds(), 1):
            if not self.marked[rows].any() and self.marked[rows[0] :].any():
                yield f"Round {number} has no answers here. If it has a file, add it with --labels."

    def _rounds(self) -> Iterator[Array]:
        return map(np.arange, [0, *self.draw.rounds], self.draw.rounds)


class DrawnLabels:
    def __init__(self, files: Sequence[Path], folders: Sequence[Path], runs: list[Run]) -> None:
        self._runs = runs
        self._answers = _read_answers(files, folders, runs)

    def warnings(self) -> list[str]:
        return [*self.refusals(), *(text for each in self._answers for text in each.warnings())]

    def refusals(self) -> list[str]:
        return [
            f"Not judged by the labels: {run.record.learner}, seed {run.record.seed}. It was run "
            "after they were drawn, or in another folder, so the samples where it alone disagrees "
            "had no chance to be drawn. Ask again to take it in."
            for run in self._runs
            if not any(run.folder in answers.runs for answers in self._answers)
        ]

    def weigh(self, learner: Group, baseline: Group, columns: Sequence[str]) -> Finding | None:
        """Judge by the draw with the most answers, among those that were made for both."""
        for answers in sorted(self._answers, key=lambda each: -each.count):
            pairs = [
                (ours, theirs)
                for ours in learner.runs
                for theirs in baseline.runs
                if ours.record.seed == theirs.record.seed
                and ours.count_rows("predictions") == theirs.count_rows("predictions")
                and {ours.folder, theirs.folder} <= answers.runs
            ]
            if pairs:
                return _Paired.of(answers, pairs).finding(columns)
        return None


def _read_answers(files: Sequence[Path], folders: Sequence[Path], runs: list[Run]) -> list[Answers]:
    """Return the answers to each draw that has any, and that covers some of the finished runs."""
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
    covered = {name: list(filter(draws[name].covers, runs)) for name in rows_of}
    answers = [_answers(draws[name], rows_of[name], own) for name, own in covered.items() if own]
    if answers := [each for each in answers if each.count]:
        return answers
    if not all(covered.values()):
        raise InputError("every run that the labels were drawn for has changed since; ask again")
    raise InputError(f"no row of {some(files)} has a label yet; fill them in from the top")


def _answers(draw: Draw, rows: list[Row], runs: list[Run]) -> Answers:
    check_rows(rows, draw.samples(range(draw.asked), runs))
    labels, marked = np.full(len(draw.order), SKIPPED), np.zeros(len(draw.order), bool)
    numbers: dict[str, int] = {}
    for row in rows:
        if row.label not in numbers:
            numbers[row.label] = label_in(row, runs[0].record)
        marked[row.number] = True
        if (label := numbers[row.label]) != SKIPPED:
            if labels[row.number] not in (SKIPPED, label):
                raise InputError(
                    f"{row.place} gives {row_id(row.draw, row.number)} a second, different label; "
                    "keep one"
                )
            labels[row.number] = label
    return Answers(draw, {run.folder for run in runs}, labels, marked)


@dataclass(frozen=True)
class _Paired:
    """These are two learners' samples, seed after seed, less those of unknown classes."""

    answers: Answers
    runs: list[Run]
    ours: Array
    theirs: Array
    images: Array
    """Each sample's row in the draw, or -1 where all learners agree."""

    @classmethod
    def of(cls, answers: Answers, pairs: list[tuple[Run, Run]]) -> "_Paired":
        columns, drawn = [], answers.draw.order["image"].combine_chunks()
        for ours, theirs in pairs:
            images = pc.index_in(images_of(ours, answers.draw.columns), drawn).fill_null(-1)
            own = np.stack([*(numbers_in(run, "prediction") for run in (ours, theirs)), images])
            columns.append(own[:, ~unknown_in(ours)])
            # The draw left out what the log called unknown then, and the log may have changed.
            if (columns[-1][2][columns[-1][0] != columns[-1][1]] < 0).any():
                raise InputError(
                    "fewer samples are of unknown classes than when the labels were drawn, so some "
                    f"had no chance to be; delete {draw_path(Path(), answers.draw.name)} and ask "
                    "again"
                )
        return cls(answers, [ours for ours, _ in pairs], *np.concatenate(columns, axis=1))

    def finding(self, columns: Sequence[str]) -> Finding:
        answers, whole = self.answers, self._estimate()
        left = (len(answers.labels) - answers.count) * bool(len(whole.stakes))
        unclear = abs(whole.gain.value) <= whole.gain.margin()
        return Finding(
            whole.gain,
            [part for column in columns for part in self._parts(column)],
            answers.count,
            left,
            whole.labels_wanted(left) if unclear else None,
            [row_id(answers.draw.name, row) for row in np.flatnonzero(answers.skipped).tolist()],
        )

    def _estimate(self, rows: Array | None = None, label: int | None = None) -> Estimate:
        """Estimate the gain on some rows. With `label`, only the samples of that class count."""
        rows = np.arange(len(self.ours)) if rows is None else rows
        differ, answers = rows[self.ours[rows] != self.theirs[rows]], self.answers
        ours, theirs = self.ours[differ], self.theirs[differ]
        images, codes = np.unique(self.images[differ], return_inverse=True)
        labels = answers.labels[images][codes]
        saved = ((ours == labels).astype(float) - (theirs == labels)) * (labels != SKIPPED)
        skipped = answers.skipped[images][codes]
        if label is not None:
            saved, skipped = (
                saved * (labels == label),
                skipped & ((ours == label) | (theirs == label)),
            )
        return Estimate(
            np.bincount(codes, saved) / len(rows),
            np.bincount(codes) / len(rows),
            np.bincount(codes, skipped) / len(rows),
            answers.chances[images],
            answers.count,
            answers.rounds,
        )

    def _parts(self, column: str) -> Iterator[Part]:
        if column != CLASS:
            values = [column_of(run, column).filter(~unknown_in(run)) for run in self.runs]
            for value, rows in split(values).items():
                yield Part(
                    column, value, -(-len(rows) // len(self.runs)), self._estimate(rows).gain
                )
            return
        # For the F1 scores, the learners are taken to be right where they agree. That is the
        # case in which a loss of recall is least likely to outweigh a gain in precision.
        differ = self.ours != self.theirs
        labels = np.where(differ, self.answers.labels[self.images], self.ours)
        weights = np.where(differ, 1 / self.answers.chances[self.images], 1)
        f1_gains = f1_scores(labels, self.ours, weights) - f1_scores(labels, self.theirs, weights)
        for label in np.unique(labels[differ & (labels >= 0)]).tolist():
            yield Part(CLASS, str(label), None, self._estimate(label=label).gain, f1_gains[label])
