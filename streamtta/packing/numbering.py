"""This module turns a source's class names or class numbers into labels, which count from 0."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self
from unicodedata import normalize
from urllib.parse import quote

from natsort import natsorted

from streamtta.errors import InputError, first_few
from streamtta.shards.class_names import are_numbers
from streamtta.shards.index import NO_LABEL

ClassOrder = Literal["numeric", "alphabetical"]
Classes = tuple[str, ...]

FIRST_LABEL_IS_UNCLEAR = (
    "the lowest label is 1, so the list given with --classes may start at label 0 or at label 1; "
    "say which with --first-label"
)
_MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Numbering:
    """A numbering holds the options `--classes`, `--class-order` and `--first-label`.

    If these options leave the class numbers open, a run later infers the numbers from the model.
    """

    classes: Classes | None = None
    order: ClassOrder | None = None
    first_label: int | None = None

    def infer_first_label(self, numbers: Iterable[int]) -> Self:
        """Return a numbering that counts from 1 if the numbers go from 1 to the class count."""
        found = set(numbers) - {NO_LABEL}
        lowest, highest = min(found, default=0), max(found, default=0)
        if self.first_label is None and lowest == 1 and highest == len(self.classes or ()):
            return replace(self, first_label=1)
        return self

    def label(self, number: int, origin: object) -> int:
        """Return the label for one of the source's class numbers. `origin` is for messages."""
        if number == NO_LABEL:
            return NO_LABEL
        first = self.first_label or 0
        if not 0 <= number - first < 2**31:
            raise InputError(
                f"{origin} has label {number}, but classes count from {first} (see "
                "--first-label), and only -1 means no label"
            )
        return number - first

    def label_names(
        self, names: Collection[str], origin_of: Callable[[str], str] | None = None
    ) -> tuple[Classes, dict[str, int]]:
        """Return all the classes in order, and the label for each of the source's class names.

        Args:
            names: The class names, as the source spells them.
            origin_of: Says where the source uses a name, for messages.
        """
        class_of = _unify_spellings(names)
        found = sorted(set(class_of.values()))  # torchvision's `ImageFolder` sorts them as text.
        has_only_first_label = self.first_label is not None and not (self.order or self.classes)
        if (self.order == "numeric" or has_only_first_label) and are_numbers(found):
            return self._label_numeric_names(found)

        classes = self.classes or tuple(natsorted(found) if self.order == "numeric" else found)
        labels = {normalize("NFC", name): label for label, name in enumerate(classes)}
        if unlisted := [name for name in found if normalize("NFC", name) not in labels]:
            example = next(name for name in class_of if class_of[name] == unlisted[0])
            prefix = f"{origin_of(example)}: " if origin_of else ""
            raise InputError(
                f"{prefix}the list given with --classes lacks {first_few(unlisted)}; add classes "
                "that the model lacks at its end, and name them in the stream's `unknown`"
            )
        return classes, {name: labels[normalize("NFC", class_of[name])] for name in class_of}

    def fixes_order_of(self, classes: Classes) -> bool:
        """Return whether the user chose the order that `label_names` gave these classes."""
        if self.classes or self.order == "alphabetical":
            return True
        if not are_numbers(classes):
            return self.order == "numeric"
        return self.first_label is not None or (self.order == "numeric" and int(classes[0]) == 0)

    def _label_numeric_names(self, names: list[str]) -> tuple[Classes, dict[str, int]]:
        """Do what `label_names` does, but take a name such as `7` as the class's number."""
        numbering = self.infer_first_label(map(int, names))
        if numbering.first_label is None and min(map(int, names)) == 1:
            if self.classes:
                raise InputError(FIRST_LABEL_IS_UNCLEAR)
            # A run can correct this guess, because the class names keep the original numbers.
            numbering = replace(self, first_label=1)
        labels = {name: numbering.label(int(name), f"class {name!r}") for name in names}
        name_of = {label: name for name, label in labels.items()}
        for name, label in labels.items():
            if name_of[label] != name:
                raise InputError(f"{name!r} and {name_of[label]!r} are the same number")
        highest = max(name_of)
        if highest >= _MAX_CLASSES:
            raise InputError(
                f"{name_of[highest]!r} is too high for a label; list the classes with --classes"
            )
        first = numbering.first_label or 0
        all_names = (name_of.get(label, str(label + first)) for label in range(highest + 1))
        return self.classes or tuple(all_names), labels


def escape_non_utf8(name: str) -> str:
    """Write a file name's bytes that are not UTF-8 as `%E9` and the like, so that it is text."""
    return re.sub("[\udc80-\udcff]", lambda byte: quote(byte[0], errors="surrogateescape"), name)


def _unify_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each name to its class's name, which all Unicode spellings of the name share.

    macOS writes `é` as two characters, and other systems write it as one.
    """
    spellings = defaultdict[str, list[str]](list)
    for name in names:
        spellings[normalize("NFC", escape_non_utf8(name))].append(name)
    return {
        name: escape_non_utf8(name) if len(variants) == 1 else composed
        for composed, variants in spellings.items()
        for name in variants
    }
