"""A stream's definition joined with its shards, and checked against them."""

import hashlib
import json
from functools import cached_property

import numpy as np

from streamtta.errors import InputError, under
from streamtta.shards.members import Members
from streamtta.shards.samples import Samples, agreed_classes
from streamtta.stream.arrangement import apportion, class_shares
from streamtta.stream.definition import Entry, Stream


class StreamData:
    """Only the domains that the sequence uses are opened."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        owners = {name: stream.lineage(name)[0] for name in stream.used_domains}
        self.packed = {owner: self._open(owner) for owner in dict.fromkeys(owners.values())}
        self.samples = {name: self.packed[owner] for name, owner in owners.items()}
        self.corruptions = {name: stream.corruptions(name) for name in owners}
        with under("domains"):
            self.class_names = agreed_classes(
                {f"domain {name!r}": samples.class_names for name, samples in self.packed.items()}
            )
        for at, entry, _ in stream.segments():
            with under(*at):
                self._check(entry)

    @cached_property
    def digest(self) -> str:
        """Of the definition and the data. With a seed, it fixes every sample and pixel."""
        contents = {name: samples.digest for name, samples in self.packed.items()}
        described = json.dumps([self.stream.portable(), contents], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()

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

    def is_sequential(self, entry: Entry) -> bool:
        """Whether a segment reads one domain from front to back."""
        stored = (entry.order or self.stream.order) == "stored"
        return stored and len(entry.domains) == 1 and not (entry.imbalance or self.stream.imbalance)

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
        domain = self.stream.domains[name]
        members = Members(domain.image, domain.label, domain.label_field)
        with under("domains", name, "shards"):
            samples = Samples(domain.shards or (), self.stream.root, members)
        if domain.keys:
            with under("domains", name, "keys"):
                samples.keep_only(domain.keys)
        return samples

    def _check(self, entry: Entry) -> None:
        if not self.is_sequential(entry):
            for name in entry.domains:
                self.samples[name].require_random_access()
        imbalanced = entry.imbalance or self.stream.imbalance
        if entry.samples is None or (entry.markov and not imbalanced):  # a walk starts new passes
            return
        for name, count in zip(entry.domains, self.counts(entry), strict=True):
            if self.samples[name].size_is_known and count > (held := self._capacity(entry, name)):
                raise too_few(name, count, f"{held:,}{' at this imbalance' * bool(imbalanced)}")


def too_few(domain: str, wanted: int, held: str) -> InputError:
    return InputError(
        f"this takes {wanted:,} samples of {domain!r}, which holds {held}; lower `samples`, or "
        "use `repeat`"
    )
