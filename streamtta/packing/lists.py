"""List files: a path and a class number on each line."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from streamtta.errors import InputError
from streamtta.files import read_lines
from streamtta.packing.items import Collection, Item
from streamtta.shards.members import key_for


def from_lists(
    sources: Sequence[Path], classes: tuple[str, ...] | None, images: Path | None, first_label: int
) -> Collection:
    """Each file is a domain, named as the file is, less any `_list`."""
    names = [source.stem.removesuffix("_list") for source in sources]
    if len(set(names)) < len(names):
        names = [source.resolve().parent.name for source in sources]
    if len(set(names)) < len(names):
        raise InputError("two list files would make domains of one name; rename one")
    folders = {
        (label, PurePosixPath(path).parent.name)
        for source in sources
        for _, path, label in _entries(source, first_label)
    }
    items = (
        Item(
            (name,) if len(sources) > 1 else (),
            key_for(path),
            label,
            ((images or source.parent) / path).read_bytes,
            f"{source}:{number}: {(images or source.parent) / path}",
            path,
        )
        for name, source in zip(names, sources, strict=True)
        for number, path, label in _entries(source, first_label)
    )
    warnings: tuple[str, ...] = ()
    if first_label == 0 and folders and min(folders)[0] == 1:
        warnings = ("no label is 0; if they count from 1, pack again with --first-label 1",)
    return Collection(classes or _names_from_folders(folders), items, warnings)


def _entries(source: Path, first_label: int) -> Iterator[tuple[int, str, int]]:
    for number, line in read_lines(source):
        if not (entry := re.fullmatch(r"(.*\S)\s+([0-9]{1,9})", line)):
            raise InputError(
                f"{source}:{number}: expected a path and a class number: {line[:80]!r}"
            )
        if (label := int(entry[2]) - first_label) < 0:
            raise InputError(f"{source}:{number}: label {entry[2]} is below --first-label")
        yield number, entry[1].replace("\\", "/"), label


def _names_from_folders(pairs: set[tuple[int, str]]) -> tuple[str, ...] | None:
    """The folders name the classes only if each number has one, and each has its own."""
    labels, names = [label for label, _ in sorted(pairs)], [name for _, name in sorted(pairs)]
    one_to_one = labels == list(range(len(set(names)))) and all(names)
    return tuple(names) if one_to_one else None
