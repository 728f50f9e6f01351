"""This module writes a report to the terminal, or as Markdown, LaTeX, CSV or HTML.

Every format escapes the names that users chose.
"""

import base64
import csv
import io
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from streamtta.results.metrics.groups import SeedGroup
from streamtta.results.report.tables import Cell, Table
from streamtta.results.text import escape_control_characters, escape_csv_formula, render_page

_CSV_COLUMNS = ("stream", "learner", "protocol", "table", "column", "value", "deviation", "n")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"±": r"$\pm$", "×": r"$\times$", "`": r"\textasciigrave{}", "-": "-{}"}
)
_LATEX_PREAMBLE = (
    r"\documentclass{article}",
    r"\usepackage[T1]{fontenc}",
    r"\usepackage{booktabs}",
    r"\usepackage[landscape,margin=2cm]{geometry}",
    r"\begin{document}",
)
# A table that is wider than this many characters is split.
_LATEX_WIDTH = 125
_HTML_WIDTH = 115


class CsvRow(NamedTuple):
    """This is one row of a CSV report. A field that is None is left empty."""

    table: str
    column: str
    value: float | str | None
    deviation: float | None = None
    n: int | None = None
    stream: str = ""
    learner: str = ""
    protocol: str = ""


@dataclass(frozen=True)
class Section:
    """A section holds the tables of one task, or tables that summarise several tasks."""

    title: str
    tables: list[Table]
    groups: list[SeedGroup] = field(default_factory=list)
    """An HTML report plots the errors of these learners."""


@dataclass(frozen=True)
class Report:
    sections: list[Section]
    csv_rows: list[CsvRow]
    warnings: list[str]


def print_report(console: Console, report: Report) -> None:
    for section in report.sections:
        console.rule(Text(_escape_for_terminal(console, section.title)))
        for table in section.tables:
            print_table(console, table)
    for warning in report.warnings:
        console.print(Text(_escape_for_terminal(console, warning), "yellow"))


def print_table(console: Console, table: Table) -> None:
    """Print a table, in several pieces if it is wider than the terminal."""
    escape = partial(_escape_for_terminal, console)
    rows = [[Cell(escape(text), bold) for text, bold in row] for row in table.rows]
    header = list(map(escape, table.header))
    escaped = Table(escape(table.title), header, rows, table.text_columns, escape(table.note))
    for piece in escaped.split(console.width):
        console.print(Text(f"\n{piece.title}", "bold"))
        grid = rich.table.Table(
            box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False
        )
        for number, name in enumerate(piece.header):
            is_text = number < piece.text_columns
            grid.add_column(Text(name), justify="left" if is_text else "right", overflow="fold")
        for row in piece.rows:
            grid.add_row(*(Text(cell.text, "bold" if cell.bold else "") for cell in row))
        if piece.rows:
            console.print(grid)
        if piece.note:
            console.print(Text(piece.note, "dim"))


def print_text(console: Console, text: str) -> None:
    """Print one line, which may be wrapped."""
    console.print(Text(_escape_for_terminal(console, text)))


def _escape_for_terminal(console: Console, text: str) -> str:
    """Escape control characters, and those that the terminal's encoding lacks."""
    encoded = escape_control_characters(text).encode(console.encoding, "backslashreplace")
    return encoded.decode(console.encoding)


def to_markdown(report: Report) -> str:
    def escape(text: str) -> str:
        text = escape_control_characters(text).strip()
        return re.sub(r"([\\`*_\[\]<>|&~#$]|:(?=/))", r"\\\1", text)

    def line(cells: list[Cell]) -> str:
        texts = (f"**{escape(text)}**" if bold else escape(text) for text, bold in cells)
        return f"| {' | '.join(texts)} |"

    blocks = [f"> {escape(warning)}" for warning in report.warnings]
    for section in report.sections:
        blocks.append(f"# {escape(section.title)}")
        for table in section.tables:
            blocks.append(f"## {escape(table.title)}")
            if table.rows:
                number_columns = len(table.header) - table.text_columns
                rule = "|---" * table.text_columns + "|--:" * number_columns + "|"
                header = line([Cell(name) for name in table.header])
                blocks.append("\n".join([header, rule, *map(line, table.rows)]))
            if table.note:
                blocks.append(escape(table.note).replace(r"\`source\`", "`source`"))
    return "\n\n".join(blocks) + "\n"


def to_latex(report: Report) -> str:
    """Return a whole LaTeX document. Its tables work in any document that loads booktabs."""
    lines = list(_LATEX_PREAMBLE)
    lines += [rf"\noindent {_escape_for_latex(warning)}\par" for warning in report.warnings]
    for section in report.sections:
        for table in section.tables:
            if table.rows:
                lines += [_latex_table(section.title, piece) for piece in table.split(_LATEX_WIDTH)]
        lines.append(r"\clearpage")
    return "\n".join([*lines, r"\end{document}", ""])


def _latex_table(section_title: str, table: Table) -> str:
    def line(cells: list[Cell]) -> str:
        # Without braces, LaTeX would read a leading [ or * as part of the line break before it.
        texts = [(f"{{{_escape_for_latex(text)}}}", bold) for text, bold in cells]
        return " & ".join(rf"\textbf{text}" if bold else text for text, bold in texts) + r" \\"

    caption = f"{section_title}: {table.title}. {table.note}".replace("?.", "?").strip()
    alignments = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    lines = ["", r"\begin{table}[!ht]", r"\centering\small"]
    lines += [rf"\caption{{{_escape_for_latex(caption)}}}\smallskip"]
    lines += [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule"]
    lines += [line([Cell(name) for name in table.header]), r"\midrule", *map(line, table.rows)]
    lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    return "\n".join(lines)


def _escape_for_latex(text: str) -> str:
    return escape_control_characters(text).translate(_LATEX_ESCAPES)


def to_csv(report: Report) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(_CSV_COLUMNS)
    warnings = [CsvRow("warning", "", text) for text in report.warnings]
    for row in report.csv_rows + warnings:
        cells = (getattr(row, column) for column in _CSV_COLUMNS)
        writer.writerow(
            escape_csv_formula(cell) if isinstance(cell, str) else cell for cell in cells
        )
    return buffer.getvalue()


def to_html(report: Report) -> str:
    """Return one self-contained page, with each task's plot of error over time."""
    # Matplotlib is slow to import.
    from streamtta.results.plots.plotting import draw_error_over_time

    def plot_as_base64(groups: list[SeedGroup]) -> str:
        buffer = io.BytesIO()
        draw_error_over_time(groups).savefig(buffer, format="svg")
        return base64.b64encode(buffer.getvalue()).decode()

    template = Path(__file__).with_name("report.html")
    return render_page(template, report=report, plot_as_base64=plot_as_base64, width=_HTML_WIDTH)
