"""This module writes ASK.csv for a person to fill in, and reads it as a spreadsheet saves it."""

import codecs
import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from streamtta import errors
from streamtta.errors import InputError
from streamtta.files import atomic_write
from streamtta.packing.sheets import MISSING, read_sheet
from streamtta.results.asking.draws import Sample
from streamtta.results.text import csv_cell, printable
from streamtta.store.record import Record
from streamtta.stream.labels import UNKNOWN, numbers_of

COLUMNS = ("id", "key", "path", "label")
SKIPPED = -1

_SKIPS = MISSING | {"?", "-", "-1", "skip"}


class Row(NamedTuple):
    draw: str
    number: int
    """This is its place in the draw's order, from 0."""
    cells: dict[str, str]
    place: str = ""

    @property
    def label(self) -> str:
        return self.cells["label"].removeprefix("'")


def row_id(draw: str, number: int) -> str:
    return f"{draw}-{number + 1}"


def read_rows(path: Path) -> list[Row]:
    """Return the rows that have an id. Titles and notes are passed over."""
    sheet = read_sheet(path, "id")
    columns = {
        name.casefold() if name.casefold() in COLUMNS else name: cells
        for name, cells in sheet.columns.items()
    }
    if not {"id", "label"} <= columns.keys():
        raise InputError(f"{path} needs the columns `id` and `label`, as `ask` wrote them")
    rows = []
    for at, values in enumerate(zip(*columns.values(), strict=True)):
        cells = dict(zip(columns, values, strict=True))
        if found := re.fullmatch(r"'?([a-z]{5})-([1-9]\d*)", cells["id"].lower()):
            rows.append(Row(found[1], int(found[2]) - 1, cells, sheet.place(at)))
        elif cells["label"]:
            raise InputError(
                f"{sheet.place(at)} has a label, but {cells['id']!r} is no id that `ask` wrote; "
                "put the row's id back, or delete the row"
            )
    return rows


def check_rows(rows: list[Row], samples: dict[int, Sample]) -> None:
    """Stop if a row names the image of another id, as it does when only some columns were sorted.

    A name that belongs to no id is passed over, since spreadsheets turn some keys into dates.
    """
    for column in "path", "key":
        names = {n: _as_saved(getattr(sample, column)) for n, sample in samples.items()}
        owners = {name: number for number, name in names.items() if name}
        for row in rows:
            name = _as_saved(row.cells.get(column, ""))
            if name in owners and names.get(row.number, name) != name:
                raise InputError(
                    f"{row.place}: the {column} {row.cells[column]!r} belongs to "
                    f"{row_id(row.draw, owners[name])}, and not to {row_id(row.draw, row.number)}. "
                    "Were some columns sorted without the others? Undo that, or put each id back "
                    f"beside its {column}"
                )


def _as_saved(name: str) -> str:
    """Leave out what a spreadsheet may drop: spaces, our apostrophe, and the zeros of 000017."""
    name = printable(name).lstrip("'").strip()
    return (name.lstrip("0") or "0") if name.isdecimal() else name


def append_rows(path: Path, rows: list[dict[str, str]]) -> None:
    """Add rows below all that the file holds, with its own delimiter and order of columns."""
    earlier, buffer = path.read_bytes() if path.exists() else b"", io.StringIO()
    sheet = read_sheet(path, "id") if earlier else None
    header = sheet.header if sheet else COLUMNS
    writer = csv.writer(buffer, delimiter=(sheet and sheet.delimiter) or ",")
    if not earlier:
        writer.writerow(header)
    elif not earlier.endswith((b"\n", b"\r")):
        writer.writerow([])
    writer.writerows([csv_cell(row.get(name.casefold(), "")) for name in header] for row in rows)
    content = earlier + buffer.getvalue().encode()
    if not content.isascii():  # Excel needs the byte-order mark to read more than ASCII.
        content = codecs.BOM_UTF8 + content.removeprefix(codecs.BOM_UTF8)
    with atomic_write(path) as file:
        file.write(content)


def takes_numbers(names: tuple[str, ...]) -> bool:
    """Tell whether a label may be a number. With a class called `30`, that could mean either."""
    return not any(name.isdecimal() for name in names)


def label_in(row: Row, record: Record) -> int:
    """The model's number for a class, or `UNKNOWN`, or `SKIPPED`."""
    names, text = record.class_names or (), row.label
    if number := re.fullmatch(r"(\d+)([.,]0+)?", text):  # a spreadsheet may write 3 as 3.0
        text = text if text in names else number[1]
    if text and (named := numbers_of((text,), names)[0]) is not None:
        return named
    if text in _SKIPS or text.casefold() in _SKIPS:
        return SKIPPED
    strange = dict.fromkeys(("unknown", *map(str, record.data.get("unknown") or ())))
    if numbers_of((text,), tuple(strange))[0] is not None:
        return UNKNOWN
    if number and takes_numbers(names):
        if not names or int(text) < len(names):
            return int(text)
        problem = f"the classes are numbered from 0 to {len(names) - 1}, so {text} is none of them"
    elif names.count(text) > 1:
        problem = f"several classes are called {text!r}, so give its number"
    else:
        problem = (
            errors.unknown("class", text, names) if names else f"{text!r} is no class's number"
        )
    raise InputError(f"{row.place}: {problem} (`unknown` is for a class that the model lacks)")
