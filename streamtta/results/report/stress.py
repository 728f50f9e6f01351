"""A stress test as `stress.parquet`, as tables, and as a sentence on each learner."""

import json
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from rich.console import Console

from streamtta.errors import some
from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.stress import ALPHA, Outcome, Skip, in_order
from streamtta.results.report.formats import print_table, print_text
from streamtta.results.report.tables import Cell, Table
from streamtta.store.folder import read_run

FORMAT = 1

_SCHEMA = pa.schema(
    {"learner": pa.string(), "stress": pa.string(), "level": pa.int64()}
    | dict.fromkeys(("gain", "low", "high"), pa.float64())
    | dict.fromkeys(("verdict", "condition"), pa.string())
)
_MARKS = {"helps": "", "hurts": "hurts ", "unclear": "? "}


class BreakRow(NamedTuple):
    outcome: Outcome
    path: Path | None

    @property
    def is_confirmed(self) -> bool:
        return self.outcome.verdict.verdict == "hurts"


def stored_stress(outcomes: list[Outcome], skips: list[Skip]) -> pa.Table:
    about = {"format": FORMAT, "confidence": 1 - ALPHA, "skipped": [s._asdict() for s in skips]}
    rows = [each._asdict() | each.verdict._asdict() for each in outcomes]
    return pa.Table.from_pylist(rows, _SCHEMA.with_metadata({"streamtta": json.dumps(about)}))


def print_stress(
    console: Console,
    folder: Path,
    learners: list[str],
    outcomes: list[Outcome],
    skips: list[Skip],
    breaks: list[BreakRow] | None,
) -> None:
    if outcomes:
        print_table(console, _gain_table(learners, outcomes))
    if breaks is not None:
        print_table(console, _break_table(breaks))
    paragraphs = [
        _skipped(learners, [skip for skip in skips if not skip.failed]),
        _version_marks(folder),
        [f"stress.parquet{' and stress.png are' if outcomes else ' is'} in {folder}."],
        *([sentence(learner, outcomes, skips, breaks or [])] for learner in learners),
    ]
    for lines in filter(None, paragraphs):
        for line in "", *lines:
            print_text(console, line)


def sentence(
    learner: str, outcomes: list[Outcome], skips: list[Skip], breaks: list[BreakRow]
) -> str:
    own = [each for each in outcomes if each.learner == learner]
    helps, hurts, unclear = (
        [each for each in own if each.verdict.verdict == verdict]
        for verdict in ("helps", "hurts", "unclear")
    )
    # The search may have confirmed a loss that the first look left open, or did not reach.
    found = [row.outcome for row in breaks if row.outcome.learner == learner and row.is_confirmed]
    hurts += [new for new in found if all(new.condition != old.condition for old in hurts)]
    settled = {each.condition for each in hurts}
    helps, unclear = ([e for e in each if e.condition not in settled] for each in (helps, unclear))

    # Levels go from mild to harsh, so the last of each stress stands for the others.
    harshest = list({each.stress: each.condition for each in helps}.values())
    hurts.sort(key=lambda each: each.verdict.gain)
    losses = [f"{each.condition} ({100 * each.verdict.gain:+.1f})" for each in hurts]
    parts = [
        f"{learner} helps with {_listed(harshest)}."
        if helps
        else f"{learner} nowhere clearly helps.",
        f"It hurts with {_listed(losses)}." if hurts else "It nowhere clearly hurts.",
    ]
    if unclear:
        worst = min(unclear, key=lambda each: each.verdict.low)
        count = f"{len(unclear)} conditions are" if len(unclear) > 1 else "One condition is"
        parts.append(
            f"{count} unclear: with {worst.condition}, it may lose up to "
            f"{-100 * worst.verdict.low:.1f} points."
        )
    failures = [skip.reason for skip in skips if skip.failed and skip.learner == learner]
    parts += [f"{some(failures, 3)}.".capitalize()] * bool(failures)
    return " ".join(parts if own else [f"{learner} has no results.", *parts[2:]])


def _gain_table(learners: list[str], outcomes: list[Outcome]) -> Table:
    rows: dict[str, dict[str, Cell]] = {}
    for each in in_order(outcomes):
        verdict, gain, *_ = each.verdict
        cell = Cell(f"{_MARKS[verdict]}{100 * gain:+5.1f}", best=verdict == "hurts")
        rows.setdefault(each.condition, {})[each.learner] = cell
    cells = [[Cell(name), *(row.get(n, Cell("-")) for n in learners)] for name, row in rows.items()]
    note = f"Points of error saved. ?: the {1 - ALPHA:.0%} interval holds 0; raise --samples."
    return Table("Gain over the source", ["with", *learners], cells, note=note)


def _break_table(breaks: list[BreakRow]) -> Table:
    rows = [
        [
            Cell(row.outcome.learner),
            Cell(row.outcome.condition),
            Cell(row.path.name if row.path else "-"),
            Cell(f"{'' if row.is_confirmed else '? '}{100 * row.outcome.verdict.gain:+.1f}"),
        ]
        for row in breaks
    ]
    table = Table("Breaking points", ["learner", "loses with", "in breaks/", "gain"], rows, 3)
    return table.with_notes(
        "A break is the mildest level whose loss a fresh seed confirmed."
        if any(row.is_confirmed for row in breaks)
        else "None was found.",
        "?: it lost on the fresh seed too, but chance could explain that, so it is no break."
        * any(not row.is_confirmed for row in breaks),
        "At a break without a file, the learner loses from there on, but early gains outweigh that."
        * any(row.is_confirmed and row.path is None for row in breaks),
    )


def _skipped(learners: list[str], skips: list[Skip]) -> list[str]:
    reasons: dict[tuple[str, str], list[str]] = {}
    for skip in skips:
        reasons.setdefault((skip.stress, skip.reason), []).append(skip.learner)
    return [
        f"Skipped {stress}{f' for {some(names)}' * (names != learners)}: {reason}."
        for (stress, reason), names in reasons.items()
    ]


def _version_marks(folder: Path) -> list[str]:
    """Name the learners whose stored runs today's code would not repeat."""
    runs = filter(None, (read_run(path.parent) for path in sorted(folder.rglob("run.json"))))
    marked = ((Group("", [run]).learner, run.record.version_mark) for run in runs)
    return [f"Some runs of {name}: {mark}." for name, mark in dict.fromkeys(marked) if mark]


def _listed(items: list[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]
