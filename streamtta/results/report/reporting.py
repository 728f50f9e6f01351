"""`report`: tables and verdicts for one or more output folders."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import pyarrow as pa
from rich.console import Console

from streamtta.errors import InputError, unknown
from streamtta.files import PathLike, atomic_write, check_output
from streamtta.results.asking.answers import DrawnLabels
from streamtta.results.metrics.columns import find_column
from streamtta.results.metrics.evidence import Question
from streamtta.results.metrics.groups import Group, by_task, task_title
from streamtta.results.metrics.intervals import baselines_among
from streamtta.results.metrics.rankings import all_scores, main_scores, standings
from streamtta.results.metrics.scores import error_scores
from streamtta.results.metrics.series import count_ungraded
from streamtta.results.outputs import is_report, is_verdicts
from streamtta.results.report import formats
from streamtta.results.report.formats import Report, Section
from streamtta.results.report.summaries import across_table, published_tables, tuning_tables
from streamtta.results.report.tables import error_table, figure_tables
from streamtta.results.report.verdicts import stored_verdicts, verdict_tables
from streamtta.results.text import readable
from streamtta.store.folder import Run, left_out, require_runs
from streamtta.store.tables import write_table

log = logging.getLogger(__name__)

_FORMATS: dict[str, Callable[[Report], str]] = {
    ".md": formats.markdown,
    ".csv": formats.csv_text,
    ".tex": formats.latex,
    ".html": formats.html,
}
METRICS = ("error", "balanced")


def report(
    folders: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    *,
    baseline: str | None = None,
    metric: str = "error",
    by: str | None = None,
    labels: PathLike | Sequence[PathLike] = (),
) -> pa.Table:
    """Print tables of the finished runs, with a verdict on each learner, and return the verdicts.

    Each folder also gets the verdicts on its own runs, as `verdicts.parquet`.

    Args:
        folders: One or more folders that `run` wrote to.
        out: A .md, .csv, .tex or .html file to write, instead of printing.
        baseline: The learner that the others must beat. By default it is the frozen model.
        metric: `error` judges by the mean over samples, and `balanced` by the mean over classes.
        by: A column to break the gain down by, such as a log's `camera`, or `day`.
        labels: One or more files from `ask`, filled in. The verdicts then rest on these alone.

    >>> short = {"stream.sequence": [{"domain": "noise", "samples": 64}]}
    >>> _ = streamtta.run("quickstart", "out", overrides=short | {"learners": ["source", "bn"]})
    >>> streamtta.report("out", "report.md").select(["learner", "verdict"]).to_pylist()
    [{'learner': 'bn', 'verdict': 'helps'}]
    """
    if out is not None and Path(out).suffix.lower() not in _FORMATS:
        raise InputError(f"the suffix of {out} must be one of {', '.join(_FORMATS)}")
    if metric not in METRICS:
        raise InputError(unknown("metric", metric, METRICS))
    if labels and metric == "balanced":
        raise InputError(
            "--metric balanced needs the size of each class, which labels drawn where the learners "
            "disagree cannot tell. Leave it out: the verdict still names classes that are hurt"
        )
    runs_in = {folder: require_runs(folder) for folder in _paths(folders)}
    if out is not None:
        check_output(out, is_report, _paths(labels))
    for folder in runs_in:
        check_output(folder / "verdicts.parquet", is_verdicts, _paths(labels))
    baseline = baseline and readable(baseline)
    every = [run for runs in runs_in.values() for run in runs]
    finished = [run for run in every if run.finished]
    drawn = DrawnLabels(_paths(labels), list(runs_in), finished) if labels else None
    question = Question(metric, _column(every, readable(by)) if by else None, drawn)
    whole = _build(every, baseline, question)
    verdicts = stored_verdicts((section.scores for section in whole.sections), question)
    if drawn:
        if not len(verdicts) and (refusals := drawn.refusals()):
            raise InputError(refusals[0])
        whole.warnings.extend(drawn.warnings())
    for folder, runs in runs_in.items():
        own = (main_scores(groups, baseline, question) for groups in _finished(runs))
        stored = stored_verdicts(own, question) if len(runs_in) > 1 else verdicts
        try:
            write_table(folder / "verdicts.parquet", stored)
        except OSError as error:  # a colleague's folder can be read all the same
            log.warning(f"cannot write verdicts.parquet in {folder}: {error.strerror}")

    if out is None:
        formats.print_report(Console(), whole)
    else:
        with atomic_write(Path(out)) as file:
            file.write(_FORMATS[Path(out).suffix.lower()](whole).encode())
        for warning in whole.warnings:
            log.warning(warning)
    return verdicts


def print_errors(console: Console, folder: Path) -> None:
    """The table that closes a run."""
    runs = require_runs(folder)
    for groups in _finished(runs):
        formats.print_table(console, error_table(list(map(error_scores, groups))))
    for warning in left_out(runs):
        log.warning(warning)


def next_step(folder: Path) -> str:
    """How to get a verdict. A few frames without labels, such as junk, do not change that."""
    for first, *_ in _finished(require_runs(folder)):
        if 2 * count_ungraded(run := first.runs[0])[0] > run.count_rows("predictions"):
            return "Verdicts need labels: `streamtta ask` draws the few that are worth giving."
    return "For verdicts, give it to `streamtta report`."


def _paths(given: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]


def _finished(runs: list[Run]) -> list[list[Group]]:
    return by_task(run for run in runs if run.finished)


def _column(runs: list[Run], name: str) -> str | None:
    """Every stream must have it, under one spelling."""
    found = {find_column(groups[0].runs[0], name) for groups in _finished(runs)}
    if len(found) > 1:
        raise InputError(
            f"--by: the streams call it {' and '.join(sorted(found))}; report them apart"
        )
    return next(iter(found), None)


def _build(runs: list[Run], baseline: str | None, question: Question) -> Report:
    tasks = _finished(runs)
    if baseline and tasks and not any(baselines_among(groups, baseline) for groups in tasks):
        names = dict.fromkeys(group.record.learner for groups in tasks for group in groups)
        raise InputError(unknown("baseline", baseline, names))
    sections = []
    for groups in tasks:
        scores = all_scores(groups, baseline, question)
        errors, *others = figure_tables(scores)
        tables = [
            *verdict_tables(scores, baseline, question),
            errors,
            *tuning_tables(groups),
            *others,
        ]
        sections.append(Section(task_title(groups), scores, tables))
    finished = [run for run in runs if run.finished]
    if across := standings(finished, [section.scores for section in sections], baseline, question):
        sections.insert(0, Section("All streams", [], [across_table(across)]))
    if published := published_tables(each for section in sections for each in section.scores):
        sections.insert(0, Section("Beside the published figures", [], published))
    return Report(sections, left_out(runs), across, question)
