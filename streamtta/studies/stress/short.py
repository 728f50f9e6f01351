"""A stream cut short, with its segments, their forms and their order as they were."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TypeVar

import numpy as np

from streamtta.seeding import rng_for
from streamtta.shards.members import NO_LABEL
from streamtta.shards.samples import Samples
from streamtta.stream import plan
from streamtta.stream.arrangement import Numbers
from streamtta.stream.data import StreamData
from streamtta.stream.definition import Entry
from streamtta.studies.stress.draft import Draft, Part
from streamtta.studies.stress.subjects import Tree

T = TypeVar("T")

_STRETCHES = 4
_MOST_ROWS = 1_000_000


class ShortStream:
    """Its length is about `samples`, counted in `batch`es, and from at most `most` segments."""

    def __init__(self, data: StreamData, samples: int, batch: int, most: int) -> None:
        self._data, self._stream, self._batch = data, data.stream, batch
        written = [(entry, times) for _, entry, times in data.stream.segments()]
        ends = accumulate(self._size(entry, samples) for entry, _ in written)
        self.segments = written if all(end <= samples for end in ends) else evenly(written, most)
        """As written, with how often each comes."""
        cuts, rounds = self._cuts(samples)
        self.length = rounds * sum(length for _, _, length in cuts)

    def sequence(self, draft: Draft, samples: int, seed: int) -> list[Tree]:
        cuts, rounds = self._cuts(samples)
        return [self._cut(draft, *cut, seed) for cut in cuts] * rounds

    def _size(self, entry: Entry, samples: int) -> int:
        known = self._data.size_of(entry)
        return known or self._data.samples[entry.domains[0]].reach(samples)

    def _cuts(self, samples: int) -> tuple[list[tuple[Entry, int, int]], int]:
        """Each segment with its own size and its length here, and how often they come round."""
        written, cuts = self.segments, []
        sizes = [self._size(entry, samples) for entry, _ in written]
        totals = [size * times for (_, times), size in zip(written, sizes, strict=True)]
        # Whole batches, since a short one at the end of each segment is a stress of its own.
        unit = min(self._batch, max(samples // len(written), 1))
        for (entry, _), size, total in zip(written, sizes, totals, strict=True):
            share = max(round(samples * total / sum(totals) / unit), 1) * unit
            in_runs = self._data.order_of(entry) not in ("shuffled", "stored")
            whole = sum(sizes) <= samples or (in_runs and not self._is_excerpted(entry))
            cuts.append((entry, size, size if whole else min(size, share)))
        # A stream that is too short goes on, as far as it did itself or its images last.
        held = sum(each.reach(samples) for each in set(self._data.packed.values()))
        return cuts, max(1, min(samples, max(sum(totals), held)) // sum(sizes))

    def _cut(self, draft: Draft, entry: Entry, size: int, length: int, seed: int) -> Tree:
        # A derived stream is shuffled, so a segment names only another order.
        inherited = {"imbalance"} if self._stream.order == "shuffled" else {"imbalance", "order"}
        whole = self._stream.model_dump(mode="json", include=inherited, exclude_defaults=True)
        cut = whole | entry.model_dump(mode="json", exclude_unset=True, exclude={"repeat"})
        if length < size and self._is_excerpted(entry):
            excerpt = self._excerpt(entry, length, seed)
            kept = {key: value for key, value in cut.items() if key == "severity"}
            return kept | {"domain": draft.add(excerpt), "samples": length, "order": "stored"}
        if entry.mix and entry.samples is None:
            cut["weights"] = self._data.counts(entry)
        for name in entry.domains:
            draft.keep(name)
        return cut | {"samples": length}

    def _is_excerpted(self, entry: Entry) -> bool:
        """Whether merely asking for fewer samples would lose its order, or its few labels."""
        if is_streamed(self._data) or entry.domain is None:
            return False
        samples, order = self._data.samples[entry.domain], self._data.order_of(entry)
        return (order != "shuffled" or _has_few_labels(samples)) and has_distinct_keys(samples)

    def _excerpt(self, entry: Entry, length: int, seed: int) -> Part:
        """Rows of the real segment: those with a label first, or else a few unbroken stretches."""
        (name,) = entry.domains
        samples = self._data.samples[name]
        segment = next(each for each in plan.segments(self._data, seed) if each.entry is entry)

        def numbers(rows: Numbers) -> Numbers:
            return np.array([pick.number for pick in segment.picks(rows)])

        rng = rng_for(seed, "excerpt", segment.number)
        if _has_few_labels(samples):
            every = -(-segment.size // max(2 * length, _MOST_ROWS))
            chosen = numbers(np.arange(0, segment.size, every))
            by_need = np.lexsort((rng.random(len(chosen)), samples.labels[chosen] == NO_LABEL))
            return Part(name, samples, chosen[np.sort(by_need[:length])])
        count = max(1, min(_STRETCHES, length // (2 * self._batch)))
        stretch = np.arange(length) * count // length
        gaps = (stretch + rng.random()) * (segment.size - length) / count
        return Part(name, samples, numbers(np.arange(length) + gaps.astype(int)))


def is_streamed(data: StreamData) -> bool:
    """Whether shards are downloaded as they are played, so that no label is known beforehand."""
    return any(
        data.is_sequential(entry) and data.samples[entry.domains[0]].is_remote
        for _, entry, _ in data.stream.segments()
    )


def has_distinct_keys(samples: Samples) -> bool:
    return len(np.unique(samples.keys)) == len(samples)


def evenly(items: Sequence[T], most: int) -> list[T]:
    count = min(len(items), most)
    return [items[(2 * number + 1) * len(items) // (2 * count)] for number in range(count)]


def _has_few_labels(samples: Samples) -> bool:
    return bool((samples.labels == NO_LABEL).mean() > 0.5)
