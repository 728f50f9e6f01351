"""Each learner across streams and folders: its mean, its rank and its worst case."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import fmean

from streamtta.results.metrics.contest import main_scores
from streamtta.results.metrics.evidence import Question
from streamtta.results.metrics.groups import by_task, folder_of, task_title
from streamtta.results.metrics.scores import MEAN, Scores
from streamtta.results.store.runs import Run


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
