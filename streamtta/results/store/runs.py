"""A run's folder holds its record and its tables. This module finds and reads them."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from streamtta.errors import InputError
from streamtta.files import check_format
from streamtta.migrate.records import upgrade_record
from streamtta.results.store.record import FORMAT, Record
from streamtta.results.store.tables import SCHEMAS, open_table, parts_of


@dataclass(frozen=True)
class Run:
    folder: Path
    record: Record

    @property
    def finished(self) -> bool:
        """Whether its tables are whole and current."""
        return self.record.status == "finished" and not (self.record.outdated or self.damage)

    @cached_property
    def damage(self) -> str | None:
        """What a run that finished has lost since."""
        if self.record.status != "finished":
            return None
        try:
            return self.missing_rows(self.record.rows)
        except InputError:
            return "one of its Parquet files is unreadable"

    def missing_rows(self, expected: dict[str, int]) -> str | None:
        found = {table: self.count_rows(table) for table in SCHEMAS}
        for table, wanted in expected.items():
            if found[table] != wanted:
                return f"its {table}/ holds {found[table]:,} rows, where {wanted:,} were written"
        return None

    def count_rows(self, table: str) -> int:
        return sum(_open_part(path).metadata.num_rows for path in parts_of(self.folder / table))

    def parts(self, table: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """One part at a time. Of `columns`, those that the table lacks are left out."""
        for path in parts_of(self.folder / table):
            yield _open_part(path).read(columns)

    def table(self, name: str, columns: list[str] | None = None) -> pa.Table:
        if parts := list(self.parts(name, columns)):
            return pa.concat_tables(parts, promote_options="default")
        empty = SCHEMAS[name].empty_table()
        return empty.select([name for name in empty.column_names if name in (columns or [name])])


def _open_part(path: Path) -> pq.ParquetFile:
    try:
        return open_table(path)
    except (pa.ArrowInvalid, OSError):
        raise InputError(f"{path} is damaged; copy it again, or `run` with --redo") from None


def read_run(folder: Path) -> Run | None:
    path = folder / "run.json"
    try:
        content = upgrade_record(json.loads(path.read_bytes()), folder)
        check_format(path, content["format"], FORMAT)
        return Run(folder, Record.model_validate(content))
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; copy it again, or `run` with --redo") from None


def find_runs(out: Path) -> list[Run]:
    runs = filter(None, (read_run(path.parent) for path in out.glob("*/seed-*/run.json")))
    return sorted(runs, key=lambda run: (run.record.place, run.record.learner, run.record.seed))


def require_runs(out: Path) -> list[Run]:
    if not (runs := find_runs(out)):
        raise InputError(f"{out} holds no runs; give the folder that `streamtta run` wrote to")
    return runs
