"""ASK.csv: written for a person to fill in, and read as their spreadsheet saves it."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from streamtta import errors
from streamtta.errors import InputError
from streamtta.files import atomic_write
from streamtta.packing.sheets import MISSING, read_sheet
from streamtta.results.store.record import Record
from streamtta.results.text import csv_cell
from streamtta.stream.labels import UNKNOWN, numbers_of

COLUMNS = ("id", "key", "path", "label")
SKIPPED = -1

_SKIPS = MISSING | {"?", "-", "-1", "skip"}


class Row(NamedTuple):
    draw: str
    number: int
    """In the draw's order, from 0."""
    cells: dict[str, str]
    place: str = ""

    @property
    def label(self) -> str:
        return self.cells["label"].removeprefix("'")


def row_id(draw: str, number: int) -> str:
    return f"{draw}-{number + 1}"


def read_rows(path: Path) -> list[Row]:
    """Only `id` and `label` count, since spreadsheets rewrite a key such as 000017."""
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


def write_rows(path: Path, rows: list[Row]) -> None:
    """Columns that the user added are kept."""
    names = list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row.cells)]))
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(map(csv_cell, names))
    writer.writerows([csv_cell(row.cells.get(name, "")) for name in names] for row in rows)
    text = buffer.getvalue()
    with atomic_write(path) as file:  # Excel needs the mark to read more than ASCII
        file.write(text.encode("ascii" if text.isascii() else "utf-8-sig"))


def takes_numbers(names: tuple[str, ...]) -> bool:
    """Not where a name is a number, as with speed limits: `30` could mean either."""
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
