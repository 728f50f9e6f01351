"""This module judges each learner against its baseline, and finds the subsets that it hurts.

The labels are the stream's own, or those that a person gave in answer to `ask`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow.compute as pc

from streamtta.results.metrics.columns import CLASS_COLUMN, column_as_text, rows_by_value
from streamtta.results.metrics.comparison import Averaging, Comparison, significant_gains
from streamtta.results.metrics.groups import SeedGroup, baseline_for, find_baselines
from streamtta.results.metrics.intervals import (
    Gain,
    SamplingDesign,
    Verdict,
    judge,
    number_class_runs,
)
from streamtta.results.metrics.series import Array
from streamtta.store.folder import Run, graded_rows


class SubsetGain(NamedTuple):
    """This is the gain on the samples that share a value, such as one class or one camera."""

    column: str
    value: str
    samples: int | None
    """This is the number of such samples in one run, or None if it is not known."""
    gain: Gain | None
    """This is None for a class on which the learner is no worse, except with `--by class`."""
    f1_gain: float | None = None
    """For a class, this is the rise in its F1 score. The `gain` is the rise in its recall."""

    @property
    def is_offset_by_precision(self) -> bool:
        """Tell whether a change in a class's precision makes up for the change in its recall."""
        if self.gain is None or self.f1_gain is None:
            return False
        return self.f1_gain * self.gain.value <= 0


class GainEstimate(NamedTuple):
    """This is a learner's gain over its baseline, on the whole stream and on subsets of it."""

    gain: Gain
    subsets: list[SubsetGain]
    labels_given: int | None = None
    """This counts the drawn labels that were used. It is None for the stream's own labels."""
    labels_left: int = 0
    """This many images in the draw have no label yet."""
    labels_needed: int | None = None
    """An unclear verdict needs this many more labels. It is None if the draw may have too few."""
    skipped: Sequence[str] = ()
    """These are the ids of the drawn rows that the person skipped."""


class LabelSource(Protocol):
    """A source of labels can estimate how much one learner gains over another."""

    def estimate_gain(
        self, learner: SeedGroup, baseline: SeedGroup, columns: Sequence[str]
    ) -> GainEstimate | None:
        """Estimate the gain, overall and for each value of each column.

        Return None if the labels cannot compare these two learners.
        """


class VerdictOptions(NamedTuple):
    """These are the arguments of `report` that decide how learners are judged."""

    metric: str = "error"
    by: str | None = None
    labels: LabelSource | None = None
    """By default, the stream's own labels are used."""


class Judgement(NamedTuple):
    """A judgement is the verdict on one learner, with the estimate that it comes from."""

    learner: SeedGroup
    baseline: SeedGroup
    verdict: Verdict
    estimate: GainEstimate
    hurt: list[SubsetGain]
    """The learner is significantly worse on these subsets. The worst comes first."""


def judge_learners(
    comparison: Comparison, baseline_name: str | None, options: VerdictOptions
) -> dict[SeedGroup, Judgement]:
    """Judge each learner against its baseline. Skip any that lacks a baseline or labels."""
    baselines = find_baselines(comparison.groups, baseline_name)
    labels = options.labels or _StreamLabels(comparison, options)
    columns = _columns_to_check(comparison.groups[0].runs[0], options.by)
    judgements = {}
    for learner in comparison.groups:
        baseline = baseline_for(learner, baselines)
        estimate = labels.estimate_gain(learner, baseline, columns) if baseline else None
        if not (baseline and estimate):
            continue
        # If a column has only one value, that subset is the whole stream, which the verdict covers.
        value_counts = Counter(subset.column for subset in estimate.subsets)
        subsets = [s for s in estimate.subsets if value_counts[s.column] > 1 or s.samples is None]
        verdict, hurt = judge(estimate.gain), clearly_hurt(subsets)
        judgements[learner] = Judgement(learner, baseline, verdict, estimate, hurt)
    return judgements


def clearly_hurt(subsets: list[SubsetGain]) -> list[SubsetGain]:
    """List the subsets whose loss is significant after Holm's correction, the worst first."""
    losses = {
        number: subset.gain.negated() if subset.gain and not subset.is_offset_by_precision else None
        for number, subset in enumerate(subsets)
    }
    hurt = [subsets[number] for number in sorted(significant_gains(losses))]
    return sorted(hurt, key=lambda subset: subset.gain.value if subset.gain else 0)


def f1_scores(labels: Array, predictions: Array, weights: Array | None = None) -> Array:
    """Return the F1 score of each class, up to the highest label.

    Negative labels are in no class. Each label is counted as many times as its entry in `weights`.
    """
    size, known = max(labels.max() + 1, 1), labels >= 0
    weights = np.ones(len(labels)) if weights is None else weights
    right = np.bincount(labels[known], (weights * (labels == predictions))[known], size)
    actual = np.bincount(labels[known], weights[known], size)
    predicted = np.bincount(predictions[predictions >= 0], minlength=size)[:size]
    return np.asarray(2 * right / np.maximum(actual + predicted, 1))


class _StreamLabels:
    """This estimates gains from the labels that came with the data."""

    def __init__(self, comparison: Comparison, options: VerdictOptions) -> None:
        self._comparison, self._by = comparison, options.by
        self._balanced = options.metric == "balanced"
        self._gain = comparison.gain_function(Averaging("label" if self._balanced else None))
        self._subset_rows = cache(self._find_subset_rows)

    def estimate_gain(
        self, learner: SeedGroup, baseline: SeedGroup, columns: Sequence[str]
    ) -> GainEstimate | None:
        seeds = self._comparison.shared_seeds(learner, baseline)
        gain = self._gain(learner, baseline) if seeds else None
        if gain is None:
            return None
        samples = self._comparison.samples_of(seeds)
        sample_gains = self._comparison.sample_gains(learner, baseline)
        our_f1 = f1_scores(samples.label, _graded_predictions(learner, seeds))
        their_f1 = f1_scores(samples.label, _graded_predictions(baseline, seeds))
        # Number the stretches of one class on the whole stream, as a subset hides where they end.
        with_class_runs = samples._replace(label=number_class_runs(samples.label))

        subsets = []
        for column in columns:
            for value, rows in self._subset_rows(column, seeds).items():
                subset_gain = None
                # Classes may be many, so without `--by class` only those that lose get an interval.
                if column != CLASS_COLUMN or column == self._by or sample_gains[rows].sum() < 0:
                    mean_over = samples.label[rows] if self._balanced else None
                    design = SamplingDesign(with_class_runs.take(rows), mean_over)
                    subset_gain = design.gain(sample_gains[rows])
                f1_gain = (
                    our_f1[int(value)] - their_f1[int(value)] if column == CLASS_COLUMN else None
                )
                size = math.ceil(len(rows) / len(seeds))
                subsets.append(SubsetGain(column, value, size, subset_gain, f1_gain))
        return GainEstimate(gain, subsets)

    def _find_subset_rows(self, column: str, seeds: tuple[int, ...]) -> dict[str, Array]:
        """Return the numbers of the graded samples that have each value of the column."""
        values = []
        for seed in seeds:
            run = self._comparison.runs[seed]
            has_label = pc.is_valid(run.table("predictions", ["label"])["label"])
            values.append(column_as_text(run, column).filter(has_label))
        return rows_by_value(values)


def _columns_to_check(run: Run, by: str | None) -> list[str]:
    """Return the columns whose values are checked for harm: the class, the domain and `by`."""
    columns = [CLASS_COLUMN, "domain"]
    if by and by != CLASS_COLUMN:
        columns.append(by)
    # A log's domains may come from the column `by`, and would then be tested twice.
    if by and column_as_text(run, by).equals(column_as_text(run, "domain")):
        columns.remove("domain")
    return columns


def _graded_predictions(group: SeedGroup, seeds: tuple[int, ...]) -> Array:
    """Return a learner's predictions for the samples that have a label, seed after seed."""
    runs = (group.runs_by_seed[seed] for seed in seeds)
    return np.concatenate([graded_rows(run, ["prediction"])["prediction"] for run in runs])
