"""The Parquet tables: their columns, and folders of parts that are readable at every moment."""

import os
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamtta.files import atomic_write

NO_PREDICTION = -1
"""Stands for an output that was not finite, and equals no label."""

PREDICTIONS = pa.schema(
    {
        "position": pa.int64(),
        "step": pa.int64(),
        "segment": pa.int32(),
        "domain": pa.string(),
        "key": pa.string(),
        "label": pa.int32(),
        "prediction": pa.int32(),
        "confidence": pa.float32(),
    }
)
PROBES = PREDICTIONS.append(pa.field("epoch", pa.int32()))
STEPS = pa.schema(
    {
        "step": pa.int64(),
        "seconds": pa.float64(),
        "segment": pa.int32(),
        "segment_name": pa.string(),
        "position": pa.int64(),
        "samples": pa.int32(),
        "skipped": pa.int32(),
        "nonfinite": pa.int32(),
        "adapted": pa.bool_(),
        "reset": pa.bool_(),
        "alarm": pa.bool_(),
    }
)
"""A learner's diagnostics follow these, as float64."""
LEARNED = pa.schema([field for field in PROBES if field.name not in ("prediction", "confidence")])
"""Samples that were learnt from and not graded. The learner's recorded outputs follow."""
SCHEMAS = {"predictions": PREDICTIONS, "steps": STEPS, "probes": PROBES, "learned": LEARNED}
SHARD = pa.field("shard", pa.string())
"""This follows the columns of a table of samples. A resumed table that lacks it stays so."""
UNKNOWN = pa.field("unknown", pa.bool_())
"""It comes next where the stream declares unknown classes. Those rows have no label."""
_OURS = (*PROBES.names, SHARD.name, UNKNOWN.name, "learner", "seed", "logits", "features")


def log_column(name: str, taken: Iterable[str] = ()) -> str:
    """What the predictions call a log's column. Some readers ignore case, so this does too."""
    ours = {each.casefold() for each in (*_OURS, *taken)}
    while name.casefold() in ours:
        name = f"log.{name}"
    return name


def is_wrong(rows: pa.Table) -> pa.ChunkedArray:
    """For each row of predictions or probes. Every error that streamtta reports starts here."""
    return pc.not_equal(rows["label"], rows["prediction"])


def write_table(path: Path, table: pa.Table) -> None:
    with atomic_write(path) as file:
        pq.write_table(table, file, compression="zstd")


def open_table(path: Path) -> pq.ParquetFile:
    """By its name's bytes, since Arrow refuses a name that the locale could not decode."""
    return pq.ParquetFile(pa.OSFile(os.fsencode(path)))


def parts_of(folder: Path) -> list[Path]:
    return sorted(folder.glob("part-*.parquet"))


class PartWriter:
    """Parts are numbered by the first task that they hold, so a resumed run can drop the newer."""

    def __init__(self, folder: Path, schema: pa.Schema, first_task: int) -> None:
        self._folder = folder
        if first_task == 0 or not self._path(0).exists():  # readers refuse an empty folder
            write_table(self._path(0), schema.empty_table())
        for part in parts_of(folder):
            if part >= self._path(max(first_task, 1)):
                part.unlink()
        # The first part is widened last, so after a kill it tells what is still to be done.
        self._schema = open_table(self._path(0)).schema_arrow

    @property
    def columns(self) -> list[str]:
        return self._schema.names

    def write(self, first_task: int, table: pa.Table) -> None:
        if new := [field for field in table.schema if field.name not in self._schema.names]:
            self._schema = pa.schema([*self._schema, *new])
            for part in reversed(parts_of(self._folder)):  # readers want one schema in all parts
                write_table(part, self._conformed(open_table(part).read()))
        write_table(self._path(first_task), self._conformed(table))

    def _conformed(self, table: pa.Table) -> pa.Table:
        columns = [
            table[field.name]
            if field.name in table.column_names
            else pa.nulls(len(table), field.type)
            for field in self._schema
        ]
        return pa.table(columns, schema=self._schema)

    def _path(self, first_task: int) -> Path:
        return self._folder / f"part-{first_task:012}.parquet"
