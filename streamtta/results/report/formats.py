"""A report in each of its formats. Every one keeps users' names as text."""

import base64
import csv
import io
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from streamtta.results.metrics.evidence import Question
from streamtta.results.metrics.rankings import Standing
from streamtta.results.metrics.scores import Scores
from streamtta.results.report.tables import Cell, Table
from streamtta.results.report.verdicts import part_name, part_verdict
from streamtta.results.text import csv_cell, printable, render_page

_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"±": r"$\pm$", "×": r"$\times$", "`": r"\textasciigrave{}", "-": "-{}"}
)
_LATEX_WIDTH = 125
_HTML_WIDTH = 115


@dataclass(frozen=True)
class Section:
    """The learners of one stream and model. The section on all streams has only a table."""

    title: str
    scores: list[Scores]
    tables: list[Table]


@dataclass(frozen=True)
class Report:
    sections: list[Section]
    warnings: list[str]
    standings: list[Standing]
    question: Question


def print_table(console: Console, whole: Table) -> None:
    shown = partial(_printable, console)
    rows = [[Cell(shown(text), best) for text, best in row] for row in whole.rows]
    header = list(map(shown, whole.header))
    whole = Table(shown(whole.title), header, rows, whole.text_columns, shown(whole.note))
    for table in whole.split(console.width):
        console.print(Text(f"\n{table.title}", "bold"))
        grid = rich.table.Table(
            box=rich.box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), pad_edge=False
        )
        for number, name in enumerate(table.header):
            side = "left" if number < table.text_columns else "right"
            grid.add_column(Text(name), justify=side, overflow="fold")  # type: ignore[arg-type]
        for row in table.rows:
            grid.add_row(*(Text(cell.text, "bold" if cell.best else "") for cell in row))
        if table.rows:
            console.print(grid)
        if table.note:
            console.print(Text(table.note, "dim"))


def print_text(console: Console, text: str) -> None:
    """Print one line, which may be wrapped."""
    console.print(Text(_printable(console, text)))


def print_report(console: Console, report: Report) -> None:
    for section in report.sections:
        console.rule(Text(_printable(console, section.title)))
        for table in section.tables:
            print_table(console, table)
    for warning in report.warnings:
        console.print(Text(_printable(console, warning), "yellow"))


def _printable(console: Console, text: str) -> str:
    return printable(text).encode(console.encoding, "backslashreplace").decode(console.encoding)


def markdown(report: Report) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~#$]|:(?=/))", r"\\\1", printable(text).strip())

    def line(cells: list[Cell]) -> str:
        texts = (f"**{escaped(text)}**" if best else escaped(text) for text, best in cells)
        return f"| {' | '.join(texts)} |"

    blocks = [f"> {escaped(warning)}" for warning in report.warnings]
    for section in report.sections:
        blocks.append(f"# {escaped(section.title)}")
        for table in section.tables:
            rule = "|---" * table.text_columns + "|--:" * (len(table.header) - table.text_columns)
            lines = [line(list(map(Cell, table.header))), f"{rule}|", *map(line, table.rows)]
            blocks += [
                f"## {escaped(table.title)}",
                "\n".join(lines) * bool(table.rows),
                escaped(table.note).replace(r"\`source\`", "`source`"),
            ]
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex(report: Report) -> str:
    """A whole document, whose tables need only booktabs."""

    def escaped(text: str) -> str:
        return printable(text).translate(_LATEX)

    def line(cells: list[Cell]) -> str:
        # The braces keep a name that starts with [ or * from joining the line break before it.
        texts = ("\\textbf" * best + f"{{{escaped(text)}}}" for text, best in cells)
        return " & ".join(texts) + r" \\"

    lines = [r"\documentclass{article}", r"\usepackage[T1]{fontenc}", r"\usepackage{booktabs}"]
    lines += [r"\usepackage[landscape,margin=2cm]{geometry}", r"\begin{document}"]
    lines += [rf"\noindent {escaped(warning)}\par" for warning in report.warnings]
    for section in report.sections:
        for table in (
            part for whole in section.tables if whole.rows for part in whole.split(_LATEX_WIDTH)
        ):
            caption = f"{section.title}: {table.title}. {table.note}".replace("?.", "?").strip()
            columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
            lines += ["", r"\begin{table}[!ht]", r"\centering\small"]
            lines += [rf"\caption{{{escaped(caption)}}}\smallskip"]
            lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
            lines += [line(list(map(Cell, table.header))), r"\midrule", *map(line, table.rows)]
            lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
        lines.append(r"\clearpage")
    return "\n".join([*lines, r"\end{document}", ""])


def csv_text(report: Report) -> str:
    """Write one figure to a row, unrounded, with shares from 0 to 1."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for row in _csv_rows(report):
        writer.writerow(csv_cell(cell) if isinstance(cell, str) else cell for cell in row)
    return buffer.getvalue()


def _csv_rows(report: Report) -> Iterator[tuple[object, ...]]:
    yield "stream", "learner", "protocol", "table", "column", "value", "deviation", "n"
    for section in report.sections:
        for scores in section.scores:
            who = section.title, scores.group.name, ", ".join(scores.group.protocol)
            yield from ((*who, *row) for row in _learner_rows(scores, report.question))
    for learner in report.standings:
        for column, value in learner.summary.items():
            yield "", learner.name, "", "across", column, value, "", len(learner.on)
    for text in report.warnings:
        yield "", "", "", "warning", "", text, "", ""


def _learner_rows(scores: Scores, question: Question) -> Iterator[tuple[object, ...]]:
    for column, value in scores.verdict._asdict().items() if scores.verdict else ():
        yield "verdict", column, value, "", len(scores.group.runs)
    if scores.baseline:
        yield "verdict", "baseline", scores.baseline.name, "", ""
        yield "verdict", "metric", question.metric, "", ""
    for part in scores.hurt:
        yield "hurt", part_name(scores, part), part.gain and part.gain.value, "", ""
    for part in scores.parts_by(question.by):
        verdict = part_verdict(part)
        for figure, value in verdict._asdict().items() if verdict else ():
            yield f"by:{figure}", part_name(scores, part), value, "", ""
    for (table, column), values in scores.values.items():
        deviation = statistics.stdev(values) if len(values) > 1 else ""
        yield table, column, statistics.fmean(values), deviation, len(values)


def html(report: Report) -> str:
    from streamtta.results.plots.plotting import draw_errors

    def picture(section: Section) -> str:
        buffer = io.BytesIO()
        draw_errors([scores.group for scores in section.scores]).savefig(buffer, format="svg")
        return base64.b64encode(buffer.getvalue()).decode()

    template = Path(__file__).with_name("report.html")
    return render_page(template, report=report, picture=picture, width=_HTML_WIDTH)
