"""What a set of labels says of a learner beside its baseline: overall, and part by part."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow.compute as pc

from streamtta.results.metrics.columns import CLASS, column_of, split
from streamtta.results.metrics.comparison import Comparison, Mean, not_beaten
from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.intervals import Design, Gain, class_runs
from streamtta.results.metrics.series import Array
from streamtta.store.folder import graded


class Part(NamedTuple):
    """The samples that share a value, such as one class or one camera."""

    column: str
    value: str
    samples: int | None
    """In one run. None if their number is not known."""
    gain: Gain | None
    """None if it was not worked out, since the learner is plainly not worse there."""
    f1_gain: float | None = None
    """For a class, this is the rise in its F1 score. The `gain` is the rise in its recall."""

    @property
    def is_traded(self) -> bool:
        """Tell whether a change in a class's precision makes up for the change in its recall."""
        if self.gain is None or self.f1_gain is None:
            return False
        return self.f1_gain * self.gain.value <= 0


class Finding(NamedTuple):
    gain: Gain
    parts: list[Part]
    answers: int | None = None
    """How many drawn labels it rests on. None for the stream's own labels."""
    left: int = 0
    """How many more could be drawn."""
    wanted: int | None = None
    """How many more would settle it. None if all that are left may not."""
    skipped: Sequence[str] = ()
    """These are the ids of the drawn rows that were passed over."""


class Labels(Protocol):
    def weigh(self, learner: Group, baseline: Group, columns: Sequence[str]) -> Finding | None:
        """With a part for each value of each column. None if the labels cannot compare them."""


class Question(NamedTuple):
    """What a report is asked, beyond its baseline."""

    metric: str = "error"
    by: str | None = None
    labels: Labels | None = None
    """By default the stream's own."""


PLAIN = Question()


class StreamLabels:
    """The labels that came with the data."""

    def __init__(self, comparison: Comparison, question: Question) -> None:
        self._comparison, self._by = comparison, question.by
        self._balanced = question.metric == "balanced"
        self._gain = comparison.gains(Mean("label" if self._balanced else None))
        self._split = cache(self._rows_by_value)

    def weigh(self, learner: Group, baseline: Group, columns: Sequence[str]) -> Finding | None:
        seeds = self._comparison.shared_seeds(learner, baseline)
        if not (seeds and (gain := self._gain(learner, baseline))):
            return None
        ours, theirs = self._comparison.wrong[learner], self._comparison.wrong[baseline]
        saved = np.concatenate([theirs[seed].astype(np.int8) - ours[seed] for seed in seeds])
        labels = self._comparison.samples_of(seeds).label
        our_f1, their_f1 = (f1_scores(labels, _predictions(g, seeds)) for g in (learner, baseline))
        return Finding(gain, list(self._parts(saved, our_f1 - their_f1, seeds, columns)))

    def _parts(
        self, saved: Array, f1_gains: Array, seeds: tuple[int, ...], columns: Sequence[str]
    ) -> Iterator[Part]:
        samples = self._comparison.samples_of(seeds)
        # Among the samples of one class, only the whole stream shows where its runs end.
        in_runs = samples._replace(label=class_runs(samples.label))
        for column in columns:
            for value, rows in self._split(column, seeds).items():
                gain = None
                if column != CLASS or column == self._by or saved[rows].sum() < 0:
                    over = samples.label[rows] if self._balanced else None
                    gain = Design(in_runs.take(rows), over).gain(saved[rows])
                f1_gain = f1_gains[int(value)] if column == CLASS else None
                yield Part(column, value, -(-len(rows) // len(seeds)), gain, f1_gain)

    def _rows_by_value(self, column: str, seeds: tuple[int, ...]) -> dict[str, Array]:
        runs = [self._comparison.runs[seed] for seed in seeds]
        labelled = (pc.is_valid(run.table("predictions", ["label"])["label"]) for run in runs)
        pairs = zip(runs, labelled, strict=True)
        return split([column_of(run, column).filter(own) for run, own in pairs])


def _predictions(group: Group, seeds: tuple[int, ...]) -> Array:
    """Return a learner's predictions for the samples that have a label, seed after seed."""
    runs = {run.record.seed: run for run in group.runs}
    return np.concatenate([graded(runs[seed], ["prediction"])["prediction"] for seed in seeds])


def f1_scores(labels: Array, predictions: Array, weights: Array | None = None) -> Array:
    """Return the harmonic mean of precision and recall for each class up to the highest label.

    A negative label is no class. `weights` gives the number of samples that each label stands for.
    """
    size, known = max(labels.max() + 1, 1), labels >= 0
    weights = np.ones(len(labels)) if weights is None else weights
    right = np.bincount(labels[known], (weights * (labels == predictions))[known], size)
    actual = np.bincount(labels[known], weights[known], size)
    predicted = np.bincount(predictions[predictions >= 0], minlength=size)[:size]
    return np.asarray(2 * right / np.maximum(actual + predicted, 1))


def clearly_hurt(parts: list[Part]) -> list[Part]:
    """List them, the worst first. Holm's procedure allows for the number of parts."""
    losses = {
        number: part.gain.negated() if part.gain and not part.is_traded else None
        for number, part in enumerate(parts)
    }
    hurt = losses.keys() - set(not_beaten(losses))
    ranked = sorted((-loss.value, n) for n, loss in losses.items() if loss and n in hurt)
    return [parts[number] for _, number in ranked]
