"""The tables of verdicts: on the whole stream, on what is hurt, and by a column."""

from collections.abc import Iterable

import pyarrow as pa

from streamtta.errors import some
from streamtta.results.metrics.columns import CLASS
from streamtta.results.metrics.evidence import Finding, Part, Question
from streamtta.results.metrics.groups import shared_and_own_marks
from streamtta.results.metrics.intervals import Verdict, judge
from streamtta.results.metrics.scores import MEAN, Scores, class_name
from streamtta.results.report.tables import Cell, Table, cell

_MAX_HURT = 10
_SCHEMA = pa.schema(
    dict.fromkeys(("learner", "verdict"), pa.string())
    | dict.fromkeys(("gain", "low", "high"), pa.float64())
    | dict.fromkeys(("metric", "baseline", "labels"), pa.string())
    | {"hurt": pa.list_(pa.string()), "answers": pa.int64(), "more_labels": pa.int64()}
)


def stored_verdicts(tasks: Iterable[list[Scores]], question: Question) -> pa.Table:
    """As in `verdicts.parquet`."""
    rows = [
        {"learner": each.group.name, **each.verdict._asdict(), "baseline": each.baseline.name}
        | {"metric": question.metric, "labels": "drawn" if question.labels else "stream"}
        | {"hurt": [part_name(each, part) for part in each.hurt]}
        | {"answers": each.finding.answers, "more_labels": each.finding.wanted}
        for scores in tasks
        for each in scores
        if each.verdict and each.baseline and each.finding
    ]
    return pa.Table.from_pylist(rows, _SCHEMA)


def verdict_tables(scores: list[Scores], baseline: str | None, question: Question) -> list[Table]:
    tables = _hurt_table(scores), _by_table(scores, question)
    return [_verdict_table(scores, baseline, question), *(each for each in tables if each.rows)]


def part_name(scores: Scores, part: Part) -> str:
    return f"{_heading(part.column)} {_value(scores, part)}"


def part_verdict(part: Part) -> Verdict | None:
    verdict = judge(part.gain) if part.gain else None
    return verdict._replace(verdict="unclear") if verdict and part.is_traded else verdict


def _verdict_table(scores: list[Scores], baseline: str | None, question: Question) -> Table:
    title = f"Does a learner beat {baseline}?" if baseline else "Does adapting help?"
    if not (judged := [each for each in scores if each.verdict]):
        note = f"A verdict needs a `{baseline or 'source'}` run and another learner's, "
        note += "with the same seed" + ", that the labels were drawn for" * bool(question.labels)
        if not (question.labels or any(MEAN in each.values for each in scores)):
            note = "A verdict needs labels. The command ask draws the few that are worth giving"
        return Table(title, ["learner"], [], note=f"{note}.")
    keys = [("metric", "hurts in"), ("metric", "collapse at")]
    keys = [key for key in keys if any(key in each.values for each in judged)]
    keys *= not question.labels  # these come from the stream's own labels
    rows = [
        [Cell(each.group.name), *_cells(each.verdict), *(cell(each, key) for key in keys)]
        + (_label_cells(each.verdict, each.finding) if question.labels else [])
        for each in judged
        if each.verdict and each.finding
    ]
    header = ["learner", "verdict", "gain", "95% interval", *(name for _, name in keys)]
    table = Table(title, header + ["labels", "more labels"] * bool(question.labels), rows, 2)
    if any(each.hurt for each in judged):
        names = [[part_name(each, part) for part in each.hurt] for each in judged]
        table = table.with_column("clearly hurts", [some(own, 2) for own in names])
    if len(set(baselines := [each.baseline.name for each in judged if each.baseline])) > 1:
        table = table.with_column("baseline", baselines)
    # An offline learner that "helps" has had more than the others.
    marks = shared_and_own_marks([each.group for each in scores])[1]
    if any(protocols := [own for each, own in zip(scores, marks, strict=True) if each.verdict]):
        table = table.with_column("protocol", protocols)
    error = "error, as the mean over classes," if question.metric == "balanced" else "error"
    return table.with_notes(
        f"Gain: points of {error} saved over {baseline or 'the source'}, on the same samples.",
        "Hurts in: % of the stream." * bool(keys),
        "Collapse at: a position." * (len(keys) > 1),
        *(_drawn_notes(judged) if question.labels else _stream_notes(judged)),
    )


def _stream_notes(judged: list[Scores]) -> list[str]:
    seeds = [len(each.values["metric", "hurts in"]) for each in judged]
    unlabelled = judged[0].mean(("metric", "unlabelled")) or 0
    return [
        "With several seeds, the interval is for the mean over seeds." * (max(seeds) > 1),
        "With one seed, the interval is for that run on its own domains: "
        "another seed may go otherwise." * (min(seeds) == 1),
        "This covers only the samples that came with a label. They were not drawn at random, so "
        f"it says nothing of the other {unlabelled:,.0f}. The command ask draws labels that speak "
        "for all." * bool(unlabelled),
    ]


def _drawn_notes(judged: list[Scores]) -> list[str]:
    unclear = any(each.verdict and each.verdict.verdict == "unclear" for each in judged)
    skipped = max((each.finding.skipped for each in judged if each.finding), key=len, default=())
    return [
        "It is estimated from the drawn labels, for these runs on the whole stream.",
        f"Skipped rows: {len(skipped):,} ({some(skipped)}). The interval allows for any label "
        "there, so labelling them narrows it." * bool(skipped),
        "More labels: about how many would settle it, if the gain is as estimated." * unclear,
    ]


def _label_cells(verdict: Verdict, finding: Finding) -> list[Cell]:
    more = f"{finding.left:,} may not do" if finding.left else "none would help"
    more = f"{finding.wanted:,}" if finding.wanted else more
    return [Cell(f"{finding.answers:,}"), Cell(more if verdict.verdict == "unclear" else "-")]


def _hurt_table(scores: list[Scores]) -> Table:
    rows = [
        [Cell(each.group.name), Cell(part_name(each, part)), *_part_cells(part)[1:]]
        for each in scores
        for part in each.hurt[:_MAX_HURT]
    ]
    header = ["learner", "on", "gain", "95% interval", "samples"]
    return Table("Clearly hurt", header, rows, 2).with_notes(
        "These losses are beyond chance, allowing for the number of classes and groups.",
        _class_note(part for each in scores for part in each.hurt),
        f"Each learner's worst {_MAX_HURT} are shown, and all are in a .csv report."
        * any(len(each.hurt) > _MAX_HURT for each in scores),
    )


def _by_table(scores: list[Scores], question: Question) -> Table:
    parts = [(each, part) for each in scores for part in each.parts_by(question.by)]
    rows = [
        [Cell(each.group.name), Cell(_value(each, part)), *_part_cells(part)]
        for each, part in parts
    ]
    name = _heading(question.by or "")
    header = ["learner", name, "verdict", "gain", "95% interval", "samples"]
    return Table(f"Gain by {name}", header, rows, 3).with_notes(
        "Each interval stands alone, so of many rows a few will be off by chance.",
        _class_note(part for _, part in parts),
    )


def _class_note(parts: Iterable[Part]) -> str:
    if not (classes := [part for part in parts if part.column == CLASS]):
        return ""
    return (
        "A class's gain is in its recall. It counts only if the F1 score, which takes in the "
        "class's precision, moved the same way."
    ) + (
        " Drawn labels do not tell a class's size, so its gain is in points of the whole stream."
        * any(part.samples is None for part in classes)
    )


def _part_cells(part: Part) -> list[Cell]:
    samples = Cell("-" if part.samples is None else f"{part.samples:,}")
    return [*_cells(verdict), samples] if (verdict := part_verdict(part)) else []


def _cells(verdict: Verdict) -> list[Cell]:
    interval = f"{100 * verdict.low:+.1f} to {100 * verdict.high:+.1f}"
    return [Cell(verdict.verdict), Cell(f"{100 * verdict.gain:+.1f}"), Cell(interval)]


def _heading(column: str) -> str:
    return "class" if column == CLASS else column.removeprefix("log.")


def _value(scores: Scores, part: Part) -> str:
    return class_name(scores.group.runs[0], int(part.value)) if part.column == CLASS else part.value
