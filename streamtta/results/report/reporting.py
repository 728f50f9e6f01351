"""`report` scores the runs in some folders, judges each learner, and writes the tables."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import pyarrow as pa
from rich.console import Console

from streamtta.errors import InputError, describe_unknown
from streamtta.files import PathLike, atomic_write, check_output
from streamtta.results.asking.answers import DrawnLabels
from streamtta.results.metrics.columns import find_column
from streamtta.results.metrics.comparison import Comparison
from streamtta.results.metrics.frame import TaskScores, all_scores, error_scores
from streamtta.results.metrics.groups import SeedGroup, find_baselines, group_by_task, task_title
from streamtta.results.metrics.rankings import rank_learners
from streamtta.results.metrics.series import count_ungraded
from streamtta.results.metrics.verdicts import Judgement, VerdictOptions, judge_learners
from streamtta.results.outputs import is_report, is_verdicts_file
from streamtta.results.report import formats
from streamtta.results.report.csv_rows import csv_rows
from streamtta.results.report.formats import Report, Section
from streamtta.results.report.scores import detail_tables, error_table
from streamtta.results.report.summaries import all_streams_table, published_tables, tuning_tables
from streamtta.results.report.verdicts import verdict_tables, verdicts_to_arrow
from streamtta.store.folder import Run, describe_left_out_runs, require_runs
from streamtta.store.tables import write_table

log = logging.getLogger(__name__)

_FORMATS: dict[str, Callable[[Report], str]] = {
    ".md": formats.to_markdown,
    ".csv": formats.to_csv,
    ".tex": formats.to_latex,
    ".html": formats.to_html,
}
_VERDICT_METRICS = ("error", "balanced")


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

    The verdicts on each folder's own runs are also written to its `verdicts.parquet`.

    Args:
        folders: One or more folders that `run` wrote to.
        out: A .md, .csv, .tex or .html file to write, instead of printing.
        baseline: The learner that the others must beat. By default it is the frozen model.
        metric: `error` judges by the mean over samples, and `balanced` by the mean over classes.
        by: A column to break the gain down by, such as a log's `camera`, or `day`.
        labels: One or more files from `ask`, filled in. The verdicts then use only these labels.

    >>> short = {"stream.sequence": [{"domain": "noise", "samples": 64}]}
    >>> _ = streamtta.run("quickstart", "out", overrides=short | {"learners": ["source", "bn"]})
    >>> streamtta.report("out", "report.md").select(["learner", "verdict"]).to_pylist()
    [{'learner': 'bn', 'verdict': 'helps'}]
    """
    label_files = _as_paths(labels) if labels else []
    _check_arguments(out, metric, label_files)
    runs_by_folder = {folder: require_runs(folder) for folder in _as_paths(folders)}
    if out is not None:
        check_output(out, is_report, label_files)
    for folder in runs_by_folder:
        check_output(folder / "verdicts.parquet", is_verdicts_file, label_files)

    runs = [run for folder_runs in runs_by_folder.values() for run in folder_runs]
    finished = [run for run in runs if run.finished]
    drawn = DrawnLabels(label_files, list(runs_by_folder), finished) if label_files else None
    tasks = group_by_task(finished)
    options = VerdictOptions(metric, _find_shared_column(tasks, by) if by else None, drawn)
    _check_baseline(tasks, baseline)

    scores = [all_scores(groups, baseline, options) for groups in tasks]
    judgements = [each for task in scores for each in task.judgements.values()]
    warnings = describe_left_out_runs(runs)
    if drawn:
        if not judgements and (messages := drawn.unjudged_warnings()):
            raise InputError(messages[0])
        warnings += drawn.warnings()
    document = _build_report(finished, scores, baseline, options, warnings)

    verdicts = verdicts_to_arrow(judgements, options)
    for folder, folder_runs in runs_by_folder.items():
        is_only_folder = len(runs_by_folder) == 1
        own = verdicts if is_only_folder else _judge_folder(folder_runs, baseline, options)
        try:
            write_table(folder / "verdicts.parquet", own)
        except OSError as error:  # A read-only folder, such as a colleague's, still gets a report.
            log.warning(f"cannot write verdicts.parquet in {folder}: {error.strerror}")
    _write(document, out)
    return verdicts


def print_errors(console: Console, folder: Path) -> None:
    """Print the table of errors that `streamtta run` ends with."""
    runs = require_runs(folder)
    for groups in _finished_tasks(runs):
        formats.print_table(console, error_table(error_scores(groups)))
    for warning in describe_left_out_runs(runs):
        log.warning(warning)


def verdict_advice(folder: Path) -> str:
    """Return advice on getting a verdict. It suggests `ask` if most samples have no label."""
    for groups in _finished_tasks(require_runs(folder)):
        run = groups[0].runs[0]
        unlabelled, _ = count_ungraded(run)
        if unlabelled > run.count_rows("predictions") / 2:
            return "Verdicts need labels: `streamtta ask` draws the few that are worth giving."
    return "For verdicts, give it to `streamtta report`."


def _as_paths(given: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))


def _finished_tasks(runs: list[Run]) -> list[list[SeedGroup]]:
    return group_by_task(run for run in runs if run.finished)


def _check_arguments(out: PathLike | None, metric: str, label_files: list[Path]) -> None:
    if out is not None and Path(out).suffix.lower() not in _FORMATS:
        raise InputError(f"the suffix of {out} must be one of {', '.join(_FORMATS)}")
    if metric not in _VERDICT_METRICS:
        raise InputError(describe_unknown("metric", metric, _VERDICT_METRICS))
    if label_files and metric == "balanced":
        raise InputError(
            "--metric balanced needs the size of each class, but `ask` draws images only where "
            "the learners disagree. Leave --metric out: the verdict still names the hurt classes"
        )


def _check_baseline(tasks: list[list[SeedGroup]], baseline: str | None) -> None:
    if baseline and tasks and not any(find_baselines(groups, baseline) for groups in tasks):
        names = dict.fromkeys(group.record.learner for groups in tasks for group in groups)
        raise InputError(describe_unknown("baseline", baseline, names))


def _find_shared_column(tasks: list[list[SeedGroup]], name: str) -> str | None:
    """Return the column that `--by` names. Every stream must have it, with the same spelling."""
    found = {find_column(groups[0].runs[0], name) for groups in tasks}
    if len(found) > 1:
        raise InputError(
            f"--by: the streams call it {' and '.join(sorted(found))}; report them separately"
        )
    return next(iter(found), None)


def _build_report(
    runs: list[Run],
    tasks: list[TaskScores],
    baseline: str | None,
    options: VerdictOptions,
    warnings: list[str],
) -> Report:
    """Arrange the tables in sections. Summaries of several tasks come first."""
    sections = []
    if published := published_tables(tasks):
        sections.append(Section("Beside the published figures", published))
    if standings := rank_learners(runs, tasks, baseline, options):
        sections.append(Section("All streams", [all_streams_table(standings)]))
    for scores in tasks:
        tables = [
            *verdict_tables(scores, baseline, options),
            error_table(scores),
            *tuning_tables(scores.groups),
            *detail_tables(scores, options.by),
        ]
        sections.append(Section(task_title(scores.groups), tables, scores.groups))
    return Report(sections, list(csv_rows(tasks, standings, options)), warnings)


def _judge_folder(runs: list[Run], baseline: str | None, options: VerdictOptions) -> pa.Table:
    """Return the verdicts from one folder's runs alone, ignoring the other folders."""
    judgements: list[Judgement] = []
    for groups in _finished_tasks(runs):
        judgements += judge_learners(Comparison(groups), baseline, options).values()
    return verdicts_to_arrow(judgements, options)


def _write(document: Report, out: PathLike | None) -> None:
    if out is None:
        formats.print_report(Console(), document)
        return
    with atomic_write(Path(out)) as file:
        file.write(_FORMATS[Path(out).suffix.lower()](document).encode())
    for warning in document.warnings:
        log.warning(warning)
