"""This module reads list files, which have a path and a class number on each line."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from streamtta.errors import InputError
from streamtta.packing.items import Dataset, DomainPath, Item
from streamtta.packing.numbering import Classes, Numbering
from streamtta.packing.sheets import read_list
from streamtta.shards.class_names import are_numbers
from streamtta.shards.index import NO_LABEL, key_for


class _Entry(NamedTuple):
    place: str
    """The place is the file and the line, as in `list.txt:7`."""
    path: str
    number: int

    @property
    def folder(self) -> str:
        return PurePosixPath(self.path).parent.name


def from_lists(sources: Sequence[Path], numbering: Numbering, images: Path | None) -> Dataset:
    """Make a domain of each list file. Paths are relative to `images`, or to the file's folder.

    If each class number has a folder of its own, the folders' names become the class names.
    """
    domains = _domain_paths(sources)
    lists = [_read_entries(source) for source in sources]
    labelled = [entry for entries in lists for entry in entries if entry.number != NO_LABEL]
    folders = _class_folders(labelled)
    numbering = numbering.infer_first_label(entry.number for entry in labelled)
    folder_names = None
    if folders and numbering.classes:
        _check_folders_agree(labelled, numbering.classes, numbering)
    elif folders:
        first = min(1, *folders) if numbering.first_label is None else numbering.first_label
        if list(folders) == list(range(first, first + len(folders))):
            folder_names = tuple(folders.values())
            numbering = replace(numbering, first_label=first)

    def items() -> Iterator[Item]:
        for domain, source, entries in zip(domains, sources, lists, strict=True):
            for place, path, number in entries:
                file = (images or source.parent) / path
                label = numbering.label(number, place)
                yield Item(domain, key_for(path), label, file.read_bytes, f"{place}: {file}", path)

    if not folder_names:
        return Dataset(numbering.classes, items())
    return Dataset(
        folder_names,
        items(),
        labels_are_source_numbers=False,
        source_orders_classes=not are_numbers(folder_names),
    )


def _domain_paths(sources: Sequence[Path]) -> list[DomainPath]:
    """Name each domain after its file, without `_list`. If names clash, use the files' folders."""
    if len(sources) == 1:
        return [()]
    names = [source.stem.removesuffix("_list") for source in sources]
    if len(set(names)) < len(names):
        names = [source.resolve().parent.name for source in sources]
    if len(set(names)) < len(names):
        raise InputError("two list files would make domains of the same name; rename one file")
    return [(name,) for name in names]


def _read_entries(source: Path) -> list[_Entry]:
    """Read a list file. Raise `InputError` if it names an image twice."""
    sheet = read_list(source)
    entries: dict[PurePosixPath, _Entry] = {}
    for row, path in enumerate(sheet.columns["path"]):
        entry = _Entry(sheet.place(row), path.replace("\\", "/"), int(sheet.columns["label"][row]))
        earlier = entries.setdefault(PurePosixPath(entry.path), entry)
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


def _class_folders(entries: list[_Entry]) -> dict[int, str]:
    """Return each class number's folder, if several numbers and folders match one to one."""
    pairs = sorted({(entry.number, entry.folder) for entry in entries})
    folders = dict(pairs)
    one_to_one = len(pairs) == len(folders) == len(set(folders.values()) - {""})
    return folders if one_to_one and len(folders) > 1 else {}


def _check_folders_agree(entries: list[_Entry], classes: Classes, numbering: Numbering) -> None:
    """Raise `InputError` if an image's folder and its class number point to different classes."""
    labels = {name: label for label, name in enumerate(classes)}
    for entry in entries:
        label = numbering.label(entry.number, entry.place)
        if entry.folder in labels and labels[entry.folder] != label:
            expected = labels[entry.folder] + (numbering.first_label or 0)
            raise InputError(
                f"{entry.place} gives {entry.path} the label {entry.number}, but with --classes "
                f"{entry.folder!r} is {expected}; check --first-label, or leave out --classes, and "
                "a run matches the folders' names with the model's"
            )
