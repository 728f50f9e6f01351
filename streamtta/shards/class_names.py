"""These checks of class names are used both by `pack` and by a run."""

import re
from collections.abc import Collection
from itertools import zip_longest
from unicodedata import normalize

from streamtta.errors import InputError

SPLITS = r"train(?:ing)?|test(?:ing)?|val(?:id|idation)?|dev|eval"
"""This pattern matches the usual names of a data set's splits."""


def is_split(name: str) -> bool:
    """Return whether a name, such as `train` or `val`, is usually that of a split."""
    return re.fullmatch(SPLITS, name, re.I) is not None


def are_numbers(names: Collection[str]) -> bool:
    """Return whether there are names, and all are whole numbers such as `7` or `007`."""
    return bool(names) and all(re.fullmatch(r"[0-9]{1,19}", name) for name in names)


def common_class_names(names_by_owner: dict[str, tuple[str, ...] | None]) -> tuple[str, ...] | None:
    """Return the class names that domains or folders share. Raise `InputError` if they differ.

    The keys name the domains or folders, for the message. Those without class names are ignored.
    """
    known = [(owner, names) for owner, names in names_by_owner.items() if names]
    if not known:
        return None
    first, expected = known[0]
    for owner, names in known[1:]:
        for number, pair in enumerate(zip_longest(expected, names, fillvalue="")):
            if normalize("NFC", pair[0]) != normalize("NFC", pair[1]):
                ours, theirs = (repr(name) if name else "missing" for name in pair)
                raise InputError(
                    f"class {number} is {ours} in {first}, but {theirs} in {owner}; pack the "
                    "domains together, give `pack` one list with --classes, or name the classes "
                    "that the model lacks in the stream's `unknown`"
                )
    return expected
