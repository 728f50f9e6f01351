"""Accuracy and what a learner logs, against the epoch or the step."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamtta.results.metrics.series import Array
from streamtta.store.folder import Run, graded

SHARES = {
    "accuracy": "accuracy",
    "pseudo_label_accuracy": "pseudo-label accuracy",
    "clean_share": "clean share",
}
"""These are shown in percent, under these names."""

_POINTS = 100
_NO_MEASURE = ("step", "segment", "segment_name", "position")


class Course(NamedTuple):
    at: Array
    """Epochs from 1 for an offline run, and steps for an online one."""
    values: Array


def diagnostics_of(run: Run) -> list[str]:
    logged = [name for name in next(run.parts("steps")).column_names if name not in _NO_MEASURE]
    return ["accuracy", *["pseudo_label_accuracy"] * ("clean_correct" in logged), *logged]


def course(run: Run, name: str, window: int | None) -> Course | None:
    """Each point is the mean over an epoch, or over the steps of about `window` samples."""
    if name not in diagnostics_of(run):
        return None
    steps, epochs = run.table("steps"), run.record.settings.epochs
    if name == "accuracy":
        rows = graded(run, ["epoch"], "probes").drop_null() if epochs else graded(run, ["step"])
        at, weights = rows.column(0).to_numpy(), np.ones(len(rows))
        totals = 1 - rows["wrong"].to_numpy().astype(float)
    else:
        at = _epochs(steps, epochs) if epochs else steps["step"].to_numpy()
        weights = _numbers(steps, "samples")
        if name == "pseudo_label_accuracy":
            totals = _numbers(steps, "clean_correct") + _numbers(steps, "noisy_correct")
            weights = labelled_in(run, steps)
        else:
            totals = _numbers(steps, name) * weights

    samples = _numbers(steps, "samples").mean()
    span = 1 if epochs else max(round(window / samples) if window else -(-len(steps) // _POINTS), 1)
    known = np.isfinite(totals) & (weights > 0) & (at <= (epochs or np.inf))
    points, codes = np.unique(at[known] // span, return_inverse=True)
    if not len(points):
        return None
    means = np.bincount(codes, totals[known]) / np.bincount(codes, weights[known])
    last = np.minimum((points + 1) * span - 1, at[known].max())
    return Course(last, means * (100 if name in SHARES else 1))


def labelled_in(run: Run, steps: pa.Table) -> Array:
    """For each step, how many of its samples have a label, or 0 where that is not known."""
    if not any(part["label"].null_count for part in run.parts("predictions", ["label"])):
        return _numbers(steps, "samples")
    # Only graded steps leave their labels in the predictions.
    return np.bincount(graded(run, ["step"])["step"].to_numpy(), minlength=len(steps))


def _epochs(steps: pa.Table, epochs: int) -> Array:
    """A segment has equally many steps in each epoch, and in the graded pass that follows them."""
    _, sizes = np.unique(steps["segment"].to_numpy(), return_counts=True)
    return np.concatenate([np.arange(size) * (epochs + 1) // size + 1 for size in sizes])


def _numbers(steps: pa.Table, column: str) -> Array:
    """NaN where nothing was logged."""
    return pc.cast(steps[column], pa.float64()).to_numpy()
