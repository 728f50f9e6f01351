"""The stresses that change a stream's domains, batches or length, and the list of all stresses."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from streamtta.scenario.schema import Rules
from streamtta.seeding import rng_for
from streamtta.stream.arrangement import Numbers, apportion, class_shares, rank_in_class
from streamtta.studies.stress.base import LENGTHS, Stress, nearest
from streamtta.studies.stress.draft import Draft, Junk, Part
from streamtta.studies.stress.material import Material, NotApplicableError
from streamtta.studies.stress.subjects import Tree

# MERGED classes.py: The stresses that arrange samples by class, each through a list of keys.
#
# The stream language's `order` and `imbalance` depend on a segment's size and on the number of
# classes. In a short segment of 1,000 classes, `dirichlet` makes no runs at all.


_RUNS = 24
"""A run of one class is little more than one piece of evidence, so a stream needs this many."""


class ClassRuns(Stress):
    name, wording = "class-runs", "classes in runs of {:,}"

    @property
    def parts(self) -> list[Part]:
        return self.material.parts

    @cached_property
    def ladder(self) -> list[int]:
        return self._run_lengths()

    def _run_lengths(self) -> list[int]:
        # The median sample's class sets the longest run that most of the stream can be in.
        counts = [np.unique(_labels(self.material, p), return_counts=True)[1] for p in self.parts]
        sizes = np.concatenate(counts)
        longest = min(int(np.median(sizes.repeat(sizes))), 8 * self.material.batch)
        if longest < 4 or max(map(len, counts)) < 2:
            raise NotApplicableError("it takes two classes of four labelled samples in a domain")
        return [run for run in LENGTHS if 2 < run <= longest] or [longest]

    @property
    def levels(self) -> list[int]:
        batch = self.material.batch
        return nearest(self.ladder, batch // 3, batch, 3 * batch)

    def sequence(self, draft: Draft, level: int, samples: int, seed: int) -> list[Tree]:
        scale = samples / self.material.samples
        most = 2 * samples  # whoever asks for few samples gets few runs
        size = max(samples, min(round(_RUNS * level * scale), most)) // len(self.parts)
        sequence = []
        for number, part in enumerate(self.parts):
            labels, rng = _labels(self.material, part), rng_for(seed, "runs", number)
            places = in_runs(labels, level, max(size, 1), rng)
            sequence.append(_stored(draft, part, places))
        return sequence


class LongTail(Stress):
    name, wording = "long-tail", "a long tail of {:,} to 1"

    @cached_property
    def ladder(self) -> list[int]:
        if all(np.ptp(_labels(self.material, part)) == 0 for part in self.material.parts):
            raise NotApplicableError("no domain has two classes")
        return [3, 10, 30, 100, 300, 1000, 10_000]

    @property
    def levels(self) -> list[int]:
        return [10, 1000]

    def sequence(self, draft: Draft, level: int, samples: int, seed: int) -> list[Tree]:
        parts, sequence = self.material.parts, []
        for number, part in enumerate(parts):
            labels, rng = _labels(self.material, part), rng_for(seed, "tail", number)
            places = long_tailed(labels, level, max(samples // len(parts), 1), rng)
            sequence.append(_stored(draft, part, places))
        return sequence


class NoShift(ClassRuns):
    """A level is the length of the runs of one class, and at 1 the classes are shuffled."""

    name, wording = "no-shift", "unshifted classes in runs of {:,}"

    @property
    def parts(self) -> list[Part]:
        return self.material.clean_parts

    @cached_property
    def ladder(self) -> list[int]:
        _ = self.parts  # without clean images, not even level 1 applies
        try:
            return [1, *self._run_lengths()]
        except NotApplicableError:
            return [1]

    @property
    def levels(self) -> list[int]:
        return nearest(self.ladder, 1, 2 * self.material.batch)

    def sequence(self, draft: Draft, level: int, samples: int, seed: int) -> list[Tree]:
        if level > 1:
            return super().sequence(draft, level, samples, seed)
        return [self._plainly(draft, part, samples // len(self.parts)) for part in self.parts]

    def describe(self, level: int) -> str:
        return super().describe(level) if level > 1 else "no shift"


def in_runs(labels: Numbers, run: int, size: int, rng: Generator) -> Numbers:
    """Places among `labels`, in runs of `run` samples of one class, or of all that it has."""
    shuffled = rng.permutation(len(labels))
    _, classes, sizes = np.unique(labels[shuffled], return_inverse=True, return_counts=True)
    runs, rank = np.maximum(sizes // run, 1), rank_in_class(classes)
    number = rank // run
    # Each class's runs are spread over the whole, so that a start of any length is a fair sample.
    places = (number + rng.random((len(sizes), runs.max() + 1))[classes, number]) / runs[classes]
    whole = np.flatnonzero(number < runs[classes])
    return shuffled[whole[places[whole].argsort(kind="stable")[:size]]]


def long_tailed(labels: Numbers, ratio: int, size: int, rng: Generator) -> Numbers:
    """Places among `labels`, whose class shares fall by `ratio`. The first class may limit them."""
    shuffled = rng.permutation(len(labels))
    _, classes, sizes = np.unique(labels[shuffled], return_inverse=True, return_counts=True)
    # Classes of about one size are ranked by chance, and a rare one stays rare.
    ranking = np.argsort(-sizes * rng.uniform(0.5, 1, len(sizes)))
    shares = class_shares(len(sizes), ratio)
    quotas = np.empty_like(sizes)
    quotas[ranking] = apportion(min(size, int(sizes[ranking[0]] * shares.sum())), shares)
    return rng.permutation(shuffled[rank_in_class(classes) < quotas[classes]])


def _labels(material: Material, part: Part) -> Numbers:
    material.require_shards_at_hand()
    if not part.has_distinct_keys:
        raise NotApplicableError(f"the keys of {part.domain!r} repeat; `pack` makes them distinct")
    return part.samples.labels if part.numbers is None else part.samples.labels[part.numbers]


def _stored(draft: Draft, part: Part, places: Numbers) -> Tree:
    numbers = places if part.numbers is None else part.numbers[places]
    return {"domain": draft.add(replace(part, numbers=numbers)), "order": "stored"}


class AsGiven(Stress):
    name, wording = "as-given", "the stream as given"

    @property
    def ladder(self) -> list[int]:
        return [self.material.short.length]


class MixedDomains(Stress):
    name, wording = "mixed-domains", "{:,} domains mixed"

    @property
    def ladder(self) -> list[int]:
        self.material.require_shards_at_hand()
        count = len(_several(self.material))
        return [mixed for mixed in (2, 3, 4, 6, 8, 12) if mixed < count] + [count]

    @property
    def levels(self) -> list[int]:
        return nearest(self.ladder, 2, self.ladder[-1])

    def sequence(self, draft: Draft, level: int, samples: int, seed: int) -> list[Tree]:
        parts = self.material.parts
        held = {draft.add(part): part.held(samples // len(parts)) for part in parts}
        # Each domain is in as many mixes as any other, so all weigh as they do unmixed.
        ring, mixes = [*held, *held], 1 if level == len(parts) else len(parts)
        sequence = []
        for names in (ring[first : first + level] for first in range(mixes)):
            counts = [max(held[name] // min(level, mixes), 1) for name in names]
            sequence.append({"mix": names, "samples": sum(counts), "weights": counts})
        return sequence


class ShortDomains(Stress):
    name, wording = "short-domains", "domains of {:,} samples"

    @cached_property
    def ladder(self) -> list[int]:
        parts = _several(self.material)
        usual = max(part.held(self.material.samples // len(parts)) for part in parts)
        return [length for length in reversed(LENGTHS) if length < max(usual, 2)]

    @property
    def levels(self) -> list[int]:
        return nearest(self.ladder, 3 * self.material.batch // 2, self.material.batch // 3)

    def sequence(self, draft: Draft, level: int, samples: int, seed: int) -> list[Tree]:
        parts = self.material.parts
        longest = max(part.held(samples // len(parts)) for part in parts)
        once = [self._plainly(draft, part, level) for part in parts]
        return [{"sequence": once, "repeat": max(longest // level, 1)}]

    def rules(self, level: int) -> Tree:
        return {"full_batches": True}

    def exemption(self, rules: Rules, level: int) -> str | None:
        told = rules.reset == "segment" or rules.score == "frozen"
        return "its rules end its batches where domains end" if told else None

    def describe(self, level: int) -> str:
        return super().describe(level) if level > 1 else "domains of one sample"


class SmallBatches(Stress):
    name, wording = "small-batches", "batches of {:,}"

    @property
    def ladder(self) -> list[int]:
        usual = max(rules.batch_size for rules in self.material.subject.rules.values())
        if usual == 1:
            raise NotApplicableError("every batch is of one sample already")
        return [2**power for power in reversed(range((usual - 1).bit_length()))]

    @property
    def levels(self) -> list[int]:
        return nearest(self.ladder, 16, 4, 1)

    def sequence(self, draft: Draft, level: int, samples: int, seed: int) -> list[Tree]:
        # A step costs much the same however few images it has.
        return self.material.short.sequence(draft, samples // 2 if level == 1 else samples, seed)

    def rules(self, level: int) -> Tree:
        return {"batch_size": level}

    def exemption(self, rules: Rules, level: int) -> str | None:
        return "its own batches are no larger" if rules.batch_size <= level else None


class LongHorizon(Stress):
    """The stream comes round again and again. A level is a number of samples."""

    name, wording = "long-horizon", "a horizon of {:,} samples"

    @property
    def ladder(self) -> list[int]:
        return [rounds * self._round for rounds in (2, 4, 8, 16, 32)]

    @property
    def _round(self) -> int:
        """A tiny stream comes several times in one, or its horizon would not be long."""
        length = self.material.short.length
        return length * max(self.material.samples // length, 1)

    @property
    def levels(self) -> list[int]:
        return self.ladder[1:3]

    def sequence(self, draft: Draft, level: int, samples: int, seed: int) -> list[Tree]:
        once = self.material.short.sequence(draft, self.material.samples, seed)
        return [{"sequence": once, "repeat": level // self.material.short.length}]

    def exemption(self, rules: Rules, level: int) -> str | None:
        if rules.epochs:
            return "it is offline"
        return "it is reset after each segment" if rules.reset == "segment" else None

    def played(self, level: int) -> int:
        return self.levels[-1] if level <= self.levels[-1] else self.ladder[-1]

    def graded(self, level: int) -> range | None:
        """Only the end, or early gains would hide a late collapse."""
        return range(level - max(level // 4, self._round), level)


class BlackJunk(Stress):
    name, wording = "junk-black", "a burst of {:,} black frames"
    kind: ClassVar[Junk] = "black"

    @property
    def ladder(self) -> list[int]:
        usual = max(round(0.4 * self.material.samples / self.material.batch), 1)
        batches = sorted({max(usual // 16, 1), max(usual // 4, 1), usual, 4 * usual})
        return [count * self.material.batch for count in batches]

    @property
    def levels(self) -> list[int]:
        return self.ladder[-2:-1]

    def sequence(self, draft: Draft, level: int, samples: int, seed: int) -> list[Tree]:
        once, batch = self.material.short.sequence(draft, samples, seed), self.material.batch
        if len(once) == 1 and (size := once[0]["samples"]) > 1:
            early = batch * (size // (4 * batch)) or size // 2
            once = [once[0] | {"samples": count} for count in (early, size - early)]
        burst = {"domain": draft.junk(self.kind, batch), "repeat": level // batch}
        place = max(len(once) // 4, 1)  # early, so that most of what is graded follows it
        return [*once[:place], burst, *once[place:]]


class NoiseJunk(BlackJunk):
    name, wording, kind = "junk-noise", "a burst of {:,} noise frames", "noise"


STRESSES = (
    AsGiven,
    ClassRuns,
    LongTail,
    MixedDomains,
    ShortDomains,
    SmallBatches,
    LongHorizon,
    NoShift,
    BlackJunk,
    NoiseJunk,
)


def _several(material: Material) -> list[Part]:
    if len(material.parts) < 2:
        raise NotApplicableError("the stream has only one domain with labels")
    return material.parts
