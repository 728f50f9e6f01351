"""Logs: tables of paths, with labels and times where they are known, and any other columns."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamtta.errors import InputError, unknown
from streamtta.files import system_path
from streamtta.packing import headers
from streamtta.packing.items import Collection, Item
from streamtta.packing.log_labels import is_name, read_labels
from streamtta.packing.numbering import Numbering
from streamtta.packing.sheets import MISSING, Place, Sheet, read_sheet
from streamtta.packing.times import Clock
from streamtta.shards.columns import KEY, column_named
from streamtta.shards.members import key_for
from streamtta.vision.decode import UnreadableImageError

log = logging.getLogger(__name__)

_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")


@dataclass(frozen=True)
class LogColumns:
    """Those left out go by these names, in any case."""

    path: str | None = None
    label: str | None = None
    time: str | None = None
    domain: str | None = None


def from_logs(
    files: Sequence[Path],
    numbering: Numbering,
    named: LogColumns,
    clock: Clock,
    images: Path | None,
) -> Collection:
    """The files are parts of one log."""
    sheets = [
        _with_our_names(read_sheet(file, named.path or "path", headers.names_paths), file, named)
        for file in files
    ]
    sizes = [len(sheet.columns["path"]) for sheet in sheets]
    starts, parts = np.cumsum([0, *sizes]).tolist(), np.repeat(range(len(files)), sizes).tolist()
    columns = _joined(sheets)

    def place(row: int) -> str:
        return sheets[parts[row]].place(row - starts[parts[row]])

    paths, cells = columns["path"], columns.get("label") or [""] * len(parts)
    classes, labels = read_labels(cells, numbering, place)
    table = pa.table({name: _text(column) for name, column in columns.items() if name != "time"})
    order: Sequence[int] = range(len(paths))
    if any(times := _time_cells(columns)):
        table = table.add_column(1, "time", clock.read(times, place))
        order = _in_time_order(table["time"], place)

    def items() -> Iterator[Item]:
        folders = [images or file.parent for file in files]
        for row in order:
            path = paths[row].replace("\\", "/")
            file = folders[parts[row]] / system_path(path)
            read = partial(_read, file if path else None)
            origin = f"{place(row)}: {file}" if path else place(row)
            yield Item((), key_for(path), labels[cells[row]], read, origin, row=row)

    domain = column_named(named.domain or "domain", table.column_names)
    if named.domain and domain in (None, "time"):
        raise InputError(unknown("column", named.domain, set(columns) - {"time"}))
    has_own_numbers = not any(is_name(cell, classes) for cell in labels)
    return Collection(classes, items(), has_own_numbers, table, domain)


def _with_our_names(sheet: Sheet, file: Path, named: LogColumns) -> Sheet:
    columns = dict(sheet.columns)
    try:
        found = {
            "path": headers.path_column(columns, named.path),
            "label": headers.label_column(columns, named.label),
            "time": headers.time_column(columns, named.time),
        }
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    ours = {role: columns.pop(name) for role, name in found.items() if name}
    for name, cells in columns.items():
        ours[f"log.{name}" if name.casefold() in ("path", "label", "time", KEY) else name] = cells
    return Sheet(ours, sheet.place)


def _joined(sheets: Sequence[Sheet]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for name in (name for sheet in sheets for name in sheet.columns):
        columns.setdefault(column_named(name, columns) or name, [])
    for sheet in sheets:
        for name, cells in columns.items():
            own = column_named(name, sheet.columns)
            cells += sheet.columns[own] if own else [""] * len(sheet.columns["path"])
    return columns


def _text(cells: list[str]) -> pa.Array:
    return pa.array([cell or None for cell in cells], pa.string())


def _time_cells(columns: dict[str, list[str]]) -> list[str]:
    """A time of day takes its date from the column `date`."""
    cells = ["" if cell in MISSING else cell for cell in columns.get("time", [])]
    if not (cells and (dates := column_named("date", columns))):
        return cells
    pairs = zip(columns[dates], cells, strict=True)
    return [f"{day} {cell}".strip() if _TIME_OF_DAY.match(cell) else cell for day, cell in pairs]


def _in_time_order(times: pa.ChunkedArray, place: Place) -> list[int]:
    if times.null_count:
        log.warning(
            f"{times.null_count:,} rows have no time, such as "
            f"{place(pc.index(times.is_null(), True).as_py())}; each plays after the row above it"
        )
    moments = pc.fill_null_forward(times.cast(pa.int64())).fill_null(-(2**63))
    return moments.to_numpy().argsort(kind="stable").tolist()


def _read(file: Path | None) -> bytes:
    if file is None or "\0" in str(file):
        raise UnreadableImageError("the row has no path")
    if str(file).isascii():
        return file.read_bytes()
    # macOS writes `é` as two characters, and other systems as one.
    spellings = [file, *(Path(normalize(form, str(file))) for form in ("NFC", "NFD"))]
    return next(filter(Path.exists, spellings), file).read_bytes()
