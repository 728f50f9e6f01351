"""Read a log's labels as people type them: as names, as numbers, or not at all."""

import logging

from streamtta.errors import InputError, some
from streamtta.packing.numbering import Classes, Numbering
from streamtta.packing.sheets import MISSING, Place, whole_number
from streamtta.shards.members import NO_LABEL
from streamtta.stream.labels import numbers_of

log = logging.getLogger(__name__)


def read_labels(
    cells: list[str], numbering: Numbering, place: Place
) -> tuple[Classes | None, dict[str, int]]:
    """Return the classes, and the label that each distinct cell stands for."""
    rows = {cell: row for row, cell in reversed(list(enumerate(cells)))}
    listed = numbering.classes or ()
    labels = {cell: NO_LABEL for cell in rows if cell in MISSING and cell not in listed}
    numbers = {cell: number for cell in rows if (number := whole_number(cell)) is not None}
    labels |= {
        cell: NO_LABEL for cell, n in numbers.items() if n == NO_LABEL and cell not in listed
    }
    numbers = {cell: number for cell, number in numbers.items() if cell not in labels}
    if set(numbers) <= set(listed):  # Classes may be called by numbers, as speed limits are.
        numbers = {}
    numbering = numbering.for_numbers(numbers.values())
    labels |= {cell: numbering.label(n, place(rows[cell])) for cell, n in numbers.items()}
    if not (names := sorted(set(rows) - set(labels), key=rows.__getitem__)):
        return numbering.classes, labels
    if numbers and not listed:
        numbered = min(numbers, key=rows.__getitem__)
        raise InputError(
            f"{place(rows[names[0]])} has a name as its label, {names[0]!r}, and "
            f"{place(rows[numbered])} a number, {numbered}; say how they match with --classes"
        )
    if listed:
        found = zip(names, numbers_of(tuple(names), listed), strict=True)
        labels |= {name: label for name, label in found if label is not None}
        names = [name for name in names if name not in labels]
    classes, by_name = numbering.by_name(names, lambda name: place(rows[name]))
    if not listed:
        log.info(
            f"The labels name {some(list(map(repr, classes)))}. A model that names its classes is "
            "matched with them by name; for any other, list all its classes in order with --classes"
        )
    return listed or classes, labels | by_name


def is_name(cell: str, classes: Classes | None) -> bool:
    return cell in (classes or ()) or (cell not in MISSING and whole_number(cell) is None)
