"""What every layout hands to the writer."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

import pyarrow as pa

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
