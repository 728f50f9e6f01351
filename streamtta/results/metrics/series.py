"""Metrics of one run's predictions, in stream order. docs/reports.md defines them."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamtta.store.folder import Run

Array = NDArray[Any]

CALIBRATION_BINS = 15
RECOVERY_MARGIN = 0.05
COLLAPSE_MARGIN = 0.1


def window_for(samples: int) -> int:
    return min(max(samples // 20, 1), 1000)


def error_by(codes: Array, wrong: Array) -> dict[int, float]:
    """The error among the samples of each code that occurs, such as a class."""
    samples, errors = np.bincount(codes), np.bincount(codes, wrong)
    return {int(code): float(errors[code] / samples[code]) for code in samples.nonzero()[0]}


def calibration_error(confidence: Array, wrong: Array) -> float:
    """The expected gap between confidence and accuracy. A non-finite output has no confidence."""
    confidence = np.nan_to_num(confidence)
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int8)
    return float(np.abs(np.bincount(bins, confidence - ~wrong)).sum() / len(wrong))


def moving_error(wrong: Array, window: int) -> Array:
    """Of the window that starts at each sample."""
    totals = np.concatenate([[0], wrong.cumsum()])
    errors: Array = (totals[window:] - totals[:-window]) / window
    return errors


def worst_window(wrong: Array, window: int) -> float:
    return float(moving_error(wrong, window).max())


def hurt_share(wrong: Array, baseline_wrong: Array, window: int) -> float:
    """The share of the samples that lie in windows with more errors than the baseline's."""
    windows = np.arange(len(wrong)) // window
    excess = np.bincount(windows, wrong) - np.bincount(windows, baseline_wrong)
    return float(np.bincount(windows)[excess > 0].sum() / len(wrong))


def recovery(wrong: Array, segments: Array, positions: Array) -> float | None:
    """The mean number of samples after a shift until the error nears the segment's later half's."""
    delays, shifts = [], np.diff(segments).nonzero()[0] + 1
    for part, at in zip(np.split(wrong, shifts)[1:], np.split(positions, shifts)[1:], strict=True):
        settled = part[len(part) // 2 :].mean()
        errors = moving_error(part, min(max(len(part) // 10, 1), 1000))
        near = errors <= settled + RECOVERY_MARGIN
        delays.append((at[near.argmax()] if near.any() else at[-1] + 1) - at[0])
    return float(np.mean(delays)) if delays else None


def collapse_onset(wrong: Array, source_wrong: Array, window: int) -> int | None:
    """The sample from which the learner trails the source by much, if it has not recovered."""
    gain = source_wrong.astype(np.int8) - wrong
    # Samples nearer to level than to collapsed count as a gain, so they come before the onset.
    onset = int(np.concatenate([[0], (gain + COLLAPSE_MARGIN / 2).cumsum()]).argmax())
    if len(gain) - onset < 2 * window or gain[onset:].mean() > -COLLAPSE_MARGIN:
        return None
    # Level with the source is not enough: the stream may end where the source fails too.
    improved = wrong[-window:].mean() <= wrong[onset:].mean() - COLLAPSE_MARGIN
    return None if improved and gain[-window:].mean() >= 0 else onset


# MERGED unlabelled.py: Figures for samples that cannot be graded: those without a label, and of ...


def numbers_in(run: Run, column: str) -> Array:
    """For every sample. An output that was not finite has a confidence of 0."""
    return np.nan_to_num(run.table("predictions", [column])[column].to_numpy())


def unknown_in(run: Run) -> Array:
    """For every sample, whether it is labelled as a class that the model lacks."""
    rows = run.table("predictions", ["step", "unknown"])
    if "unknown" not in rows.column_names:
        return np.zeros(len(rows), bool)
    return np.asarray(rows["unknown"].fill_null(False), bool)


def count_ungraded(run: Run) -> tuple[int, int]:
    """The samples that have no label, and those of unknown classes."""
    ungraded = unknown = 0
    for part in run.parts("predictions", ["label", "unknown"]):
        ungraded += part["label"].null_count
        if "unknown" in part.column_names:
            unknown += pc.sum(part["unknown"].cast(pa.int8())).as_py() or 0
    return ungraded - unknown, unknown


def auroc(known: Array, unknown: Array) -> float:
    """The chance that a known sample has a higher confidence than an unknown one. Ties halve."""
    ordered = np.sort(unknown)
    below = ordered.searchsorted(known, "left") + ordered.searchsorted(known, "right")
    return float(below.mean() / 2 / len(unknown))


def fpr95(known: Array, unknown: Array) -> float:
    """The share of unknown samples that pass the highest threshold that 95% of the known pass."""
    return float(np.mean(unknown >= np.sort(known)[len(known) // 20]))
