"""List files, which have a path and a class number on each line."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from streamtta.errors import InputError
from streamtta.files import path_text, system_path
from streamtta.packing.items import Classes, Collection, Item, Numbering
from streamtta.packing.sheets import read_list
from streamtta.shards.class_names import are_numbers
from streamtta.shards.index import NO_LABEL, key_for


class _Entry(NamedTuple):
    place: str
    path: str
    number: int


def from_lists(sources: Sequence[Path], numbering: Numbering, images: Path | None) -> Collection:
    """Make a domain of each file, named as the file is, less any `_list`."""
    names = [source.stem.removesuffix("_list") for source in sources]
    if len(set(names)) < len(names):
        names = [source.resolve().parent.name for source in sources]
    if len(set(names)) < len(names):
        raise InputError("two list files would make domains of one name; rename one")
    listed = [_entries(source) for source in sources]
    labelled = [entry for entries in listed for entry in entries if entry.number != NO_LABEL]
    folders = _class_folders(labelled)
    numbering = numbering.for_numbers(entry.number for entry in labelled)
    classes = numbering.classes
    if classes and folders:
        _require_agreement(labelled, classes, numbering)
    elif folders:
        first = min(1, *folders) if numbering.first_label is None else numbering.first_label
        if list(folders) == list(range(first, first + len(folders))):
            classes, numbering = tuple(folders.values()), replace(numbering, first_label=first)

    def items() -> Iterator[Item]:
        for name, source, entries in zip(names, sources, listed, strict=True):
            domain = (path_text(name),) * (len(sources) > 1)
            for place, path, number in entries:
                file = (images or source.parent) / system_path(path)
                label = numbering.label(number, place)
                yield Item(domain, key_for(path), label, file.read_bytes, f"{place}: {file}", path)

    if numbering.classes or not classes:
        return Collection(classes, items())
    return Collection(classes, items(), False, has_own_order=not are_numbers(classes))


def _entries(source: Path) -> list[_Entry]:
    sheet = read_list(source)
    entries: dict[str, _Entry] = {}
    for row, path in enumerate(sheet.columns["path"]):
        entry = _Entry(sheet.place(row), path.replace("\\", "/"), int(sheet.columns["label"][row]))
        earlier = entries.setdefault(str(PurePosixPath(entry.path)), entry)
        if earlier.number != entry.number:
            raise InputError(
                f"{entry.place} gives {entry.path} the label {entry.number}, and {earlier.place} "
                f"gives it {earlier.number}; keep one"
            )
        if earlier is not entry:
            raise InputError(
                f"{entry.place} repeats {earlier.place}, so {entry.path} would count as two "
                "images; delete the repeats, or to play them all, pack the file as a log with the "
                "header `path,label`"
            )
    return list(entries.values())


def _folder(entry: _Entry) -> str:
    return PurePosixPath(entry.path).parent.name


def _class_folders(entries: list[_Entry]) -> dict[int, str]:
    """Return each number's folder, if there are several and each number has one of its own."""
    pairs = sorted({(entry.number, _folder(entry)) for entry in entries})
    folders = dict(pairs)
    one_to_one = len(pairs) == len(folders) == len(set(folders.values()) - {""})
    return folders if one_to_one and len(folders) > 1 else {}


def _require_agreement(entries: list[_Entry], classes: Classes, numbering: Numbering) -> None:
    """Stop where a class's folder is named after another class than its number stands for."""
    labels = {name: label for label, name in enumerate(classes)}
    for entry in entries:
        label = numbering.label(entry.number, entry.place)
        if (by_name := labels.get(_folder(entry), label)) != label:
            raise InputError(
                f"{entry.place} gives {entry.path} the label {entry.number}, but with --classes "
                f"{_folder(entry)!r} is {by_name + entry.number - label}; check --first-label, or "
                "leave out --classes, and a run matches the folders' names with the model's"
            )
