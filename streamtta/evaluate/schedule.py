"""This module cuts a stream's plan into tasks, one for each batch that a run loads.

The sequence of tasks is always the same, so a run resumes by skipping the finished tasks.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from streamtta.scenario.schema import Probes, Rules
from streamtta.seeding import derive_seed, rng_for
from streamtta.stream import plan
from streamtta.stream.arrangement import IntArray
from streamtta.stream.data import StreamData
from streamtta.stream.plan import Pick, Segment


@dataclass(frozen=True)
class Survey:
    """A survey lets the learner look at a whole segment, before an offline epoch."""

    rows: IntArray
    """The sample with the id `n` is in the segment's row `rows[n]`."""
    epoch: int
    """This is the epoch that is about to start, from 0."""
    steps: int
    """This counts the steps of all epochs together."""


@dataclass(frozen=True)
class Task:
    """A task names the rows of a segment that make one batch, and says what to do with them."""

    segment: Segment
    """For a probe, this is a segment of the probed domain, and not of the stream."""
    rows: range | IntArray
    step: int = 0
    """The step number starts at 0. Probes do not advance it, and use the next step's."""
    segment_number: int = 0
    position: int = 0
    """`position` and `segment_number` say where the stream is, even if the task is a probe."""
    offline_ids: IntArray | None = None
    reset: bool = False
    """If this is true, the learner is reset before the batch."""
    survey: Survey | None = None
    learns: bool = False
    graded: bool = False
    """If this is true, the answers go into the table of predictions."""
    probed: bool = False
    """If this is true, the answers go into the table of probes."""
    epoch: int | None = None
    """This is the offline epoch, counted from 1. It is None in an online run."""
    later_parts: tuple[tuple[Segment, range], ...] = ()
    """With `full_batches`, these rows of later segments fill the batch."""

    @property
    def size(self) -> int:
        return len(self.rows) + sum(len(rows) for _, rows in self.later_parts)

    def picks(self) -> list[Pick]:
        parts = (self.segment, self.rows), *self.later_parts
        return [pick for segment, rows in parts for pick in segment.picks(rows)]

    @property
    def is_step(self) -> bool:
        return self.learns or self.graded

    @property
    def ids(self) -> IntArray:
        """Return the ids that the learner is given. Online, they are the samples' positions."""
        if self.offline_ids is None:
            return self.segment.start + self.rows[0] + np.arange(self.size)
        return self.offline_ids


def plain_tasks(
    data: StreamData, seed: int, batch_size: int, start: int = 0, full_batches: bool = False
) -> Iterator[Task]:
    """Yield the tasks of one pass over a stream from step `start` on, without rules or probes."""
    if full_batches:
        batches = plan.full_steps(data, seed, batch_size, start)
    else:
        batches = ([part] for part in plan.steps(data, seed, batch_size, start))
    for step, ((segment, rows), *later_parts) in enumerate(batches, start):
        position = segment.start + rows.start
        yield Task(segment, rows, step, segment.number, position, later_parts=tuple(later_parts))


def probe_seed(run_seed: int) -> int:
    """Return the seed that picks a run's probed images, which are the same at every probe."""
    return derive_seed(run_seed, "probe")


@dataclass(frozen=True)
class Schedule:
    """A schedule yields all the tasks of a run in order: its steps, and the probes between them."""

    data: StreamData
    seed: int
    rules: Rules
    probes: Probes | None = None
    probe_data: tuple[StreamData, ...] = ()

    def __iter__(self) -> Iterator[Task]:
        every = self.probes.every if self.probes else "end"
        step = updates = position = segment_number = probed_at = 0
        yield from self._probes(step, segment_number, position)
        for tasks, ended_segment in self._groups():
            for task in tasks:
                yield replace(task, step=step)
                step += task.is_step
                updates += task.learns
                position = task.position + task.size
                segment_number = _last_segment(task).number
                if isinstance(every, int) and task.learns and updates % every == 0:
                    probed_at = step
                    yield from self._probes(step, segment_number, position)
            if every == "segment" and ended_segment is not None:
                probed_at = step
                yield from self._probes(step, ended_segment, position)
        if probed_at != step:
            yield from self._probes(step, segment_number, position)

    @property
    def passes(self) -> int:
        """Return how many times the steps go through the stream."""
        if self.rules.epochs:
            return self.rules.epochs + 1
        return 2 if self.rules.score == "frozen" else 1

    def _groups(self) -> Iterator[tuple[Iterable[Task], int | None]]:
        """Yield groups of tasks, each with the number of the segment that it ends, or None."""
        if not self.rules.full_batches:
            for segment in plan.segments(self.data, self.seed):
                yield self._segment(segment), segment.number
            return
        for task in plain_tasks(self.data, self.seed, self.rules.batch_size, full_batches=True):
            last = _last_segment(task)
            rows_played = task.position + task.size - last.start
            ended_segment = last.number - 1 if task.later_parts else None
            if last.count_up_to(rows_played + 1) == rows_played:  # The segment has no further row.
                ended_segment = last.number
            yield [replace(task, learns=True, graded=True)], ended_segment

    def _segment(self, segment: Segment) -> Iterator[Task]:
        reset = self.rules.reset == "segment" and segment.number > 0
        for task in self._offline(segment) if self.rules.epochs else self._online(segment):
            yield replace(task, segment_number=segment.number, reset=reset)
            reset = False

    def _online(self, segment: Segment) -> Iterator[Task]:
        frozen = self.rules.score == "frozen"
        yield from self._pass(segment, learns=True, graded=not frozen)
        if frozen:
            yield from self._pass(segment, graded=True)

    def _offline(self, segment: Segment) -> Iterator[Task]:
        """Yield each epoch's shuffled steps, followed by a pass that scores the epoch."""
        epochs, spans = self.rules.epochs, list(segment.batch_rows(self.rules.batch_size))
        # The ids are shuffled, since ids in the stream's order could reveal the classes.
        rows = rng_for(self.seed, "ids", segment.number).permutation(segment.size)
        for epoch in range(epochs):
            order = rng_for(self.seed, "epoch", segment.number, epoch).permutation(segment.size)
            for span in spans:
                ids = order[span.start : span.stop]
                yield Task(
                    segment,
                    rows[ids],
                    position=segment.start + span.start,
                    offline_ids=ids,
                    survey=Survey(rows, epoch, epochs * len(spans)) if span.start == 0 else None,
                    learns=True,
                    epoch=epoch + 1,
                )
            for task in self._pass(segment, graded=epoch == epochs - 1):
                yield replace(task, probed=True, epoch=epoch + 1)

    def _pass(self, segment: Segment, learns: bool = False, graded: bool = False) -> Iterator[Task]:
        for rows in segment.batch_rows(self.rules.batch_size):
            position = segment.start + rows.start
            yield Task(segment, rows, position=position, learns=learns, graded=graded)

    def _probes(self, step: int, segment_number: int, position: int) -> Iterator[Task]:
        for data in self.probe_data:
            for task in plain_tasks(data, probe_seed(self.seed), self.rules.batch_size):
                yield Task(task.segment, task.rows, step, segment_number, position, probed=True)


def _last_segment(task: Task) -> Segment:
    return task.later_parts[-1][0] if task.later_parts else task.segment
