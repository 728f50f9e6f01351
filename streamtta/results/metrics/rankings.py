"""Each learner across streams and folders: its mean, its rank and its worst case."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from streamtta.results.metrics import series
from streamtta.results.metrics.columns import CLASS, column_of, split
from streamtta.results.metrics.comparison import Comparison, Mean
from streamtta.results.metrics.evidence import PLAIN, Question, StreamLabels, clearly_hurt
from streamtta.results.metrics.groups import Group, by_task, folder_of, task_title
from streamtta.results.metrics.intervals import baseline_for, baselines_among, judge
from streamtta.results.metrics.scores import MEAN, Key, Scores, class_name, error_scores, own_scores
from streamtta.results.metrics.series import numbers_in
from streamtta.store.folder import Run, graded

# MERGED contest.py: The figures that set a task's learners against each other: verdicts, leaders, relative cost.


MAX_COLUMNS = 130
"""A table with more is left to the CSV file."""

_RELATIVE_COSTS = {"ms per sample": "time × source", "peak GB": "memory × source"}


def all_scores(
    groups: list[Group], baseline: str | None, question: Question = PLAIN
) -> list[Scores]:
    """Every figure of one task."""
    scores, comparison = list(map(own_scores, groups)), Comparison(groups)
    _add_verdicts(scores, comparison, baseline, question)
    _add_leaders(scores, comparison, dict(_means(scores)))
    sources = baselines_among(groups, None)
    for each in scores:
        if source := each.group if each.group.is_source else baseline_for(each.group, sources):
            _add_against_source(each, scores[groups.index(source)], comparison)
            if source is not each.group and ("metric", "unlabelled") in each.values:
                _add_disagreement(each, source, question.by)
    return scores


def main_scores(
    groups: list[Group], baseline: str | None, question: Question = PLAIN
) -> list[Scores]:
    """Only the errors, the verdicts, and the leaders in the mean over domains."""
    scores, comparison = list(map(error_scores, groups)), Comparison(groups)
    _add_verdicts(scores, comparison, baseline, question)
    _add_leaders(scores, comparison, {MEAN: Mean("domain")})
    return scores


def _add_verdicts(
    scores: list[Scores], comparison: Comparison, name: str | None, question: Question
) -> None:
    baselines = baselines_among([each.group for each in scores], name)
    labels = question.labels or StreamLabels(comparison, question)
    columns = _columns(scores[0].group.runs[0], question.by)
    for each in scores:
        baseline = baseline_for(each.group, baselines)
        if not (baseline and (finding := labels.weigh(each.group, baseline, columns))):
            continue
        each.baseline, each.verdict, each.finding = baseline, judge(finding.gain), finding
        # A column's only value is the whole stream, on which the verdict has spoken.
        values = Counter(part.column for part in finding.parts)
        each.hurt = clearly_hurt(
            [part for part in finding.parts if values[part.column] > 1 or part.samples is None]
        )
        for seed in comparison.shared_seeds(each.group, baseline):
            ours, theirs = comparison.wrong[each.group][seed], comparison.wrong[baseline][seed]
            window = series.window_for(len(ours))
            each.add("metric", {"hurts in": series.hurt_share(ours, theirs, window)})


def _columns(run: Run, by: str | None) -> list[str]:
    """Where harm is looked for. Domains that come from the column `by` are not counted twice."""
    same = by and column_of(run, by).equals(column_of(run, "domain"))
    return list(dict.fromkeys(filter(None, [CLASS, None if same else "domain", by])))


def _add_disagreement(scores: Scores, source: Group, by: str | None) -> None:
    theirs = {run.record.seed: run for run in source.runs}
    for run in (run for run in scores.group.runs if run.record.seed in theirs):
        own, usual = (numbers_in(each, "prediction") for each in (run, theirs[run.record.seed]))
        if len(own) == len(usual):
            differs = own != usual
            scores.add("metric", {"disagrees with source": differs.mean()})
            if by and by != CLASS:
                parts = split([column_of(run, by)]).items()
                scores.add(f"disagrees:{by}", {name: differs[rows].mean() for name, rows in parts})


def _add_against_source(scores: Scores, source: Scores, comparison: Comparison) -> None:
    for cost, ratio in _RELATIVE_COSTS.items():
        own, usual = scores.mean(("metric", cost)), source.mean(("metric", cost))
        scores.add("metric", {ratio: own / usual if own and usual else None})
    seeds = comparison.shared_seeds(scores.group, source.group)
    for run in (run for run in scores.group.runs if run.record.seed in seeds):
        ours, theirs = (comparison.wrong[each.group][run.record.seed] for each in (scores, source))
        if (onset := series.collapse_onset(ours, theirs, series.window_for(len(ours)))) is not None:
            position = graded(run, ["position"])["position"][onset].as_py()
            scores.add("metric", {"collapse at": position})


def _add_leaders(scores: list[Scores], comparison: Comparison, means: dict[Key, Mean]) -> None:
    for key, mean in means.items():
        sign = -1 if key[0] == "class" else 1  # classes show accuracy
        errors = {e.group: sign * value for e in scores if (value := e.mean(key)) is not None}
        leaders = comparison.leaders(mean, errors) if len(errors) > 1 else set()
        for each in scores:
            if each.group in leaders:
                each.leads.add(key)


def _means(scores: list[Scores]) -> Iterator[tuple[Key, Mean]]:
    """The columns that are means over samples, and so can be compared in pairs."""
    yield MEAN, Mean("domain")
    yield ("metric", "mean over samples"), Mean()
    yield ("metric", "mean over classes"), Mean("label")
    runs = {run.record.seed: run for each in scores for run in each.group.runs}.values()
    labels = {int(n) for run in runs for n in np.unique(graded(run, ["label"])["label"])}
    keys = {key for each in scores for key in each.values}
    run = scores[0].group.runs[0]
    for table in (
        {key: Mean("domain", key[1]) for key in keys if key[0] == "domain"},
        {key: Mean("segment", int(key[1])) for key in keys if key[0] == "segment"},
        {("class", class_name(run, label)): Mean("label", label) for label in labels},
    ):
        if len(table) <= MAX_COLUMNS:
            yield from table.items()


@dataclass
class Standing:
    """One learner. Only a learner that ran on every stream has a `summary`."""

    name: str
    on: dict[str, Scores] = field(default_factory=dict)
    """By the stream's title."""
    summary: dict[str, float] = field(default_factory=dict)


def standings(
    runs: list[Run], tasks: list[list[Scores]], baseline: str | None, question: Question
) -> list[Standing]:
    """Empty unless there are several streams, or one stream under several protocols."""
    streams = [
        scores
        for scores in _streams(runs, tasks, baseline, question)
        if scores[0].mean(MEAN) is not None
    ]
    if len(streams) < 2:
        return []
    learners: dict[str, Standing] = {}
    uses = Counter[str]()
    for scores in streams:
        uses[title := task_title([each.group for each in scores])] += 1
        title += f" {uses[title]}" * (uses[title] > 1)
        for each in scores:
            of_task = [
                key
                for key in each.group.record.sweep
                if key.startswith(("stream", "model", "case"))
            ]
            name = each.group.with_version(each.group.named_without(of_task))
            learners.setdefault(name, Standing(name)).on[title] = each

    complete = [learner for learner in learners.values() if len(learner.on) == len(streams)]
    errors = [[fmean(each.values[MEAN]) for each in learner.on.values()] for learner in complete]
    for learner, own in zip(complete, errors, strict=True):
        ranks = map(_rank, own, zip(*errors, strict=True))
        learner.summary = {"mean": fmean(own), "mean rank": fmean(ranks), "worst error": max(own)}
        gains = [each.verdict.gain for each in learner.on.values() if each.verdict]
        if len(gains) == len(streams):
            learner.summary["worst gain"] = min(gains)
    return list(learners.values())


def _streams(
    runs: list[Run], tasks: list[list[Scores]], baseline: str | None, question: Question
) -> Iterator[list[Scores]]:
    """A task counts once, or once for each folder if they ran a learner in different ways."""
    for scores in tasks:
        if len({each.group.with_version(each.group.record.learner) for each in scores}) == len(
            scores
        ):
            yield scores
            continue
        own = [run for run in runs if run.record.task == scores[0].group.record.task]
        for folder in dict.fromkeys(map(folder_of, own)):
            (groups,) = by_task(run for run in own if folder_of(run) == folder)
            yield main_scores(groups, baseline, question)


def _rank(error: float, errors: tuple[float, ...]) -> float:
    """From 1. Learners that tie share their places."""
    return sum(other < error for other in errors) + (errors.count(error) + 1) / 2
