"""This module lists ImageNet's classes, whose folders are named by WordNet ids like n01440764."""

import re
from collections.abc import Sequence
from functools import cache

CLASSES = 1000


def ids() -> tuple[str, ...]:
    """Return the WordNet ids, in the order of a published model's outputs."""
    return tuple(_words())


def are_ids(names: Sequence[str]) -> bool:
    """Return whether every name is the WordNet id of an ImageNet class."""
    return all(map(word_for, names))


def are_words(names: Sequence[str]) -> bool:
    """Return whether these are the English names of ImageNet's classes, in their usual order.

    Libraries reword some classes, so it is enough that more than half of the names match.
    """
    pairs = zip(_words().values(), names, strict=True)
    return sum(word.casefold() in name.casefold() for word, name in pairs) > CLASSES / 2


def word_for(name: str) -> str | None:
    """Return the English name for an ImageNet class's WordNet id, or None for any other name."""
    return _words().get(name) if re.fullmatch(r"n\d{8}", name) else None


@cache
def _words() -> dict[str, str]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return {n: info.label_name_to_description(n).partition(",")[0] for n in info.label_names()}
