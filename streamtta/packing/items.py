"""These types describe the images that a layout hands to the writer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

DomainPath = tuple[str, ...]
"""A domain's path lists its folders below the output, as in `("fog", "5")`.

The path is empty if the source has only one domain.
"""


class Item(NamedTuple):
    """An item is one image that is to be packed."""

    domain: DomainPath
    key: str
    label: int
    """The label is `NO_LABEL` if the sample is meant to have none."""
    read: Callable[[], bytes]
    """This function returns the encoded image."""
    origin: str
    """Messages use the origin to say where the image came from, as in `list.txt:7: cat/1.jpg`."""
    path: str | None = None
    """The image's original path is kept in the shard."""
    row: int | None = None
    """This is the number of the item's row in `Dataset.log`."""


@dataclass(frozen=True)
class Dataset:
    """A data set is everything that one call of `pack` writes."""

    classes: tuple[str, ...] | None
    items: Iterable[Item]
    """The items are grouped by domain."""
    labels_are_source_numbers: bool = True
    """This is true if the source gave the labels as bare numbers, and false if it named classes."""
    source_orders_classes: bool = False
    """This is true if the source numbered its class names, so that `pack` did not sort them."""
    log: pa.Table | None = None
    """This table has a row for each item. A data set that has a log plays in stored order."""
    domain_column: str | None = None
    """This column of the log names each sample's domain."""
