"""Read the tables that people save: delimited text, workbooks and Parquet.

Logs, list files and the answers to `ask` all come through here, and every cell comes out as text.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import filetype
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from streamtta.errors import InputError
from streamtta.files import read_text, system_path
from streamtta.packing.headers import names_labels, names_paths
from streamtta.packing.parquet import open_parquet

Place = Callable[[int], str]
"""Says where a user finds the row with this number, as in `log.csv:7`."""
Rows = list[list[str]]

MISSING = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NaT", "NULL", "null"})
"""The ways in which tables write that there is no value."""
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

_DELIMITERS = "\t,;|"  # The tab is first, so that a table of one column may hold commas.
_TITLE_LINES = 20
_NUMBER = re.compile(r"[-+]?[0-9]{1,9}(?:(?!,000$)[.,][0-9]+)?(?:[Ee]\+0[0-9])?")
# Spreadsheets separate with commas or semicolons, add quotes, and write 3 as 3.0.
_LIST_LINE = re.compile(
    r"""(?: "(?P<quoted>(?:[^"]|"")+)" | (?P<path>.*?[^\s,;]) ) [\s,;]++
        "? (?P<label>-?[0-9]{1,9}) (?:\.0+)? "?""",
    re.VERBOSE,
)


class NoHeaderError(InputError):
    """No line near the top of a file names the column that was looked for."""


@dataclass(frozen=True)
class Sheet:
    columns: dict[str, list[str]]
    """The cells below the header, stripped. Empty rows and repeated headers are left out."""
    place: Place
    header: Sequence[str] = ()
    """The header's cells in the file's order, with `""` for a column that has no name."""
    delimiter: str | None = None
    """What separates the cells of a text file. It is None for a workbook and for Parquet."""


def read_sheet(file: Path, required: str, is_synonym: Callable[[str], bool] | None = None) -> Sheet:
    """Read the table whose header names the `required` column in any case, or else a synonym."""

    def rank(row: Sequence[str]) -> tuple[bool, int] | None:
        """Rank a row as the header. A title may name the column too, but has fewer cells."""
        names = [name for cell in row if (name := cell.strip().casefold())]
        is_exact = required.casefold() in names
        is_header = is_exact or (is_synonym and any(map(is_synonym, names)))
        return (is_exact, len(names)) if is_header else None

    if file.suffix.lower() == ".parquet":
        table = open_parquet(file).read()
        columns = _named(file, table.column_names, list(map(_as_text, table.columns)))
        return Sheet(columns, lambda row: f"{file}, row {row}", table.column_names)

    if file.suffix.lower() in WORKBOOK_SUFFIXES:
        worksheets = _worksheets(file)
        tops = {name: _best_header({name: rows}, rank) for name, rows in worksheets.items()}
        if headers := [found for found in tops.values() if found]:
            _require_one_worksheet(file, [name for name, _ in headers])
            name, titles = headers[0]
            return _sheet(file, enumerate(worksheets[name][titles:], titles + 1), None)
    else:
        text = _text_of(file)
        lines = text[:100_000].split("\n")[:_TITLE_LINES]
        splits = {each: [next(_reader([line], each)) for line in lines] for each in _DELIMITERS}
        if found := _best_header(splits, rank):
            delimiter, titles = found
            return _sheet(file, _text_rows(file, text, titles, delimiter), delimiter)
    raise NoHeaderError(f"{file} has no header with a column {required!r}")


def read_list(file: Path) -> Sheet:
    """Read a path and a class number from each row, as the columns `path` and `label`.

    A list needs no header, and a space may separate its cells. Each label is the text of an `int`.
    """
    try:
        sheet = read_sheet(file, "path", names_paths)
    except NoHeaderError:
        return _list_without_header(file)
    names = list(sheet.columns)
    if len(names) != 2 or not names_labels(names[1]):
        raise InputError(f"{file} is a log, since it holds more or other than paths and labels")
    paths, cells = sheet.columns.values()
    labels = list(map(whole_number, cells))
    if None in labels:
        row = labels.index(None)
        raise InputError(f"{sheet.place(row)}: expected a class number: {cells[row][:80]!r}")
    return Sheet({"path": paths, "label": list(map(str, labels))}, sheet.place, sheet.header)


def whole_number(cell: str) -> int | None:
    """Read a whole number. Spreadsheets write 3 as 3.0, 3,00 or 3E+00, but 3,000 is unclear."""
    number = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else 0.5
    return int(number) if number.is_integer() else None


def _list_without_header(file: Path) -> Sheet:
    if file.suffix.lower() in WORKBOOK_SUFFIXES:
        worksheets = _worksheets(file)
        _require_one_worksheet(file, list(worksheets))
        lines = ["\t".join(row) for rows in worksheets.values() for row in rows]
    else:
        lines = _text_of(file).split("\n")
    filled = {n: row for n, line in enumerate(lines, 1) if (row := line.strip().rstrip(",; \t"))}
    paths, labels, numbers = [], [], list[int]()
    for number, line in filled.items():
        words = line.split()
        if entry := _LIST_LINE.fullmatch(line):
            paths.append(entry["path"] or entry["quoted"].replace('""', '"'))
            labels.append(entry["label"])
            numbers.append(number)
        elif not (len(words) == 2 and names_paths(words[0]) and names_labels(words[1])):
            hint = "; a log needs a header with a column `path`, or another named by --image-column"
            raise InputError(
                f"{file}:{number}: expected a path and a class number: {line[:80]!r}"
                + hint * (not numbers)
            )
    return Sheet({"path": paths, "label": labels}, lambda row: f"{file}:{numbers[row]}")


def _best_header(
    readings: dict[str, Rows], rank: Callable[[Sequence[str]], tuple[bool, int] | None]
) -> tuple[str, int] | None:
    """Return the reading of a file that has the likeliest header, and the rows above that."""
    ranks = {
        (reading, number): ranked
        for reading, rows in readings.items()
        for number, row in enumerate(rows[:_TITLE_LINES])
        if (ranked := rank(row))
    }
    return max(ranks, key=ranks.__getitem__, default=None)


def _sheet(file: Path, rows: Iterator[tuple[int, list[str]]], delimiter: str | None) -> Sheet:
    """Make columns of numbered rows, of which the first is the header."""
    header = [name.strip() for name in next(rows)[1]]
    cells: Rows = [[] for _ in header]
    numbers = []
    for number, raw in rows:
        row = [cell.strip() for cell in raw] + [""] * (len(header) - len(raw))
        if delimiter:
            _check_quotes(row, len(header), delimiter, f"{file}:{number}")
        # Files that were joined repeat their header, and perhaps their byte-order mark.
        if any(row) and [row[0].lstrip('\ufeff"').rstrip('"'), *row[1:]] != header:
            numbers.append(number)
            for column, cell in zip(cells, row, strict=False):
                column.append(cell)
    columns = _named(file, header, cells)
    return Sheet(columns, lambda row: f"{file}:{numbers[row]}", header, delimiter)


def _named(file: Path, header: Sequence[str], columns: Rows) -> dict[str, list[str]]:
    named: dict[str, list[str]] = {}
    for number, (given, cells) in enumerate(zip(header, columns, strict=True), 1):
        name = given.strip() or f"column {number}"
        if name.casefold() in map(str.casefold, named):
            raise InputError(f"{file} has two columns called {name!r}; rename one")
        if given.strip() or any(cells):
            named[name] = cells
    return named


def _text_of(file: Path) -> str:
    """Read a text file, and name any other file for what it is."""
    try:
        if "\0" in (text := read_text(file)):
            line = text.count("\n", 0, text.index("\0")) + 1
            raise InputError(f"{file} is not UTF-8 text, or is damaged: line {line} holds a NUL")
    except InputError:
        if not (file.is_file() and (kind := filetype.guess(file))):
            raise
        family = kind.mime.partition("/")[0]
        what, advice = {
            "video": ("a video", "save its frames as images, and pack their folder"),
            "image": ("an image", "pack the folder that holds it"),
        }.get(family, ("a file of another kind", "a table is CSV text, a workbook or Parquet"))
        if f".{kind.extension}" in WORKBOOK_SUFFIXES:
            what, advice = "a workbook", f"end its name in .{kind.extension}"
        elif kind.extension in ("zip", "gz", "bz2", "xz", "zst", "7z", "rar"):
            what, advice = "an archive", "unpack it first"
        raise InputError(f"{file} is {what} ({kind.extension.upper()}); {advice}") from None
    return text


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _text_rows(
    file: Path, text: str, titles: int, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows below the titles, each with the number of the line on which it starts."""
    reader, line = _reader(islice(io.StringIO(text), titles, None), delimiter), titles + 1
    try:
        for row in reader:
            yield line, row
            line = titles + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}:{line}: {error}; is a quote left open?") from None


def _check_quotes(row: list[str], width: int, delimiter: str, place: str) -> None:
    if any(row[width:]):
        raise InputError(
            f"{place} has more cells than the header's {width}; put quotes around a cell that "
            f"holds {delimiter!r}"
        )
    # A note may have several lines. Lines that look like rows were swallowed by a stray quote.
    for cell in row:
        if "\n" in cell and any(
            line.count(delimiter) >= width - 1 for line in cell.split("\n")[1:]
        ):
            raise InputError(f"{place} opens a quote that takes in the next rows; close it")


def _worksheets(file: Path) -> dict[str, Rows]:
    """Read the visible worksheets that hold anything."""
    try:
        with open(system_path(str(file)), "rb") as content:
            book = CalamineWorkbook.from_filelike(content)
        shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        merged = file.suffix.lower() != ".ods"  # The library knows no merged cells in that format.
        worksheets = [book.get_sheet_by_name(name, load_merged_cells=merged) for name in shown]
        return {each.name: rows for each in worksheets if (rows := _rows_of(each))}
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except CalamineError as error:
        raise InputError(f"{file} is damaged, locked or no workbook: {error}") from None


def _rows_of(worksheet: CalamineSheet) -> Rows:
    rows = [list(map(_cell, row)) for row in worksheet.to_python(skip_empty_area=False)]
    # A cell that is merged over several rows holds for each of them.
    for (top, left), (bottom, _) in worksheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _require_one_worksheet(file: Path, names: list[str]) -> None:
    if len(names) > 1:
        raise InputError(
            f"{file} has a table on each of the worksheets {', '.join(map(repr, names))}; hide "
            "all but one, or save each as a file of its own"
        )


def _as_text(column: pa.ChunkedArray) -> list[str]:
    if pa.types.is_temporal(column.type) or pa.types.is_boolean(column.type):
        column = column.cast(pa.string())
    return list(map(_cell, column.to_pylist()))


def _cell(value: Any) -> str:
    if value is None or value != value:  # NaN differs from itself.
        return ""
    # Workbooks hold whole numbers as floats, and so does pandas when some are missing.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
