"""Outcomes become rows, and rows become Parquet parts."""

import logging
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamtta.evaluate.grading import Outcome
from streamtta.runs.job import MODEL_OUTPUTS, Job
from streamtta.store.tables import SCHEMAS, SHARD, STEPS, UNKNOWN, PartWriter, is_wrong, log_column

log = logging.getLogger(__name__)

_ROWS_PER_PART = 50_000
_BYTES_PER_PART = 64 << 20
_READ_EVERY_SECONDS = 0.25


@dataclass
class Tally:
    """How far a run has come."""

    tasks: int = 0
    stepped: int = 0
    """Samples in steps, over all passes."""
    graded: int = 0
    errors: int = 0
    first_nonfinite: int | None = None
    """The first step with an output that was not finite."""
    rows: dict[str, int] = field(default_factory=dict)
    """Written to each table."""


class Recorder:
    def __init__(self, job: Job, tally: Tally) -> None:
        self.tally, self._job = tally, job
        self._recorded, self._rules = job.recorded, job.rules
        own_outputs = set(self._recorded).difference(MODEL_OUTPUTS)
        used = {
            "probes": job.scenario.probes or self._rules.epochs,
            "learned": own_outputs and self._rules.score == "frozen",
        }
        self._writers = {
            name: PartWriter(
                job.folder / name, schema if schema is STEPS else schema.append(SHARD), tally.tasks
            )
            for name, schema in SCHEMAS.items()
            if used.get(name, True)
        }
        self._first_task, self._read_at = tally.tasks, time.monotonic()
        self._unread: list[Outcome] = []
        self._unwritten: dict[str, list[pa.Table]] = defaultdict(list)
        self._rows = self._bytes = 0

    def add(self, outcome: Outcome) -> None:
        """Reading a tensor makes the host wait for a GPU, so it is done only now and then."""
        without_images = replace(outcome.loaded, images=outcome.loaded.images[:0].copy())
        self._unread.append(replace(outcome, loaded=without_images))
        self._rows += outcome.task.size
        if self._rows >= _ROWS_PER_PART or self._bytes >= _BYTES_PER_PART:
            self.flush()
        elif time.monotonic() - self._read_at > _READ_EVERY_SECONDS:
            self._read()

    def flush(self) -> None:
        self._read()
        for name, tables in self._unwritten.items():
            table = pa.concat_tables(tables, promote_options="default")
            self._writers[name].write(self._first_task, table)
            self.tally.rows[name] = self.tally.rows.get(name, 0) + len(table)
        self._first_task, self._rows, self._bytes = self.tally.tasks, 0, 0
        self._unwritten.clear()

    def _read(self) -> None:
        outcomes, self._unread = self._unread, []
        self._add_steps([outcome for outcome in outcomes if outcome.task.is_step])
        samples = [outcome for outcome in outcomes if outcome.labels]
        self._add_samples("predictions", [each for each in samples if each.task.graded])
        self._add_samples("probes", [each for each in samples if each.task.probed])
        if "learned" in self._writers:
            self._add_samples("learned", [each for each in samples if each.task.learns])
        self.tally.tasks += len(outcomes)
        self._read_at = time.monotonic()

    def _add_steps(self, outcomes: list[Outcome]) -> None:
        outputs, graded = self._job.sample_outputs, not self._rules.gather
        rows = [outcome.step_row(outputs, graded) for outcome in outcomes]
        names = dict.fromkeys(name for row in rows for name in row)
        extra = [(name, pa.float64()) for name in names if name not in STEPS.names]
        self._keep("steps", pa.Table.from_pylist(rows, pa.schema([*STEPS, *extra])))
        self.tally.stepped += sum(outcome.task.size for outcome in outcomes)
        broken = next((row["step"] for row in rows if row["nonfinite"]), None)
        if broken is not None and self.tally.first_nonfinite is None:
            self.tally.first_nonfinite = broken
            log.warning(
                f"{self._job}: outputs are not finite at step {broken}, and count as errors; "
                "lower its rate, or set `guard: true`"
            )

    def _add_samples(self, name: str, outcomes: list[Outcome]) -> None:
        if not outcomes:
            return
        schema = SCHEMAS[name]
        if SHARD.name in self._writers[name].columns:
            schema = schema.append(SHARD)
        if self._job.scenario.stream.unknown:
            schema = schema.append(UNKNOWN)
        columns: dict[str, list[Any]] = {column: [] for column in schema.names}
        for outcome in outcomes:
            for column, values in outcome.sample_columns().items():
                columns.get(column, []).extend(values)
        table = pa.table(columns, schema)
        for output in self._recorded:
            parts = [outcome.recorded(output) for outcome in outcomes]
            if kind := next((part.type for part in parts if part is not None), None):
                sizes = (len(outcome.labels) for outcome in outcomes)
                whole = [
                    pa.nulls(n, kind) if p is None else p for p, n in zip(parts, sizes, strict=True)
                ]
                table = table.append_column(output, pa.concat_arrays(whole))
        if name == "predictions" and outcomes[0].loaded.log is not None:
            table = self._with_log(table, pa.concat_tables(each.loaded.log for each in outcomes))
        self._keep(name, table)
        if name == "predictions":
            wrong = is_wrong(table)
            self.tally.graded += pc.count(wrong).as_py()
            self.tally.errors += pc.sum(wrong).as_py() or 0

    def _with_log(self, table: pa.Table, rows: pa.Table) -> pa.Table:
        taken = [*self._job.scenario.record, *self._job.swept]
        for name, column in zip(rows.column_names, rows.combine_chunks().columns, strict=True):
            if name != "label":  # ours is its number
                table = table.append_column(log_column(name, [*taken, *table.column_names]), column)
        return table

    def _keep(self, name: str, table: pa.Table) -> None:
        if len(table):
            self._unwritten[name].append(table)
            self._bytes += table.nbytes
