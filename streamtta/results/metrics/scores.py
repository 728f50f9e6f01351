"""All that a report says about one learner, gathered over its seeds."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamtta.results.metrics import series
from streamtta.results.metrics.diagnostics import labelled_in
from streamtta.results.metrics.evidence import Finding, Part
from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.intervals import Verdict
from streamtta.results.metrics.marks import chosen_shares
from streamtta.results.metrics.series import auroc, count_ungraded, fpr95, numbers_in, unknown_in
from streamtta.store.folder import Run, count_errors, graded

Key = tuple[str, str]
"""A table, such as `domain` or `metric`, and a column of it."""

MEAN = ("metric", "mean over domains")
"""The figure that stands for a learner on a stream, as in published tables."""

_COSTS = {
    "forward": "forward passes",
    "backward": "backward passes",
    "peak_gb": "peak GB",
    "trained": "parameters trained",
}


@dataclass
class Scores:
    group: Group
    values: dict[Key, list[float]] = field(default_factory=lambda: defaultdict(list))
    """One for each seed that has it."""
    leads: set[Key] = field(default_factory=set)
    """Where it is the best, or cannot be told from the best."""
    baseline: Group | None = None
    verdict: Verdict | None = None
    finding: Finding | None = None
    """What the verdict rests on."""
    hurt: list[Part] = field(default_factory=list)

    def add(self, table: str, values: dict[str, float | None]) -> None:
        for column, value in values.items():
            if value is not None:
                self.values[table, column].append(value)

    def mean(self, key: Key) -> float | None:
        return fmean(self.values[key]) if key in self.values else None

    def parts_by(self, column: str | None) -> list[Part]:
        return [p for p in self.finding.parts if p.column == column] if self.finding else []


def error_scores(group: Group) -> Scores:
    """Errors by segment and by domain, which take little time and memory."""
    scores = Scores(group)
    for run in group.runs:
        counts = count_errors(run)
        by_domain = _rates(counts, "domain")
        scores.add("domain", {**by_domain})
        scores.add("segment", {**_rates(counts, "segment")})
        scores.add("metric", {MEAN[1]: _mean(by_domain)})
        if pc.sum(counts["unlabelled"]).as_py():
            without, unknown = count_ungraded(run)
            scores.add("metric", {"unlabelled": without or None, "unknown": unknown or None})
    return scores


def own_scores(group: Group) -> Scores:
    """Every figure that needs no other learner."""
    scores = error_scores(group)
    for run in group.runs:
        _add_errors(scores, run)
        _add_steps(scores, run)
        _add_probes(scores, run)
        if ("metric", "unlabelled") in scores.values:
            _add_predicted(scores, run)
        if ("metric", "unknown") in scores.values:
            _add_unknown(scores, run)
    return scores


def mean_error(run: Run) -> float | None:
    """Return a run's error as the mean over its domains, or None if no sample has a label."""
    return _mean(_rates(count_errors(run), "domain"))


def class_name(run: Run, label: int) -> str:
    names = run.record.class_names
    return names[label] if names and label < len(names) else str(label)


def ms_per_sample(run: Run) -> float:
    return _working_ms(run) / max(sum(map(len, run.parts("predictions", ["step"]))), 1)


def _working_ms(run: Run) -> float:
    """Return the time of all steps, less the wait for their images."""
    seconds = pc.sum(run.table("steps", ["seconds"])["seconds"]).as_py() or 0
    return 1000 * (seconds - run.record.cost.get("waited_seconds", 0))


def _add_errors(scores: Scores, run: Run) -> None:
    if not len(table := graded(run, ["label", "confidence", "segment", "position"])):
        return
    rows = {name: table[name].to_numpy() for name in table.column_names}
    wrong = rows["wrong"]
    by_class = series.error_by(rows["label"], wrong)
    scores.add("class", {class_name(run, label): 1 - error for label, error in by_class.items()})
    own = {
        "mean over samples": float(wrong.mean()),
        "mean over classes": _mean(by_class),
        "calibration error": series.calibration_error(rows["confidence"], wrong),
        "worst window": series.worst_window(wrong, series.window_for(len(wrong))),
        "recovery": series.recovery(wrong, rows["segment"], rows["position"]),
    }
    scores.add("metric", own)


def _add_predicted(scores: Scores, run: Run) -> None:
    predictions = numbers_in(run, "prediction")
    counts = np.bincount(predictions[predictions >= 0], minlength=len(run.record.class_names or ()))
    shares = counts / len(predictions)
    scores.add("predicted", {class_name(run, n): float(share) for n, share in enumerate(shares)})
    confidence = float(numbers_in(run, "confidence").mean())
    scores.add("metric", {"confidence": confidence, "commonest class": shares.max(initial=0)})


def _add_unknown(scores: Scores, run: Run) -> None:
    rows = graded(run, ["confidence"])
    known = np.nan_to_num(rows["confidence"].to_numpy())
    unknown = numbers_in(run, "confidence")[unknown_in(run)]
    if len(known) and len(unknown):
        figures = {
            "error on known classes": pc.mean(rows["wrong"]).as_py(),
            "AUROC": auroc(known, unknown),
            "FPR95": fpr95(known, unknown),
        }
        scores.add("metric", figures)


def _add_steps(scores: Scores, run: Run) -> None:
    steps = run.table("steps")

    def total(column: str, table: pa.Table = steps) -> float:
        return pc.sum(table[column]).as_py() or 0

    settings, cost, chosen = run.record.settings, run.record.cost, chosen_shares(run)
    costs = {
        **{name: cost.get(key) for key, name in _COSTS.items()},
        "ms per sample": ms_per_sample(run),
        "ms per step": _working_ms(run) / len(steps),
        "adapted on": total("adapted") / len(steps) if settings.budget else None,
        "learnt from": float(chosen.mean()) if len(chosen) else None,
        "alarms": total("alarm") if settings.guard else None,
        "non-finite": total("nonfinite") or None,
        "skipped": total("skipped") or None,
    }
    scores.add("metric", costs)
    if {"voting", "clean_samples"} <= set(steps.column_names):
        voted = pc.field("voting") > 0
        # Which samples were called clean is not stored, so a step counts only if all have labels.
        known = steps.filter(labelled_in(run, steps) == steps["samples"].to_numpy()).filter(voted)
        clean = total("clean_samples", known)
        noisy, called = total("samples", known) - clean, steps.filter(voted)
        labels = {
            "called clean": _share(total("clean_samples", called), total("samples", called)),
            "clean labels right": _share(total("clean_correct", known), clean),
            "noisy labels right": _share(total("noisy_correct", known), noisy),
        }
        scores.add("metric", labels)


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _add_probes(scores: Scores, run: Run) -> None:
    probes = graded(run, ["domain", "epoch", "step", "position"], "probes")
    # A probe's step is that of the next batch, which tells apart probes at one position.
    moments = pc.if_else(pc.is_null(probes["epoch"]), probes["step"], -1)
    rows = (
        probes.append_column("moment", moments)
        .group_by(["domain", "epoch", "moment"], use_threads=False)
        .aggregate([("wrong", "mean"), ("position", "min")])
    )
    over_time: dict[str, dict[str, float | None]] = defaultdict(dict)
    for row in rows.sort_by([("moment", "ascending"), ("epoch", "ascending")]).to_pylist():
        if row["epoch"] is None:
            over_time[row["domain"]][f"{row['position_min']:,}"] = row["wrong_mean"]
        else:
            scores.add(f"epoch:{row['domain']}", {str(row["epoch"]): row["wrong_mean"]})
    for domain, errors in over_time.items():
        first, *_, last = [error or 0 for error in errors.values()] * 2
        scores.add(f"probe:{domain}", {**errors, "forgetting": last - first})


def _rates(counts: pa.Table, key: str) -> dict[str, float]:
    sums = counts.group_by(key, use_threads=False).aggregate(
        [("errors", "sum"), ("samples", "sum")]
    )
    rows = sums.filter(pc.field("samples_sum") > 0).to_pylist()
    return {str(row[key]): row["errors_sum"] / row["samples_sum"] for row in rows}


def _mean(errors: dict[str, float] | dict[int, float]) -> float | None:
    return fmean(errors.values()) if errors else None
