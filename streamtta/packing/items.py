"""What every layout hands to the writer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from streamtta.errors import InputError, some

Domain = tuple[str, ...]
"""Its folders below the output: none for the only domain, and two for `fog/5`."""


class Item(NamedTuple):
    domain: Domain
    key: str
    label: int
    read: Callable[[], bytes]
    origin: str
    """Where a user finds it, for messages."""
    path: str | None = None
    """The original path, which is kept in the shard."""


@dataclass(frozen=True)
class Collection:
    classes: tuple[str, ...] | None
    items: Iterable[Item]
    """One domain after the other."""
    warnings: tuple[str, ...] = ()


def class_numbers(found: Iterable[str], classes: tuple[str, ...]) -> dict[str, int]:
    numbers = {name: number for number, name in enumerate(classes)}
    if strangers := sorted(set(found) - set(numbers)):
        raise InputError(f"the list given with --classes lacks {some(strangers)}")
    return numbers
