"""The plan: a pure, lazy function of a stream's definition, its shards and a seed."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from streamtta.seeding import rng_for
from streamtta.stream import arrangement
from streamtta.stream.arrangement import Numbers
from streamtta.stream.ccc import CCC, Walk
from streamtta.stream.data import StreamData, too_few
from streamtta.stream.definition import Dirichlet, Entry, Markov
from streamtta.vision.corruptions import Corruption

# MERGED segment.py: One segment of a plan: which sample stands in each of its rows.


class Cursor(NamedTuple):
    """Where a domain's next sample comes from: a pass through it, and a place in that pass."""

    lap: int = 0
    offset: int = 0


class Pick(NamedTuple):
    position: int
    domain: str
    number: int
    """In the domain's stored order."""
    corruptions: list[Corruption]
    segment: int = 0
    nearest: str | None = None
    """In CCC, the nearer of its two corruptions."""


@dataclass(frozen=True, eq=False)
class Segment:
    """It computes nothing until asked, so skipping it is free."""

    data: StreamData
    seed: int
    number: int
    start: int
    """The position of its first sample."""
    entry: Entry
    cursors: dict[str, Cursor]

    @cached_property
    def counts(self) -> list[int]:
        if self.entry.markov:
            return np.bincount(self._turns, minlength=len(self.entry.markov)).tolist()
        return self.data.counts(self.entry)

    @cached_property
    def size(self) -> int:
        return self.entry.samples or sum(self.counts)

    def spans(self, batch_size: int, taken: int = 0) -> Iterator[range]:
        """The rows of each batch, of which the first has `taken` samples already."""
        start = 0
        while (stop := self.reach(start + batch_size - taken)) > start:
            yield range(start, stop)
            start, taken = stop, 0

    def picks(self, rows: range | Numbers) -> list[Pick]:
        names, rows = self.entry.domains, np.asarray(rows)
        if self.data.is_sequential(self.entry):
            turns, numbers = np.zeros_like(rows), rows + self.cursors[names[0]].offset
        elif len(names) == 1 and self._is_unarranged and self.data.is_endless(self.entry):
            turns, numbers = np.zeros_like(rows), self._in_passes(names[0], rows)
        else:
            turns, numbers = (column[rows] for column in self._arranged)
        return [
            self._pick(row, names[turn], number)
            for row, turn, number in np.stack([rows, turns, numbers], axis=1).tolist()
        ]

    def reach(self, rows: int) -> int:
        """The lower of `rows` and the size, for which the shards need not all be there yet."""
        if not self.data.is_sequential(self.entry):
            return min(rows, self.size)
        name, limit = self.entry.domains[0], self.entry.samples
        offset, wanted = self.cursors[name].offset, min(rows, limit or rows)
        reached = self.data.samples[name].reach(offset + wanted) - offset
        if limit and reached < wanted:
            raise too_few(name, limit, f"{offset + reached:,}")
        return reached

    def _pick(self, row: int, name: str, number: int) -> Pick:
        position, corruptions, nearest = self.start + row, self._corruptions(name, row), None
        if walk := self._walks.get(name):
            place, (nearest, pair) = corruptions.index(CCC), walk.at(position)
            corruptions = [*corruptions[:place], *pair, *corruptions[place + 1 :]]
        return Pick(position, name, number, corruptions, self.number, nearest)

    @cached_property
    def _walks(self) -> dict[str, Walk]:
        return {name: Walk(ccc, self.seed) for name, ccc in self.data.walks.items()}

    def _corruptions(self, name: str, row: int) -> list[Corruption]:
        corruptions = self.data.corruptions[name]
        if not (corruptions and self.entry.severity):
            return corruptions
        first, last = self.entry.severity[0], self.entry.severity[-1]
        severity = first + (last - first) * row / max(self.size - 1, 1)
        return [*corruptions[:-1], corruptions[-1]._replace(severity=severity)]

    @cached_property
    def _turns(self) -> Numbers:
        """For each row, which of the entry's domains it comes from."""
        entry, rng = self.entry, rng_for(self.seed, "turns", self.number)
        if entry.markov:
            stay = entry.stay or 0
            return arrangement.markov_walk(self.size, len(entry.markov), stay, entry.dwell, rng)
        if entry.ramp:
            return arrangement.ramp(self.size)
        if entry.cdc and entry.lengths == "uniform":
            return arrangement.uniform_visits(self.counts, entry.dwell, rng)
        if entry.cdc:
            return arrangement.dirichlet_visits(
                self.counts, entry.dwell, entry.delta, entry.slots, rng
            )
        turns = np.repeat(np.arange(len(self.counts), dtype=np.int32), self.counts)
        return rng.permutation(turns) if entry.mix else turns

    @cached_property
    def _arranged(self) -> tuple[Numbers, Numbers]:
        """Each row's domain, and its number in that domain."""
        turns, names = self._turns, self.entry.domains
        rows_of = np.split(turns.argsort(kind="stable"), np.cumsum(self.counts)[:-1])
        numbers, order = np.empty(len(turns), np.int64), self.data.order_of(self.entry)
        if isinstance(order, Markov):
            labels = self._class_chain(order.markov)
            for name, rows in zip(names, rows_of, strict=True):
                numbers[rows] = self._deal(name, labels[rows])
            return turns, numbers
        for name, rows in zip(names, rows_of, strict=True):
            numbers[rows] = self._draw(name, len(rows))

        if self._is_unarranged:
            return turns, numbers
        keys: Numbers = np.empty_like(numbers)
        for name, rows in zip(names, rows_of, strict=True):
            keys[rows] = self.data.samples[name].labels[numbers[rows]]
        if isinstance(order, Dirichlet):
            rng = rng_for(self.seed, "dirichlet", self.number)
            keys = arrangement.dirichlet_turns(keys, order.dirichlet, rng)
        if self.entry.mix:
            by_key = keys.argsort(kind="stable")
            return turns[by_key], numbers[by_key]
        for rows in rows_of:  # the domains of a ramp or a walk keep their rows
            numbers[rows] = numbers[rows][keys[rows].argsort(kind="stable")]
        return turns, numbers

    def _class_chain(self, stay: float) -> Numbers:
        """Each row's label. Under an imbalance, a rarer class has shorter runs."""
        classes = np.unique(self.data.samples[self.entry.domains[0]].labels)
        leave = np.full(len(classes), 1 - stay)
        if imbalance := self.entry.imbalance or self.data.stream.imbalance:
            ranking = rng_for(self.seed, "imbalance", self.number if imbalance.shift else 0)
            leave /= ranking.permutation(arrangement.class_shares(len(classes), imbalance.ratio))
        rng = rng_for(self.seed, "classes", self.number)
        return classes[arrangement.markov_classes(self.size, leave.clip(max=1), rng)]

    def _deal(self, name: str, wanted: Numbers) -> Numbers:
        """Samples with these labels. A class that runs out starts again."""
        labels = self.data.samples[name].labels
        deck = rng_for(self.seed, "deck", name, self.number).permutation(len(labels))
        deck = deck[labels[deck].argsort(kind="stable")]
        first, end = (np.searchsorted(labels[deck], wanted, side) for side in ("left", "right"))
        return deck[first + arrangement.rank_in_class(wanted) % (end - first)]

    def _draw(self, name: str, count: int) -> Numbers:
        lap, offset = self.cursors[name]
        if imbalance := self.entry.imbalance or self.data.stream.imbalance:
            numbers = self._lap(name, lap)
            classes, labels = np.unique(
                self.data.samples[name].labels[numbers], return_inverse=True
            )
            ranking = rng_for(self.seed, "imbalance", self.number if imbalance.shift else 0)
            shares = arrangement.class_shares(len(classes), imbalance.ratio)
            quotas = ranking.permutation(arrangement.apportion(count, shares))
            numbers = numbers[arrangement.rank_in_class(labels) < quotas[labels]]
            # Rare classes fill their quotas first, and would all come at the start.
            return (
                numbers if self._is_stored else rng_for(self.seed, name, lap).permutation(numbers)
            )
        laps = range(lap, lap + max(-(-(offset + count) // len(self.data.samples[name])), 1))
        return np.concatenate([self._lap(name, lap) for lap in laps])[offset : offset + count]

    def _in_passes(self, name: str, rows: Numbers) -> Numbers:
        """What `_draw` has in these rows, at a cost that does not grow with the segment."""
        first, offset = self.cursors[name]
        laps, numbers = np.divmod(rows + offset, len(self.data.samples[name]))
        for lap in np.unique(laps).tolist():
            numbers[laps == lap] = self._lap(name, first + lap)[numbers[laps == lap]]
        return numbers

    def _lap(self, name: str, lap: int) -> Numbers:
        size = len(self.data.samples[name])
        return np.arange(size) if self._is_stored else _shuffled(self.seed, name, lap, size)

    @property
    def _is_unarranged(self) -> bool:
        return self.data.order_of(self.entry) in ("shuffled", "stored")

    @property
    def _is_stored(self) -> bool:
        return self.data.order_of(self.entry) == "stored"


@lru_cache(maxsize=2)  # a long walk asks for the same pass in batch after batch
def _shuffled(seed: int, name: str, lap: int, size: int) -> Numbers:
    return rng_for(seed, "pass", name, lap).permutation(size)


Parts = list[tuple[Segment, range]]


def segments(data: StreamData, seed: int) -> Iterator[Segment]:
    """Each domain's pass goes on from segment to segment, while enough of it is left."""
    cursors = dict.fromkeys(data.samples, Cursor())
    start = 0
    for number, entry in enumerate(_unrolled(data.stream.sequence, rng_for(seed, "shuffle"))):
        starts = _starts(data, entry, {name: cursors[name] for name in entry.domains})
        segment = Segment(data, seed, number, start, entry, starts)
        yield segment
        start += segment.size
        for (name, (lap, offset)), count in zip(starts.items(), segment.counts, strict=True):
            if entry.imbalance or data.stream.imbalance:
                cursors[name] = Cursor(lap + 1)
            elif data.is_endless(entry):
                laps, offset = divmod(offset + count, len(data.samples[name]))
                cursors[name] = Cursor(lap + laps, offset)
            else:
                cursors[name] = Cursor(lap, offset + count)


def steps(
    data: StreamData, seed: int, batch_size: int, start: int = 0
) -> Iterator[tuple[Segment, range]]:
    """Each batch from step `start` on, as rows of a segment."""
    every = ((part, rows) for part in segments(data, seed) for rows in part.spans(batch_size))
    return islice(every, start, None)


def full_steps(data: StreamData, seed: int, batch_size: int, start: int = 0) -> Iterator[Parts]:
    """As `steps`, but a batch runs on into the next segments, so only the last can be short."""
    return islice(_full_batches(data, seed, batch_size), start, None)


def _full_batches(data: StreamData, seed: int, batch_size: int) -> Iterator[Parts]:
    parts: Parts = []
    taken = 0
    for segment in segments(data, seed):
        for rows in segment.spans(batch_size, taken):
            parts.append((segment, rows))
            if (taken := taken + len(rows)) == batch_size:
                yield parts
                parts, taken = [], 0
    if parts:
        yield parts


def _starts(data: StreamData, entry: Entry, cursors: dict[str, Cursor]) -> dict[str, Cursor]:
    """A domain starts a new pass if what is left of its last one cannot serve the segment."""
    imbalanced = entry.imbalance or data.stream.imbalance
    # Counting would fetch the remote shards of a segment that has yet to start.
    if data.is_endless(entry) or not any(offset for _, offset in cursors.values()):
        return cursors
    starts = dict(cursors)
    for (name, (lap, offset)), count in zip(cursors.items(), data.counts(entry), strict=True):
        if offset and (imbalanced or data.samples[name].reach(offset + count) < offset + count):
            starts[name] = Cursor(lap + 1)
    return starts


def _unrolled(entries: tuple[Entry, ...], rng: Generator) -> Iterator[Entry]:
    for entry in entries:
        for _ in range(entry.repeat):
            if not (group := entry.sequence):
                yield entry
            elif entry.shuffle:
                yield from _unrolled(tuple(group[n] for n in rng.permutation(len(group))), rng)
            else:
                yield from _unrolled(group, rng)
