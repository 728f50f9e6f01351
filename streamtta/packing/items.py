"""What every layout hands to the writer."""

import re
from collections import abc, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self
from unicodedata import normalize
from urllib.parse import quote

import pyarrow as pa
from natsort import natsorted

from streamtta.errors import InputError, some
from streamtta.shards.class_names import are_numbers
from streamtta.shards.index import NO_LABEL

Domain = tuple[str, ...]
"""A domain is its folders below the output: none for the only domain, and two for `fog/5`."""


class Item(NamedTuple):
    domain: Domain
    key: str
    label: int
    """`NO_LABEL` for a sample that is meant to have none."""
    read: Callable[[], bytes]
    origin: str
    """Where a user finds it, for messages."""
    path: str | None = None
    """The original path, which is kept in the shard."""
    row: int | None = None
    """This is its row in the collection's `log`."""


@dataclass(frozen=True)
class Collection:
    classes: tuple[str, ...] | None
    items: Iterable[Item]
    """The items come one domain after the other."""
    has_own_numbers: bool = True
    """Whether the labels are bare numbers from the source, and not places in a list of names."""
    log: pa.Table | None = None
    """The items' columns. A collection that has them plays in its own order."""
    domain_column: str | None = None
    has_own_order: bool = False
    """Whether the source gave each class name its number, so that `pack` did not sort them."""


def class_name(name: str) -> str:
    """Write bytes that are not UTF-8 as `%E9` and the like, since tables hold only text."""
    return re.sub("[\udc80-\udcff]", lambda byte: quote(byte[0], errors="surrogateescape"), name)


# MERGED numbering.py: From the class names or numbers in a source to the labels in the shards.


ClassOrder = Literal["numeric", "alphabetical"]
Classes = tuple[str, ...]

FROM_0_OR_1 = (
    "the lowest label is 1, so the list given with --classes may start at label 0 or at label 1; "
    "say which with --first-label"
)
_MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Numbering:
    """This is what the user said about the classes. A run settles the rest with the model."""

    classes: Classes | None = None
    order: ClassOrder | None = None
    first_label: int | None = None

    def for_numbers(self, numbers: Iterable[int]) -> Self:
        """Count from 1 if the numbers go from 1 to the length of the list of classes."""
        found = set(numbers) - {NO_LABEL}
        ends = min(found, default=0), max(found, default=0)
        if self.first_label is None and ends == (1, len(self.classes or ())):
            return replace(self, first_label=1)
        return self

    def label(self, number: int, origin: object) -> int:
        """Return the label for one of a source's own numbers."""
        if number == NO_LABEL:
            return NO_LABEL
        first = self.first_label or 0
        if not 0 <= number - first < 2**31:
            raise InputError(
                f"{origin} has label {number}, but classes count from {first} (see "
                "--first-label), and only -1 stands for no label"
            )
        return number - first

    def by_name(
        self, found: abc.Collection[str], place: Callable[[str], str] | None = None
    ) -> tuple[Classes, dict[str, int]]:
        """Number a source's names. Return all the classes in order, and each name's label."""
        names = _one_spelling(found)
        distinct = sorted(set(names.values()))  # as torchvision numbers them
        counted = self.first_label is not None and not (self.order or self.classes)
        if (self.order == "numeric" or counted) and are_numbers(distinct):
            return self._by_own_number(distinct)
        classes = self.classes or tuple(
            natsorted(distinct) if self.order == "numeric" else distinct
        )
        labels = {_composed(name): label for label, name in enumerate(classes)}
        if strangers := [name for name in distinct if _composed(name) not in labels]:
            first = next(found for found, name in names.items() if name == strangers[0])
            raise InputError(
                (f"{place(first)}: " if place else "")
                + f"the list given with --classes lacks {some(strangers)}; add classes that the "
                "model lacks at its end, and name them in the stream's `unknown`"
            )
        return classes, {found: labels[_composed(name)] for found, name in names.items()}

    def settles(self, classes: Classes) -> bool:
        """Return whether the user has chosen the order that `by_name` gave these classes."""
        if self.classes or self.order == "alphabetical":
            return True
        if not are_numbers(classes):
            return self.order == "numeric"
        return self.first_label is not None or (self.order == "numeric" and int(classes[0]) == 0)

    def _by_own_number(self, names: list[str]) -> tuple[Classes, dict[str, int]]:
        numbering = self.for_numbers(map(int, names))
        if numbering.first_label is None and min(map(int, names)) == 1:
            if self.classes:
                raise InputError(FROM_0_OR_1)
            numbering = replace(self, first_label=1)  # for now, since the names keep the numbers
        labels = {name: numbering.label(int(name), f"class {name!r}") for name in names}
        named = {label: name for name, label in labels.items()}
        if twins := [name for name in names if named[labels[name]] != name]:
            raise InputError(f"{twins[0]!r} and {named[labels[twins[0]]]!r} are one number")
        if (highest := max(named)) >= _MAX_CLASSES:
            raise InputError(f"{named[highest]!r} is too high for a label; list them in --classes")
        first = numbering.first_label or 0
        numbers = (named.get(label, str(label + first)) for label in range(highest + 1))
        return self.classes or tuple(numbers), labels


def _composed(name: str) -> str:
    return normalize("NFC", name)


def _one_spelling(found: Iterable[str]) -> dict[str, str]:
    """macOS writes `é` as two characters, and other systems as one."""
    spellings = defaultdict[str, list[str]](list)
    for name in found:
        spellings[_composed(class_name(name))].append(name)
    return {
        name: class_name(name) if len(names) == 1 else composed
        for composed, names in spellings.items()
        for name in names
    }
