"""The user's stream as material for the conditions: a short version of it, and its domains."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import TypeVar

import numpy as np

from streamtta.errors import InputError
from streamtta.seeding import rng_for
from streamtta.shards.index import NO_LABEL
from streamtta.shards.samples import Samples
from streamtta.stream import plan
from streamtta.stream.arrangement import Numbers
from streamtta.stream.data import StreamData, text_column
from streamtta.stream.definition import Entry
from streamtta.studies.stress.draft import Draft, Part
from streamtta.studies.stress.subjects import Subject, Tree

# MERGED short.py: A stream cut short, with its segments, their forms and their order as they were.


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


_BATCHES = 40
_BATCHES_A_DOMAIN = 8
"""By default. A stream of many domains may be cut to half of this."""
_MOST_DOMAINS = 16


class NotApplicableError(InputError):
    """The message is the reason for which a condition is skipped."""


class Material:
    def __init__(self, subject: Subject, samples: int | None) -> None:
        self.subject, self._data = subject, subject.experiment.data
        self._stream = stream = self._data.stream
        self._written = [entry for _, entry, _ in stream.segments()]
        self.batch = max(64, *(r.gather or r.batch_size for r in subject.rules.values()))
        """Lengths are counted in these, so that every learner takes enough steps."""
        domains = min(max(len(self._written), len(stream.used_domains)), _MOST_DOMAINS)
        self.samples = samples or self.batch * max(_BATCHES, _BATCHES_A_DOMAIN * domains)
        self._most = max(2, 2 * self.samples // (_BATCHES_A_DOMAIN * self.batch))
        self.is_streamed = is_streamed(self._data)
        if not (self.is_streamed or any(map(_has_labels, self._data.packed.values()))):
            raise InputError("`stress` needs labels to tell harm by, and this stream has none")
        self.short = ShortStream(self._data, self.samples, self.batch, self._most)

    def __str__(self) -> str:
        kept, written = len(self.short.segments), len(self._written)
        some = f", from {kept} of the stream's {written:,} segments" * (kept < written)
        return f"A condition plays about {self.short.length:,} samples{some}"

    @cached_property
    def parts(self) -> list[Part]:
        """Each domain's labelled samples, at the highest severity of a segment that plays it."""
        corrupted = self._data.corruptions
        played = dict.fromkeys(
            (name, max(entry.severity) if entry.severity and corrupted[name] else None)
            for entry in self._written
            for name in entry.domains
        )
        parts = [part for key in played for part in self._parts_of(self._data, *key)]
        return evenly(parts, self._most)

    @cached_property
    def clean_parts(self) -> list[Part]:
        """Images like those that the model was trained on."""
        scenario, stream = self.subject.scenario, self._stream
        named = [name for name in stream.domains if name.casefold() in ("clean", "source")]
        # A probe of a domain that is played may well be of a shifted one.
        probed = [
            name for name in scenario.side_domains["probes"] if name not in stream.used_domains
        ]
        for name in *named, *scenario.side_domains["source_data"], *probed:
            if not stream.corruptions(name):
                return self._clean(name)
        stripped = {
            (id(part.samples), None if part.numbers is None else part.numbers.tobytes()): part
            for part in self.parts
            if self._data.corruptions[part.domain]
        }
        if not stripped:
            raise NotApplicableError(
                "no domain is known to be unshifted; call one `clean`, or name it in `probes` or "
                "`source_data`"
            )
        return [replace(part, severity=None, uncorrupted=True) for part in stripped.values()]

    def require_shards_at_hand(self) -> None:
        if self.is_streamed:
            raise NotApplicableError("remote shards are played in stored order; copy them here")

    def _clean(self, name: str) -> list[Part]:
        alone = self._stream.only(name, None)
        try:
            data = StreamData(
                alone.model_copy(update={"order": "stored"}) if self.is_streamed else alone
            )
        except InputError as error:
            raise NotApplicableError(f"{name!r} cannot be played: {error}") from None
        if not (parts := self._parts_of(data, name, None)):
            raise NotApplicableError(f"{name!r} has no labels")
        return evenly(parts, self._most)

    def _parts_of(self, data: StreamData, name: str, severity: float | None) -> list[Part]:
        """One, or of a log one for each value of its `domain_column`."""
        samples = data.samples[name]
        if self.is_streamed or not has_distinct_keys(samples):
            usable = self.is_streamed or _has_labels(samples)
            return [Part(name, samples, None, severity, has_distinct_keys=False)] * usable
        labelled = np.flatnonzero(samples.labels != NO_LABEL)
        groups = [labelled]
        if column := self._stream.domains[self._stream.lineage(name)[0]].domain_column:
            values = text_column(samples.log, column).fill_null("").to_numpy()[labelled]
            _, codes, sizes = np.unique(values, return_inverse=True, return_counts=True)
            largest = np.argsort(-sizes, kind="stable")[: self._most]
            groups = [labelled[codes == code] for code in sorted(largest)]
        return [
            Part(name, samples, None if len(own) == len(samples) else own, severity)
            for own in groups
            if len(own)
        ]


def _has_labels(samples: Samples) -> bool:
    return bool((samples.labels != NO_LABEL).any())
