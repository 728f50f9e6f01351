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

import jinja2
import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from streamtta.results.metrics.across import Standing
from streamtta.results.metrics.evidence import Question
from streamtta.results.metrics.scores import Scores
from streamtta.results.metrics.verdict import judge
from streamtta.results.report.table import Cell, Table
from streamtta.results.report.verdicts import part_name
from streamtta.results.text import escape_csv_formula, spelt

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
    console.print(Text(_printable(console, text)))


def print_report(console: Console, report: Report) -> None:
    for section in report.sections:
        console.rule(Text(_printable(console, section.title)))
        for table in section.tables:
            print_table(console, table)
    for warning in report.warnings:
        console.print(Text(_printable(console, warning), "yellow"))


def _printable(console: Console, text: str) -> str:
    """What the terminal's encoding lacks is spelt in ASCII."""
    return spelt(text, lambda character: bool(character.encode(console.encoding, "ignore")))


def markdown(report: Report) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~#$]|:(?=/))", r"\\\1", " ".join(text.split()))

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

    def line(cells: list[Cell]) -> str:
        # The braces keep a name that starts with [ or * from joining the line break before it.
        texts = ("\\textbf" * best + f"{{{text.translate(_LATEX)}}}" for text, best in cells)
        return " & ".join(texts) + r" \\"

    lines = [r"\documentclass{article}", r"\usepackage[T1]{fontenc}", r"\usepackage{booktabs}"]
    lines += [r"\usepackage[landscape,margin=2cm]{geometry}", r"\begin{document}"]
    lines += [rf"\noindent {warning.translate(_LATEX)}\par" for warning in report.warnings]
    for section in report.sections:
        for table in (
            part for whole in section.tables if whole.rows for part in whole.split(_LATEX_WIDTH)
        ):
            caption = f"{section.title}: {table.title}. {table.note}".replace("?.", "?").strip()
            columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
            lines += ["", r"\begin{table}[!ht]", r"\centering\small"]
            lines += [rf"\caption{{{caption.translate(_LATEX)}}}\smallskip"]
            lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
            lines += [line(list(map(Cell, table.header))), r"\midrule", *map(line, table.rows)]
            lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}"]
        lines.append(r"\clearpage")
    return "\n".join([*lines, r"\end{document}", ""])


def csv_text(report: Report) -> str:
    """One figure to a row, unrounded, with shares from 0 to 1."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(["stream", "learner", "protocol", "table", "column", "value", "deviation", "n"])
    for section in report.sections:
        for scores in section.scores:
            marks = ", ".join(scores.group.protocol)
            who = [
                escape_csv_formula(section.title),
                escape_csv_formula(scores.group.name),
                escape_csv_formula(marks),
            ]
            for column, value in scores.verdict._asdict().items() if scores.verdict else ():
                writer.writerow([*who, "verdict", column, value, "", len(scores.group.runs)])
            if scores.baseline:
                writer.writerow(
                    [*who, "verdict", "baseline", escape_csv_formula(scores.baseline.name), "", ""]
                )
                writer.writerow([*who, "verdict", "metric", report.question.metric, "", ""])
            writer.writerows([*who, *row, "", ""] for row in _parts(scores, report.question.by))
            for (table, column), values in scores.values.items():
                deviation = statistics.stdev(values) if len(values) > 1 else ""
                figures = [statistics.fmean(values), deviation, len(values)]
                writer.writerow([*who, table, escape_csv_formula(column), *figures])
    for learner in report.standings:
        for column, value in learner.summary.items():
            writer.writerow(
                [
                    "",
                    escape_csv_formula(learner.name),
                    "",
                    "across",
                    column,
                    value,
                    "",
                    len(learner.on),
                ]
            )
    writer.writerows(
        ["", "", "", "warning", "", escape_csv_formula(text), "", ""] for text in report.warnings
    )
    return buffer.getvalue()


def _parts(scores: Scores, by: str | None) -> Iterator[tuple[str, str, object]]:
    for part in scores.hurt:
        yield "hurt", escape_csv_formula(part_name(scores, part)), part.gain and part.gain.value
    for part in scores.parts_by(by):
        for figure, value in judge(part.gain)._asdict().items() if part.gain else ():
            yield f"by:{figure}", escape_csv_formula(part_name(scores, part)), value


def html(report: Report) -> str:
    from streamtta.results.plots.plotting import draw_errors

    def picture(section: Section) -> str:
        buffer = io.BytesIO()
        draw_errors([scores.group for scores in section.scores]).savefig(buffer, format="svg")
        return base64.b64encode(buffer.getvalue()).decode()

    page = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return jinja2.Template(page, autoescape=True).render(
        report=report, picture=picture, width=_HTML_WIDTH
    )
