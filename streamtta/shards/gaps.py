"""This module refuses a set of files that is not all that its names or its count declare."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import pairwise

from streamtta.errors import InputError, some

COUNT_FILE = "nshards.txt"
"""clip-benchmark writes the number of shards here."""

Series = tuple[str, int | None]
"""What comes before the number in some files' names, and the total that the names state."""


def require_whole(
    place: object, names: Collection[str], count_file: bytes | None, advice: str
) -> None:
    """Stop if some parts of a data set are missing.

    Args:
        place: The folder, for the message.
        names: The shards, or other parts, that were found there.
        count_file: The content of its `COUNT_FILE`, if it has one.
        advice: A sentence that says how to use only the files that are there.
    """
    if stated := re.search(rb"\d{1,9}", count_file or b""):
        if int(stated[0]) != len(names):
            raise InputError(
                f"{COUNT_FILE} in {place} says {int(stated[0]):,} shards, but {len(names):,} "
                f"were found. Copy the folder again. {advice}"
            )
    elif gaps := _gaps(names):
        raise InputError(f"{place} lacks {some(gaps)}. Copy the folder again. {advice}")


def numbered(name: str) -> tuple[Series, int] | None:
    """Split a name such as `7.tar`, `serial_00007.tar` or `train-00007-of-00012.parquet`."""
    if part := re.match(r"(.*?)(\d{1,9})-of-(\d{1,9})", name):
        return (part[1], int(part[3])), int(part[2])
    if part := re.fullmatch(r"(.*?)(\d{1,9})\.\D*", name):
        return (part[1], None), int(part[2])
    return None


def _gaps(names: Iterable[str]) -> list[str]:
    numbers_in = defaultdict[Series, set[int]](set)
    for series, number in filter(None, map(numbered, names)):
        numbers_in[series].add(number)
    gaps = []
    for (stem, total), numbers in numbers_in.items():
        if total and len(numbers) < total:
            gaps.append(f"{total - len(numbers)} of the {total} files {stem}*")
        elif min(numbers) <= 1:  # other numbers, such as dates, need not be a count
            steps = pairwise(sorted(numbers))
            gaps += [_span(stem, one + 1, other - 1) for one, other in steps if other > one + 1]
    return gaps


def _span(stem: str, first: int, last: int) -> str:
    numbers = f"number {first}" if first == last else f"numbers {first} to {last}"
    return f"{numbers} of {stem}*" if stem else numbers
