"""This module lays out one task's scores as tables, with a row for each learner."""

import math
from collections.abc import Iterator
from dataclasses import replace

from streamtta.results.metrics.definitions import MAX_COLUMNS, MEAN_ERROR, METRICS, Key, column_name
from streamtta.results.metrics.frame import SeedSummary, TaskScores
from streamtta.results.metrics.groups import SeedGroup, shared_and_own_marks
from streamtta.results.report.tables import Cell, Table, empty_table

BOLD_NOTE = "Bold: the best, and all that cannot be told from it."

_LABEL_FREE = ("disagreement", "mean_confidence", "commonest_class_share")
_UNKNOWN_CLASSES = ("known_class_error", "auroc", "fpr95")
_OVERALL_ERRORS = (
    "mean_domain_error",
    "mean_sample_error",
    "mean_class_error",
    "worst_window_error",
    "calibration_error",
)
_COSTS = (
    "forward_passes",
    "backward_passes",
    "ms_per_sample",
    "ms_per_step",
    "relative_time",
    "peak_gb",
    "relative_memory",
    "trained_parameters",
)
_EVENTS = (
    "recovery_samples",
    "adapted_share",
    "chosen_share",
    "alarms",
    "nonfinite",
    "skipped_samples",
    "unlabelled_samples",
)
_PSEUDO_LABELS = ("clean_share", "clean_label_accuracy", "noisy_label_accuracy")
_MAX_PROBE_COLUMNS = 12


def error_table(scores: TaskScores) -> Table:
    """Return the table of errors by domain, with each learner's protocol and number of seeds."""
    title, range_notes = _title("domain_error"), _range_notes(scores.groups)
    graded = [group for group in scores.groups if scores.mean(group, MEAN_ERROR) is not None]
    if not graded:
        note = "No sample has a label, so none is graded."
        return empty_table(title, note).with_notes(*range_notes)
    table = _table(title, scores, [*scores.keys_of("domain_error"), MEAN_ERROR])
    table = replace(table, header=[*table.header[:-1], "mean"])
    table = table.with_notes("The mean is over domains.")
    shared_marks, own_marks = shared_and_own_marks(graded)
    if any(own_marks):
        table = table.with_column("protocol", own_marks)
    if any(len(group.runs) > 1 for group in graded):
        table = table.with_column("n", [str(len(group.runs)) for group in graded], is_text=False)
        table = table.with_notes("Mean ± standard deviation over n seeds.")
    if unlabelled := scores.mean(graded[0], Key("unlabelled_samples")):
        table = table.with_notes(
            f"Left out: {unlabelled:,.0f} samples in each run have no label.",
            "The labelled samples were not drawn at random, so the errors hold only for them.",
        )
    if unknown := scores.mean(graded[0], Key("unknown_samples")):
        table = table.with_notes(f"Left out: {unknown:,.0f} samples a run of unknown classes.")
    if shared_marks:
        table = table.with_notes(f"All: {', '.join(shared_marks)}.")
    return table.with_notes(*range_notes)


def detail_tables(scores: TaskScores, by: str | None) -> list[Table]:
    """Return the tables of the scores that are in neither the verdicts nor the error table."""

    def of_metrics(title: str, metrics: tuple[str, ...], note: str = "") -> Table:
        keys = [key for metric in metrics for key in scores.keys_of(metric)]
        return _table(title, scores, keys, note)

    def by_item(metric: str) -> Table:
        return _table(_title(metric, by=by), scores, scores.keys_of(metric))

    passes_note = "Passes are those of the network, for each sample learnt from."
    tables = [
        of_metrics(
            "Without labels, %",
            _LABEL_FREE,
            "Over all samples. None of these says which learner is right.",
        ),
        by_item("disagreement_by_value"),
        by_item("predicted_share"),
        of_metrics(
            "Unknown classes, %",
            _UNKNOWN_CLASSES,
            "By confidence. FPR95: the unknown samples that pass where 95% of the known ones do.",
        ),
        of_metrics("Error overall, %", _OVERALL_ERRORS),
        of_metrics("Cost", _COSTS, passes_note if scores.keys_of("forward_passes") else ""),
        of_metrics("Recovery and events", _EVENTS),
        of_metrics("Pseudo-labels, %", _PSEUDO_LABELS),
        *_probe_tables(scores),
        by_item("class_accuracy"),
    ]
    if len(scores.keys_of("segment_error")) != len(scores.keys_of("domain_error")):
        tables.append(by_item("segment_error"))
    return [_note_if_too_wide(table) for table in tables if table.rows]


def score_cells(scores: TaskScores, keys: list[Key]) -> dict[SeedGroup, list[Cell]]:
    """Return a cell for each key, for each learner that has any of these scores."""
    return {
        group: [_cell(scores, group, key, summary) for key, summary in zip(keys, row, strict=True)]
        for group, row in scores.pivot(keys).items()
    }


def _cell(scores: TaskScores, group: SeedGroup, key: Key, summary: SeedSummary | None) -> Cell:
    if summary is None:
        return Cell("-")
    metric = METRICS[key.metric]
    text = metric.show(summary.mean)
    if key.metric in _COSTS:  # A cost's deviation says more about the machine than the learner.
        return Cell(text)
    if summary.deviation is not None:
        text += f" ± {metric.show(summary.deviation)}"
    if summary.seeds < len(group.runs):
        text += f" ({summary.seeds} of {len(group.runs)})"
    return Cell(text, bold=group in scores.leaders.get(key, ()))


def _table(title: str, scores: TaskScores, keys: list[Key], note: str = "") -> Table:
    rows = [[Cell(group.name), *cells] for group, cells in score_cells(scores, keys).items()]
    table = Table(title, ["learner", *map(_heading, keys)], rows)
    if any(key in scores.leaders for key in keys):
        table = table.with_notes(BOLD_NOTE)
    return table.with_notes(note)


def _title(metric: str, **fields: str | None) -> str:
    return f"{METRICS[metric].caption.format(**fields)}, %"


def _heading(key: Key) -> str:
    unit = METRICS[key.metric].unit
    return f"{column_name(key)}, {unit}" if unit else column_name(key)


def _note_if_too_wide(table: Table) -> Table:
    columns = len(table.header) - 1
    if columns <= MAX_COLUMNS:
        return table
    return empty_table(table.title, f"Its {columns:,} columns are in a .csv report.")


def _probe_tables(scores: TaskScores) -> Iterator[Table]:
    """Yield a table of each domain's frozen error, by epoch or by the probe's position."""
    keys_by_table: dict[tuple[str, str | None], list[Key]] = {}
    for key in scores.keys_of("epoch_error", "probe_error"):
        keys_by_table.setdefault((key.metric, key.domain), []).append(key)
    for (metric, domain), keys in keys_by_table.items():
        keys.sort(key=lambda key: int(str(key.item)))
        stride = math.ceil(len(keys) / _MAX_PROBE_COLUMNS)
        shown = [*keys[:-1:stride], keys[-1]]
        if metric == "probe_error":
            shown.append(Key("forgetting", domain))
        yield _table(_title(metric, domain=domain), scores, shown)


def _range_notes(groups: list[SeedGroup]) -> list[str]:
    """Return a note on the last shard that was found for each open-ended range of shards."""
    notes = (
        f"The range {end.pattern} of domain {domain!r} ended at {end.last}, after "
        f"{end.shards:,} {'shard' if end.shards == 1 else 'shards'}."
        for group in groups
        for run in group.runs
        for domain, ends in run.record.range_ends.items()
        for end in ends
    )
    return list(dict.fromkeys(notes))
