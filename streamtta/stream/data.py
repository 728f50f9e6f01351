"""A stream's definition joined with its shards, and checked against them."""

import copy
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamtta.cache import cache_limit
from streamtta.errors import InputError, under, unknown
from streamtta.shards import columns
from streamtta.shards.columns import KEY, column_named
from streamtta.shards.index import NO_LABEL, Members
from streamtta.shards.samples import Samples
from streamtta.shards.urls import Location
from streamtta.stream.arrangement import apportion, class_shares
from streamtta.stream.definition import Domain, Entry, Markov, Order, Stream
from streamtta.stream.labels import require_same_classes
from streamtta.times import in_zone
from streamtta.vision.decode import (
    FULL_RANGE,
    PixelRange,
    Spread,
    UnreadableImageError,
    settled_ranges,
    spread_of,
)

# MERGED selection.py: The rows of a log that a domain selects, by their columns and their time.


def select(table: pa.Table | None, domain: Domain) -> NDArray[np.int64]:
    kept = []
    for name, values in (domain.where or {}).items():
        with under("where", name):
            kept.append(_holds(text_column(table, name), name, values))
    for key, compare in ("since", pc.greater_equal), ("before", pc.less):
        if bound := getattr(domain, key):
            with under(key):
                times = _times(table)
                kept.append(compare(times, _in_zone_of(times, bound)).fill_null(False))
    numbers = np.logical_and.reduce([mask.to_numpy() for mask in kept]).nonzero()[0]
    if not len(numbers):
        span = ""
        if domain.since or domain.before:
            first, last = pc.min_max(_times(table)).as_py().values()
            span = f"; its times go from {first} to {last}"
        raise InputError(f"this selects no row of the log{span}")
    return numbers


def text_column(table: pa.Table | None, name: str) -> pa.ChunkedArray:
    if table is None:
        raise InputError("these shards have no columns; pack them from a log")
    names = [column for column in table.column_names if column not in (KEY, "time")]
    if found := column_named(name, names):
        return table[found]
    if name.casefold() == "time":
        raise InputError("select times with `since` and `before`")
    raise InputError(unknown("column", name, names))


def _holds(column: pa.ChunkedArray, name: str, values: tuple[str, ...]) -> pa.ChunkedArray:
    cells = column.fill_null("")
    present = cells.unique().to_pylist()
    if absent := sorted(set(values) - set(present)):
        raise InputError(unknown(name, absent[0], present))
    wanted = {value.casefold(): value for value in values}
    if twins := [cell for cell in present if cell.casefold() in wanted and cell not in values]:
        raise InputError(
            f"the log has both {wanted[twins[0].casefold()]!r} and {twins[0]!r}; list both if they "
            "are one, or else give them different names in the log"
        )
    return pc.is_in(cells, pa.array(values))


def _times(table: pa.Table | None) -> pa.ChunkedArray:
    if table is None or "time" not in table.column_names:
        raise InputError("these shards have no times; pack them from a log with a column `time`")
    # A row without a time goes with the row above it, or with the first that has one.
    times = pc.fill_null_backward(pc.fill_null_forward(table["time"]))
    return pc.if_else(table[KEY].is_valid(), times, table["time"])


def _in_zone_of(times: pa.ChunkedArray, bound: datetime) -> pa.Scalar:
    """A bound that names no zone is in the log's."""
    if bound.tzinfo and not times.type.tz:
        raise InputError("the log's times have no zone; write this as 2024-03-01 14:30:00")
    if times.type.tz and not bound.tzinfo:
        bound = in_zone(bound, pa.scalar(0, times.type).as_py().tzinfo)
    return pa.scalar(bound, times.type)


# MERGED domains.py: Opening the domains that have shards, each once however many streams play it.


class DomainCache:
    """A run's stream, probes and sweep share one, so that each shard is looked up once."""

    def __init__(self) -> None:
        self._whole: dict[object, Samples] = {}
        self._selected: dict[object, Samples] = {}

    def open(self, domain: Domain, root: Location) -> Samples:
        members = Members(domain.image, domain.label, domain.label_field, domain.unlabelled)
        if (shards := (domain.shards, root, members)) not in self._whole:
            with under("shards"):
                self._whole[shards] = Samples(domain.shards or (), root, members)
        selection = shards, domain.model_dump_json(include={"keys", "where", "since", "before"})
        if selection not in self._selected:
            samples = self._whole[shards]
            if domain.keys:
                with under("keys"):
                    samples = samples.listed_in(domain.keys)
            if domain.where or domain.since or domain.before:
                samples = samples.only(select(samples.log, domain))
            self._selected[selection] = samples
        return self._selected[selection]


_MARKED_BYTES = 1e9


class StreamData:
    """Only the domains that the sequence uses are opened."""

    def __init__(self, stream: Stream, cache: DomainCache | None = None) -> None:
        self.stream, self._cache = stream, cache or DomainCache()
        owners = {name: stream.lineage(name)[0] for name in stream.used_domains}
        self.packed = {owner: self._open(owner) for owner in dict.fromkeys(owners.values())}
        self.samples = {name: self.packed[owner] for name, owner in owners.items()}
        self.stream = stream = stream.with_default_order(lambda name: bool(self.samples[name].log))
        """The definition, with the default order filled in."""
        self.corruptions = {name: stream.corruptions(name) for name in owners}
        self.walks = {name: ccc for name in owners if (ccc := stream.ccc_of(name))}
        with under("domains"):
            self._settled_ranges = self._settle_ranges()
        self.pixel_ranges = {
            name: stream.domains[owner].pixel_range or self._settled_ranges.get(owner)
            for name, owner in owners.items()
        }
        self._owners = owners
        self.unknown = stream.unknown or ()
        self.class_names = next(filter(None, (s.class_names for s in self.packed.values())), None)
        """The names of the classes, as the shards number them."""
        self._domain_columns = {name: self._domain_column(name) for name in self.packed}
        with under("domains"):
            require_same_classes(list(self.packed.items()), self.unknown)
            heads = [samples.log[:0] for samples in self.packed.values() if samples.log]
            self._log_head = columns.joined(heads) if heads else None
        for at, entry, _ in stream.segments():
            with under(*at):
                self._check(entry)

    @cached_property
    def digest(self) -> str:
        """A digest of the definition and the data. With a seed, they fix every sample and pixel."""
        contents = {name: samples.digest for name, samples in self.packed.items()}
        paths = [ccc.paths for ccc in self.walks.values()]
        unusual = [ends for ends in self._settled_ranges.values() if ends != FULL_RANGE]
        described = json.dumps([self.stream.portable(), contents, *paths, *unusual], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

    @cached_property
    def content_marks(self) -> dict[str, str]:
        """Further evidence on remote shards, for which `digest` holds only the URLs.

        The data differ if a key that two sets of marks share has different values.
        """
        budget = min(_MARKED_BYTES, cache_limit()) / len(self.packed)
        return {
            f"domain {name!r}: {kind}": mark
            for name, samples in self.packed.items()
            for kind, mark in samples.content_marks(budget).items()
        }

    def only(self, numbers: NDArray[np.int64]) -> "StreamData":
        """Return this stream of a single domain, with only these of the domain's samples."""
        chosen = copy.copy(self)
        ((owner, samples),) = self.packed.items()
        chosen.packed = {owner: samples.only(numbers)}
        chosen.samples = dict.fromkeys(self.samples, chosen.packed[owner])
        chosen._domain_columns = {owner: chosen._domain_column(owner)}
        for cached in "digest", "content_marks":
            vars(chosen).pop(cached, None)
        return chosen

    def _settle_ranges(self) -> dict[str, PixelRange]:
        """Find black and white in the deep images of local domains for which nobody stated them."""
        spreads = {}
        for name, samples in self.packed.items():
            if not (samples.is_remote or self.stream.domains[name].pixel_range):
                # Most domains have no deep images, which a few show.
                spreads[name] = _spreads(samples, 16) and _spreads(samples, 256)
        return settled_ranges(spreads)

    def domain_of(self, name: str, number: int, nearest: str | None = None) -> str:
        """What the results call a sample's domain. `nearest` is its corruption in CCC."""
        if nearest:
            return f"{name} {nearest}"
        column = self._domain_columns[self._owners[name]]
        if column is None or not (value := column[number].as_py()):
            return name
        return value if name in self.packed else f"{name} {value}"

    def log_rows(self, names: Sequence[str], numbers: Sequence[int]) -> pa.Table | None:
        """These samples' rows, with the columns of all the stream's logs."""
        if self._log_head is None:
            return None
        parts, places = [self._log_head], list[int]()
        for name in dict.fromkeys(names):
            own = [place for place, other in enumerate(names) if other == name]
            log, rows = self.samples[name].log, [numbers[place] for place in own]
            parts.append(log.take(rows) if log else columns.no_columns(len(rows)))
            places += own
        return columns.joined(parts).take(np.argsort(places)).drop_columns(columns.KEY)

    @property
    def size(self) -> int | None:
        """The number of samples, unless only downloads could tell."""
        total = 0
        for _, entry, times in self.stream.segments():
            if (size := self.size_of(entry)) is None:
                return None
            total += size * times
        return total

    def size_of(self, entry: Entry) -> int | None:
        if entry.samples or all(self.samples[name].size_is_known for name in entry.domains):
            return entry.samples or sum(self.counts(entry))
        return None

    def order_of(self, entry: Entry) -> Order:
        order = entry.order or self.stream.order
        assert order, "the default order is filled in when the shards are opened"
        return order

    def is_sequential(self, entry: Entry) -> bool:
        """Whether a segment reads one domain from front to back."""
        stored = self.order_of(entry) == "stored"
        plain = not (entry.imbalance or self.stream.imbalance or self.is_endless(entry))
        return stored and len(entry.domains) == 1 and plain

    def is_endless(self, entry: Entry) -> bool:
        """Whether a segment goes on into new passes through its domains, as walks do."""
        walks = entry.markov or any(name in self.walks for name in entry.domains)
        return bool(walks) and not (entry.imbalance or self.stream.imbalance)

    def counts(self, entry: Entry) -> list[int]:
        """How many samples a segment takes from each domain; for a walk, at most."""
        if entry.samples is None:
            return [self._capacity(entry, name) for name in entry.domains]
        if entry.markov:
            return [entry.samples] * len(entry.markov)
        if entry.ramp:
            return [entry.samples // 2, (entry.samples + 1) // 2]
        return apportion(entry.samples, entry.weights or [1] * len(entry.domains)).tolist()

    def _capacity(self, entry: Entry, name: str) -> int:
        if not (imbalance := entry.imbalance or self.stream.imbalance):
            return len(self.samples[name])
        # Any class may turn out to be the most frequent, so the smallest one sets the limit.
        _, sizes = np.unique(self.samples[name].labels, return_counts=True)
        return int(sizes.min() * class_shares(len(sizes), imbalance.ratio).sum())

    def _open(self, name: str) -> Samples:
        with under("domains", name):
            return self._cache.open(self.stream.domains[name], self.stream.root)

    def _domain_column(self, name: str) -> pa.ChunkedArray | None:
        if (column := self.stream.domains[name].domain_column) is None:
            return None
        with under("domains", name, "domain_column"):
            return text_column(self.packed[name].log, column)

    def _check(self, entry: Entry) -> None:
        if not self.is_sequential(entry):
            for name in entry.domains:
                self.samples[name].require_random_access()
        imbalanced = entry.imbalance or self.stream.imbalance
        if imbalanced or self.order_of(entry) not in ("shuffled", "stored"):
            for name in entry.domains:
                if unlabelled := (self.samples[name].labels == NO_LABEL).sum():
                    raise InputError(
                        f"{name!r} has {unlabelled:,} samples without a label, so it cannot be "
                        "arranged by class; give it `order: shuffled` or `stored`, and no "
                        "`imbalance`"
                    )
        order = self.order_of(entry)
        if isinstance(order, Markov):  # it reuses samples, so it can be of any length
            self._check_chain(entry, order.markov, imbalanced.ratio if imbalanced else 1)
            return
        if entry.samples is None or self.is_endless(entry):
            return
        for name, count in zip(entry.domains, self.counts(entry), strict=True):
            if self.samples[name].size_is_known and count > (held := self._capacity(entry, name)):
                raise too_few(name, count, f"{held:,}{' at this imbalance' * bool(imbalanced)}")

    def _check_chain(self, entry: Entry, stay: float, ratio: float) -> None:
        held = {tuple(np.unique(self.samples[name].labels)) for name in entry.domains}
        if len(held) > 1 or len(held.pop()) < 2:
            raise InputError("a chain over classes needs two or more, the same in each domain")
        if (1 - stay) * ratio > 1 + 1e-9:
            raise InputError(
                f"a chain makes a class rare by shortening its runs, so a `ratio` of {ratio:g} "
                f"needs `markov: {1 - 1 / ratio:g}` or more"
            )


def too_few(domain: str, wanted: int, held: str) -> InputError:
    return InputError(
        f"this takes {wanted:,} samples of {domain!r}, which holds {held}; lower `samples`, or "
        "use `repeat`"
    )


def _spreads(samples: Samples, count: int) -> list[Spread]:
    """Return the spreads among `count` evenly spaced images, but for those packed with a range."""
    found = []
    for number in range(0, len(samples), -(-len(samples) // count) or 1):
        sample = samples.read(number)
        with suppress(UnreadableImageError):  # The run reports or skips it.
            found.append(None if sample.pixel_range else spread_of(sample.image))
    return list(filter(None, found))
