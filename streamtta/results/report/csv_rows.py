"""A CSV report has one unrounded number in each row, with shares from 0 to 1."""

from collections.abc import Iterator

from streamtta.results.metrics.definitions import METRICS, Key, column_name
from streamtta.results.metrics.frame import TaskScores
from streamtta.results.metrics.groups import task_title
from streamtta.results.metrics.rankings import Standing
from streamtta.results.metrics.verdicts import Judgement, VerdictOptions
from streamtta.results.report.formats import CsvRow
from streamtta.results.report.verdicts import subset_name, subset_verdicts


def csv_rows(
    tasks: list[TaskScores], standings: list[Standing], options: VerdictOptions
) -> Iterator[CsvRow]:
    """Yield each learner's verdict and scores on each task, and then its summary over tasks."""
    for scores in tasks:
        stream = task_title(scores.groups)
        for group in scores.groups:
            rows = list(_score_rows(scores, group.name, options.by))
            if group in scores.judgements:
                rows = [*_verdict_rows(scores.judgements[group], options), *rows]
            protocol = ", ".join(group.protocol)
            for row in rows:
                yield row._replace(stream=stream, learner=group.name, protocol=protocol)
    for standing in standings:
        for name, value in standing.summary.items():
            metric, streams = METRICS[name], len(standing.streams)
            yield CsvRow(metric.csv_table, metric.caption, value, n=streams, learner=standing.name)


def _verdict_rows(judgement: Judgement, options: VerdictOptions) -> Iterator[CsvRow]:
    learner = judgement.learner
    for field, value in judgement.verdict._asdict().items():
        yield CsvRow("verdict", field, value, n=len(learner.runs))
    yield CsvRow("verdict", "baseline", judgement.baseline.name)
    yield CsvRow("verdict", "metric", options.metric)
    for subset in judgement.hurt:
        if subset.gain:
            yield CsvRow("hurt", subset_name(learner, subset), subset.gain.value)
    for subset, verdict in subset_verdicts(judgement, options.by):
        for field, value in verdict._asdict().items():
            yield CsvRow(f"by:{field}", subset_name(learner, subset), value)


def _score_rows(scores: TaskScores, learner: str, by: str | None) -> Iterator[CsvRow]:
    for row in scores.summary.filter(learner=learner).iter_rows(named=True):
        key = Key(row["metric"], row["domain"], row["item"])
        table = METRICS[key.metric].csv_table.format(domain=key.domain, by=by)
        yield CsvRow(table, column_name(key), row["mean"], row["deviation"], row["seeds"])
