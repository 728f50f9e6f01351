"""Pack a log: a table of paths, with labels and times where they are known, and other columns."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamtta.errors import InputError, some, unknown
from streamtta.files import path_text, system_path
from streamtta.packing import headers
from streamtta.packing.items import Classes, Collection, Item, Numbering
from streamtta.packing.sheets import MISSING, Place, Sheet, read_sheet, whole_number
from streamtta.packing.times import Clock
from streamtta.shards.columns import KEY, column_named
from streamtta.shards.index import NO_LABEL, key_for
from streamtta.stream.labels import numbers_of
from streamtta.vision.decode import UnreadableImageError

log = logging.getLogger(__name__)


# MERGED log_labels.py: Read a log's labels as people type them: as names, as numbers, or not at ...


def read_labels(
    cells: list[str], numbering: Numbering, place: Place
) -> tuple[Classes | None, dict[str, int]]:
    """Return the classes, and the label that each distinct cell stands for."""
    rows = {cell: row for row, cell in reversed(list(enumerate(cells)))}
    listed = numbering.classes or ()
    labels = {cell: NO_LABEL for cell in rows if cell in MISSING and cell not in listed}
    numbers = {cell: number for cell in rows if (number := whole_number(cell)) is not None}
    labels |= {
        cell: NO_LABEL for cell, n in numbers.items() if n == NO_LABEL and cell not in listed
    }
    numbers = {cell: number for cell, number in numbers.items() if cell not in labels}
    if set(numbers) <= set(listed):  # Classes may be called by numbers, as speed limits are.
        numbers = {}
    numbering = numbering.for_numbers(numbers.values())
    labels |= {cell: numbering.label(n, place(rows[cell])) for cell, n in numbers.items()}
    if not (names := sorted(set(rows) - set(labels), key=rows.__getitem__)):
        return numbering.classes, labels
    if numbers and not listed:
        numbered = min(numbers, key=rows.__getitem__)
        raise InputError(
            f"{place(rows[names[0]])} has a name as its label, {names[0]!r}, and "
            f"{place(rows[numbered])} a number, {numbered}; say how they match with --classes"
        )
    if listed:
        found = zip(names, numbers_of(tuple(names), listed), strict=True)
        labels |= {name: label for name, label in found if label is not None}
        names = [name for name in names if name not in labels]
    classes, by_name = numbering.by_name(names, lambda name: place(rows[name]))
    if not listed:
        log.info(
            f"The labels name {some(list(map(repr, classes)))}. A model that names its classes is "
            "matched with them by name; for any other, list all its classes in order with --classes"
        )
    return listed or classes, labels | by_name


def is_name(cell: str, classes: Classes | None) -> bool:
    return cell in (classes or ()) or (cell not in MISSING and whole_number(cell) is None)


_TIME_OF_DAY = re.compile(r"\d\d?[:h]\d\d.*|\d\d? ?[AaPp].?[Mm].?")
_MIDNIGHT = re.compile(r"[ T]0?0:00(:00(\.0+)?)?$")


@dataclass(frozen=True)
class LogColumns:
    """The columns that the user named. Those left out are found by their usual names."""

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
    """Read these files as the parts of one log."""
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
    folders = [images or file.parent for file in files]
    roots = [path_text(os.path.abspath(folder)) for folder in folders]
    columns["path"] = names = _one_spelling_each(paths, [roots[part] for part in parts])
    _require_one_label_each(names, cells, labels, place)
    table = pa.table({name: _text(column) for name, column in columns.items() if name != "time"})
    order: Sequence[int] = range(len(paths))
    if any(times := _time_cells(columns)):
        table = table.add_column(1, "time", clock.read(times, place))
        order = _in_time_order(table["time"], starts, lambda row: f"{place(row)} ({paths[row]!r})")

    def items() -> Iterator[Item]:
        for row in order:
            path = paths[row].replace("\\", "/")
            file = folders[parts[row]] / system_path(path)
            read = partial(_read, file if path else None)
            shown = str(file) if path.isprintable() else repr(str(file))
            origin = f"{place(row)}: {shown}" if path else place(row)
            yield Item((), key_for(names[row]), labels[cells[row]], read, origin, row=row)

    domain = column_named(named.domain or "domain", table.column_names)
    if named.domain and domain in (None, "time"):
        raise InputError(unknown("column", named.domain, set(columns) - {"time"}))
    has_own_numbers = not any(is_name(cell, classes) for cell in labels)
    return Collection(classes, items(), has_own_numbers, table, domain)


def _with_our_names(sheet: Sheet, file: Path, named: LogColumns) -> Sheet:
    """Call the columns of paths, labels and times `path`, `label` and `time`."""
    columns = sheet.columns
    try:
        found = {
            "path": headers.path_column(columns, named.path),
            "label": headers.label_column(columns, named.label),
            "time": headers.time_column(columns, named.time),
        }
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    for role, name in found.items():
        if name and name.casefold() != role:
            log.info(f"{file}: each image's {role} is read from the column {name!r}")
    ours = {role: columns[name] for role, name in found.items() if name}
    columns = {name: cells for name, cells in columns.items() if name not in found.values()}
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
    """Return the times as text. A time of day takes its date from the column `date`."""
    cells = ["" if cell in MISSING else cell for cell in columns.get("time", [])]
    if not (cells and (dates := column_named("date", columns) or column_named("day", columns))):
        return cells
    return [
        f"{_MIDNIGHT.sub('', day)} {cell}".strip() if _TIME_OF_DAY.fullmatch(cell) else cell
        for day, cell in zip(columns[dates], cells, strict=True)
    ]


def _in_time_order(times: pa.ChunkedArray, starts: list[int], place: Place) -> list[int]:
    """Sort the rows by time. In a file that is in order, a row without one keeps its place."""
    moments = []
    for start, stop in pairwise(starts):
        own = times[start:stop].cast(pa.int64())
        known = own.drop_null().to_numpy()
        if own.null_count and (not len(known) or (np.diff(known) < 0).any()):
            raise InputError(
                f"{place(start + pc.index(own.is_null(), True).as_py())} has no time, and the rows "
                "around it do not tell when it came; give it one, or play all the rows in the "
                f"table's order with --time-column {headers.NO_COLUMN}"
            )
        moments.append(pc.fill_null_backward(pc.fill_null_forward(own)).to_numpy())
    return np.concatenate(moments).argsort(kind="stable").tolist()


def _one_spelling_each(paths: list[str], folders: list[str]) -> list[str]:
    """Respell the paths so that two are equal if, and only if, they name the same file.

    Reports tell by this column which rows show one image. Most logs need no change.
    """
    files = [
        normalize("NFC", os.path.normpath(os.path.join(folder, path.replace("\\", "/"))))
        for folder, path in zip(folders, paths, strict=True)
    ]
    spellings = dict(zip(reversed(files), reversed(paths), strict=True))
    if len(set(spellings.values())) < len(spellings):
        start = os.path.commonpath(set(folders))
        spellings = {file: os.path.relpath(file, start) for file in spellings}
    return [path and spellings[file] for path, file in zip(paths, files, strict=True)]


def _require_one_label_each(
    paths: list[str], cells: list[str], labels: dict[str, int], place: Place
) -> None:
    first_rows: dict[str, int] = {}
    for row, (path, cell) in enumerate(zip(paths, cells, strict=True)):
        if path and labels[cell] != NO_LABEL:
            other = cells[first := first_rows.setdefault(path, row)]
            if labels[other] != labels[cell]:
                raise InputError(
                    f"{place(first)} gives {path!r} the label {other!r}, and {place(row)} gives it "
                    f"{cell!r}; an image has one class, so correct one of them"
                )


def _read(file: Path | None) -> bytes:
    if file is None or "\0" in str(file):
        raise UnreadableImageError("the row has no path")
    if str(file).isascii():
        return file.read_bytes()
    # macOS writes `é` as two characters, and other systems as one.
    spellings = [file, *(Path(normalize(form, str(file))) for form in ("NFC", "NFD"))]
    return next(filter(Path.exists, spellings), file).read_bytes()
