"""The stream language, as settings. docs/streams.md describes it."""

from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from streamtta.errors import InputError, KeyPath, unknown
from streamtta.settings import Name, OneOrMore, Settings, mistake
from streamtta.shards.urls import Location
from streamtta.stream.ccc import CCC, Ccc, Scale, Severity
from streamtta.times import parse_certain_time
from streamtta.vision.corruptions import EVERY_KIND, Corruption

MAX_SEGMENTS = 1_000_000
MAX_SEGMENT_SAMPLES = 100_000_000

_FORMS = ("domain", "mix", "ramp", "markov", "cdc", "sequence")


def _parsed_time(value: object) -> object:
    """Read a time as a log's are read. Pydantic would take 20241027 for seconds since 1970."""
    try:
        return parse_certain_time(str(value)) if isinstance(value, str | int | float) else value
    except InputError as error:
        raise mistake(str(error)) from None


Time = Annotated[datetime, BeforeValidator(_parsed_time)]


class Domain(Settings):
    """Packed images, or another domain; either may be corrupted on the fly."""

    shards: OneOrMore[Location] | None = None
    """Folders, files, globs, brace patterns or URLs."""
    base: str | None = None
    corrupt: OneOrMore[str] | None = None
    severity: OneOrMore[Severity] = (5,)
    """One for all the corruptions, or one for each."""
    scale: Scale | None = None
    """Use the strengths for images of this side: 32 for CIFAR-C's, 224 for ImageNet-C's."""
    ccc: Ccc | None = None
    """Corruptions that change along the stream, and hold the source model at one accuracy."""
    keys: Path | None = None
    """A file that lists the samples to keep."""
    where: Annotated[dict[str, OneOrMore[str]], Field(min_length=1)] | None = None
    """The columns of a log to select by, and the values to keep of each."""
    since: Time | None = None
    """The first time of a log to keep."""
    before: Time | None = None
    """The first time of a log to leave out."""
    domain_column: str | None = None
    """The column of a log that names each sample's domain in the results."""
    image: str | None = None
    """The extension of the image member, such as `input.jpg`."""
    label: str | None = None
    label_field: str | None = None
    """Where a JSON member holds the label."""
    unlabelled: bool = False
    """Whether samples may lack a label, or have -1. They are played, and not graded."""
    pixel_range: tuple[float, float] | None = None
    """The values of black and white in images of more than 8 bits, such as [0, 4095]."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        given = self.model_fields_set
        if (self.shards is None) == (self.base is None):
            raise mistake("a domain needs either `shards` or `base`")
        for key in sorted(given - {"shards", "base", "corrupt", "severity", "scale", "ccc"}):
            if self.base is not None:
                raise mistake(f"`{key}` belongs on the domain that has the `shards`", key)
        if self.ccc and (self.base is None or self.corrupt):
            raise mistake("`ccc` needs a `base`, and does not go with `corrupt`", "ccc")
        if self.pixel_range and self.pixel_range[0] >= self.pixel_range[1]:
            raise mistake("give the value of black, and then a higher one of white", "pixel_range")
        for kind in self.corrupt or ():
            if kind not in EVERY_KIND:
                raise mistake(unknown("corruption", kind, EVERY_KIND), "corrupt")
        for key in "severity", "scale":
            if key in given and not self.corrupt:
                raise mistake(f"`{key}` needs `corrupt`", key)
        if len(self.severity) not in (1, len(self.corrupt or ())):
            raise mistake("give one severity, or one for each corruption", "severity")
        return self

    @property
    def corruptions(self) -> list[Corruption]:
        if self.ccc:
            return [CCC]
        kinds = self.corrupt or ()
        pairs = zip(kinds, self.severity * len(kinds), strict=False)
        return [Corruption(kind, severity, self.scale) for kind, severity in pairs]


class Dirichlet(Settings):
    dirichlet: PositiveFloat
    """The parameter δ. The lower it is, the longer the runs of one class."""

    @property
    def name(self) -> str:
        return f"Dirichlet {self.dirichlet:g}"


class Markov(Settings):
    markov: Annotated[float, Field(ge=0, lt=1)]
    """The chance that a sample has the class of the one before it."""

    @property
    def name(self) -> str:
        return f"Markov {self.markov:g}"


def _kind_of(order: Any) -> str:
    keys = order if isinstance(order, dict) else getattr(order, "model_fields_set", ())
    return "a chain" if "markov" in keys else "other"


# Left to try both, pydantic would answer a wrong value with "unknown key" from the other.
Order = Annotated[
    Annotated[Literal["shuffled", "stored", "by-class"] | Dirichlet, Tag("other")]
    | Annotated[Markov, Tag("a chain")],
    Discriminator(_kind_of),
]


class Imbalance(Settings):
    ratio: Annotated[float, Field(ge=1)]
    """The ratio of the most frequent class to the rarest. Shares fall geometrically."""
    shift: bool = False
    """Whether each segment ranks the classes anew."""


def _name_is_short_for_domain(entry: Any) -> Any:
    return {"domain": entry} if isinstance(entry, str) else entry


Entries = OneOrMore[Annotated["Entry", BeforeValidator(_name_is_short_for_domain)]]


class Entry(Settings):
    """One segment, or a group of entries under `sequence`."""

    domain: str | None = None
    mix: OneOrMore[str] | None = None
    ramp: tuple[str, str] | None = None
    markov: Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    cdc: Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    sequence: Entries | None = None

    samples: Annotated[int, Field(gt=0, le=MAX_SEGMENT_SAMPLES)] | None = None
    weights: tuple[PositiveFloat, ...] | None = None
    """The shares of a mix. Left out, it takes all of each domain, or equal parts of `samples`."""
    stay: Annotated[float, Field(ge=0, le=1)] | None = None
    """The chance that a Markov walk stays in its domain."""
    dwell: PositiveInt = 1
    """The number of samples between the chances of a walk, or of `cdc`, to change domain."""
    lengths: Literal["dirichlet", "uniform"] = "dirichlet"
    """How the visits of `cdc` are drawn, as in DPCore or as in ReservoirTTA."""
    slots: Annotated[int, Field(gt=0, le=1000)] = 3
    """The number of visits into which `cdc` splits each domain."""
    delta: PositiveFloat = 1
    """The Dirichlet δ of the lengths of those visits. The lower it is, the less even they are."""
    severity: Annotated[OneOrMore[Severity], Field(max_length=2)] | None = None
    """Replaces that of each domain's last corruption. Two values make a ramp."""
    order: Order | None = None
    imbalance: Imbalance | None = None
    repeat: PositiveInt = 1
    shuffle: bool = False
    """Whether a group's entries come in a seeded random order, new for every repeat."""

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        forms = [form for form in _FORMS if getattr(self, form) is not None]
        if len(forms) != 1:
            raise mistake(f"an entry needs exactly one of {', '.join(_FORMS)}")
        allowed = {"sequence": {"shuffle"}, "mix": {"weights"}, "markov": {"stay", "dwell"}}
        allowed["cdc"] = {"dwell", "lengths", "slots", "delta"}
        common = set() if self.sequence else {"samples", "severity", "order", "imbalance"}
        for key in sorted(self.model_fields_set - {forms[0], "repeat"} - common):
            if key not in allowed.get(forms[0], ()):
                raise mistake(f"`{key}` does not go with `{forms[0]}`", key)
        for key in "slots", "delta":
            if self.lengths == "uniform" and key in self.model_fields_set:
                raise mistake(f"`{key}` does not go with `lengths: uniform`", key)
        if (self.ramp or self.markov or self.weights) and self.samples is None:
            raise mistake("this entry needs `samples`")
        if self.markov and self.stay is None:
            raise mistake("a Markov walk needs `stay`")
        if self.weights and len(self.weights) != len(self.domains):
            raise mistake("give one weight for each domain of the mix", "weights")
        if len(set(self.domains)) < len(self.domains):
            raise mistake("a domain is named twice", forms[0])
        return self

    @property
    def domains(self) -> tuple[str, ...]:
        if self.domain is not None:
            return (self.domain,)
        return self.mix or self.ramp or self.markov or self.cdc or ()

    @property
    def name(self) -> str:
        """What plots call the segment."""
        if len(self.domains) > 3:
            return f"{'mix of' if self.mix else 'walk over'} {len(self.domains)}"
        name = (" → " if self.ramp else " + " if self.mix else " ↔ ").join(self.domains)
        return f"{name} {'→'.join(f'{s:g}' for s in self.severity)}" if self.severity else name


class Stream(Settings):
    root: Location = Location(".")
    """The folder or URL that `shards` start from."""
    domains: Annotated[dict[Name, Domain], Field(min_length=1)]
    sequence: Entries
    order: Order | None = None
    """Left out, a log plays in its own order, and other shards are shuffled."""
    imbalance: Imbalance | None = None
    unknown: OneOrMore[str] | None = None
    """Classes that the model lacks: their names, or numbers where the shards have no names."""

    @model_validator(mode="after")
    def _names_exist(self) -> Self:
        for name, domain in self.domains.items():
            if domain.base is not None and domain.base not in self.domains:
                raise mistake(unknown("domain", domain.base, self.domains), "domains", name, "base")
        for name in self.domains:
            if self.corruptions(name).count(CCC) > 1:
                raise mistake("this is made from two domains that have `ccc`", "domains", name)
        for at, entry, _ in self.segments():
            for name in entry.domains:
                if name not in self.domains:
                    raise mistake(unknown("domain", name, self.domains), *at)
            if entry.severity and not any(map(self.corruptions, entry.domains)):
                raise mistake("`severity` needs a domain that has `corrupt`", *at, "severity")
            if entry.severity and any(self.corruptions(n)[-1:] == [CCC] for n in entry.domains):
                raise mistake("`ccc` chooses its own severities", *at, "severity")
        if sum(times for _, _, times in self.segments()) > MAX_SEGMENTS:
            raise mistake(f"a stream has at most {MAX_SEGMENTS:,} segments", "sequence")
        return self

    def lineage(self, name: str) -> list[str]:
        """The domain that has the shards, then each one made from it, up to `name`."""
        names = [name]
        while (base := self.domains[names[0]].base) is not None:
            if base in names:
                raise mistake(f"{base!r} is made from itself", "domains", base, "base")
            names.insert(0, base)
        return names

    def corruptions(self, name: str) -> list[Corruption]:
        return [step for made in self.lineage(name) for step in self.domains[made].corruptions]

    def ccc_of(self, name: str) -> Ccc | None:
        return next(filter(None, (self.domains[made].ccc for made in self.lineage(name))), None)

    def segments(self) -> Iterator[tuple[KeyPath, Entry, int]]:
        """Each segment as written, with its place in the settings and how often it comes."""
        return _leaves(self.sequence, (), 1)

    def only(self, domain: str, samples: int | None) -> "Stream":
        """Return a stream of one of the domains alone. It is shuffled, even if it is a log."""
        sequence = (Entry(domain=domain, samples=samples),)
        return Stream(
            root=self.root,
            domains=self.domains,
            sequence=sequence,
            order="shuffled",
            unknown=self.unknown,
        )

    def with_default_order(self, is_log: Callable[[str], bool]) -> "Stream":
        """Fill in the `order` where it was left out. `is_log` tells which domains are logs."""
        if self.order:
            return self

        def settled(entry: Entry, at: KeyPath) -> Entry:
            if entry.sequence:
                return entry.model_copy(update={"sequence": all_settled(entry.sequence, at)})
            logs = list(filter(is_log, entry.domains))
            if entry.order or not logs:
                return entry
            if len(logs) < len(entry.domains) or entry.imbalance or self.imbalance:
                raise InputError(
                    f"{logs[0]!r} is a log, which plays in its own order, but other shards and "
                    "an `imbalance` are shuffled; give `order: stored` or `order: shuffled`",
                    at,
                )
            return entry.model_copy(update={"order": "stored"})

        def all_settled(entries: tuple[Entry, ...], at: KeyPath) -> tuple[Entry, ...]:
            return tuple(settled(e, (*at, "sequence", n)) for n, e in enumerate(entries))

        sequence = all_settled(self.sequence, ())
        unordered = [entry for _, entry, _ in self.segments() if not entry.order]
        if unordered and all(is_log(entry.domains[0]) for entry in unordered):
            return self.model_copy(update={"order": "stored"})
        return self.model_copy(update={"order": "shuffled", "sequence": sequence})

    @property
    def used_domains(self) -> list[str]:
        return list(
            dict.fromkeys(name for _, entry, _ in self.segments() for name in entry.domains)
        )

    def portable(self) -> dict[str, Any]:
        """Describe the stream without defaults, unused domains, calibrations and data's places.

        A description that has no `order` is of a shuffled stream. So describe `StreamData.stream`,
        in which a log's order has been filled in.
        """
        needed = {made for name in self.used_domains for made in self.lineage(name)}
        left_out: Any = {"shards": True, "keys": True, "ccc": {"paths", "calibrated_for"}}
        domains = {
            name: domain.model_dump(mode="json", exclude=left_out, exclude_defaults=True)
            for name, domain in self.domains.items()
            if name in needed
        }
        implied = {"root", "domains", *(["order"] if self.order == "shuffled" else [])}
        rest = self.model_dump(mode="json", exclude=implied, exclude_defaults=True)
        return {"domains": domains, **rest}


def _leaves(
    entries: tuple[Entry, ...], at: KeyPath, times: int
) -> Iterator[tuple[KeyPath, Entry, int]]:
    for number, entry in enumerate(entries):
        here = (*at, "sequence", number)
        if entry.sequence:
            yield from _leaves(entry.sequence, here, times * entry.repeat)
        else:
            yield here, entry, times * entry.repeat
