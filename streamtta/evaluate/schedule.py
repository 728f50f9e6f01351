"""A run as a sequence of tasks, one for each batch. Resuming skips to a task's number."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from streamtta.scenario.schema import Probes, Rules
from streamtta.seeding import derive_seed, rng_for
from streamtta.stream import plan
from streamtta.stream.arrangement import Numbers
from streamtta.stream.data import StreamData
from streamtta.stream.plan import Pick, Segment


@dataclass(frozen=True)
class Survey:
    """An offline epoch is about to start. The sample with id `n` stands in row `rows[n]`."""

    rows: Numbers
    epoch: int
    steps: int


@dataclass(frozen=True)
class Task:
    """Some rows of a segment, and what to do with them."""

    segment: Segment
    """For a probe, this is a segment of the probed domain, and not of the stream."""
    rows: range | Numbers
    step: int = 0
    """A probe is no step, and carries the number of the next."""
    segment_number: int = 0
    position: int = 0
    """With `segment_number`: how far the stream has come."""
    offline_ids: Numbers | None = None
    reset: bool = False
    survey: Survey | None = None
    learns: bool = False
    graded: bool = False
    probed: bool = False
    epoch: int | None = None
    """Offline, from 1."""
    more: tuple[tuple[Segment, range], ...] = ()
    """With `full_batches`: the rows of later segments that fill the batch."""

    @property
    def size(self) -> int:
        return len(self.rows) + sum(len(rows) for _, rows in self.more)

    def picks(self) -> list[Pick]:
        parts = (self.segment, self.rows), *self.more
        return [pick for segment, rows in parts for pick in segment.picks(rows)]

    @property
    def is_step(self) -> bool:
        return self.learns or self.graded

    @property
    def ids(self) -> Numbers:
        """What the learner knows the samples by. Online, that is their position."""
        if self.offline_ids is None:
            return self.segment.start + self.rows[0] + np.arange(self.size)
        return self.offline_ids


def plain_tasks(
    data: StreamData, seed: int, batch_size: int, start: int = 0, full_batches: bool = False
) -> Iterator[Task]:
    """One pass over a stream, from step `start` on."""
    if full_batches:
        batches = plan.full_steps(data, seed, batch_size, start)
    else:
        batches = ([part] for part in plan.steps(data, seed, batch_size, start))
    for step, ((segment, rows), *more) in enumerate(batches, start):
        position = segment.start + rows.start
        yield Task(segment, rows, step, segment.number, position, more=tuple(more))


def probe_seed(run_seed: int) -> int:
    """Return the seed that picks a run's probed images, which are the same at every probe."""
    return derive_seed(run_seed, "probe")


@dataclass(frozen=True)
class Schedule:
    data: StreamData
    seed: int
    rules: Rules
    probes: Probes | None = None
    probe_data: tuple[StreamData, ...] = ()

    def __iter__(self) -> Iterator[Task]:
        every = self.probes.every if self.probes else "end"
        step = updates = position = number = probed_at = 0
        yield from self._probes(step, number, position)
        for tasks, ended in self._stretches():
            for task in tasks:
                yield replace(task, step=step)
                step, updates = step + task.is_step, updates + task.learns
                position = task.position + task.size
                number = task.more[-1][0].number if task.more else task.segment_number
                if isinstance(every, int) and task.learns and updates % every == 0:
                    yield from self._probes(probed_at := step, number, position)
            if every == "segment" and ended is not None:
                yield from self._probes(probed_at := step, ended, position)
        if probed_at != step:
            yield from self._probes(step, number, position)

    @property
    def passes(self) -> int:
        """How often the steps go through the stream."""
        return self.rules.epochs + 1 if self.rules.epochs else 1 + (self.rules.score == "frozen")

    def _stretches(self) -> Iterator[tuple[Iterable[Task], int | None]]:
        """Tasks, and the number of the segment that ends with them, if one does."""
        if not self.rules.full_batches:
            for segment in plan.segments(self.data, self.seed):
                yield self._segment(segment), segment.number
            return
        for task in plain_tasks(self.data, self.seed, self.rules.batch_size, full_batches=True):
            last, stop = task.more[-1][0] if task.more else task.segment, task.position + task.size
            ended = last.number - 1 if task.more else None
            if last.start + last.reach(stop - last.start + 1) == stop:
                ended = last.number
            yield [replace(task, learns=True, graded=True)], ended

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
        epochs, spans = self.rules.epochs, list(segment.spans(self.rules.batch_size))
        # The ids are shuffled, since the stream's order could betray the classes.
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
        for rows in segment.spans(self.rules.batch_size):
            position = segment.start + rows.start
            yield Task(segment, rows, position=position, learns=learns, graded=graded)

    def _probes(self, step: int, number: int, position: int) -> Iterator[Task]:
        for data in self.probe_data:
            for task in plain_tasks(data, probe_seed(self.seed), self.rules.batch_size):
                yield Task(task.segment, task.rows, step, number, position, probed=True)
