"""Class folders or loose images, under any number of levels of domain folders."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from natsort import natsorted

from streamtta.errors import InputError, some
from streamtta.files import is_hidden, path_text, system_path
from streamtta.packing.items import Classes, Collection, Domain, Item, Numbering, class_name
from streamtta.shards.index import NO_LABEL, key_for
from streamtta.vision.decode import RARE_SUFFIXES, SUFFIXES, UnreadableImageError, open_image

log = logging.getLogger(__name__)


# MERGED walk.py: List the files below a folder, and report those that are not packed.


Parts = tuple[str, ...]

# What systems and tools leave in any folder. `@eaDir` holds a Synology's thumbnails.
_CLUTTER = (
    *("._", ".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir"),
    *(".git", ".cache", ".ipynb_checkpoints"),
)
_READABLE = SUFFIXES | RARE_SUFFIXES
_UNREADABLE = {
    *("heic", "heif", "jxl", "jp2", "j2k", "tga", "exr", "hdr", "psd", "dcm", "dicom"),
    *("dng", "raw", "cr2", "cr3", "nef", "arw", "orf", "raf", "rw2"),
}
_HEADER_BYTES = 1 << 24


@dataclass
class Tree:
    """This lists what lies below `root`. Its names are UTF-8 text, whatever the locale."""

    root: Path
    images: dict[Parts, list[str]] = field(default_factory=dict)
    """This gives the images' names, for each folder that has some."""
    others: list[Path] = field(default_factory=list)
    folders: list[Parts] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    """Hidden files and folders, and links that lead in a circle."""

    def path(self, *parts: str) -> Path:
        return self.root.joinpath(*map(system_path, parts))


def walk(root: Path) -> Tree:
    tree = Tree(root)
    _visit(tree, (), (root.resolve(),))
    return tree


def _visit(tree: Tree, parts: Parts, above: tuple[Path, ...]) -> None:
    tree.folders.append(parts)
    try:
        entries = sorted(os.scandir(tree.path(*parts)), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    split = (path_text(entry.name).rpartition(".") for entry in entries)
    stems = {stem for stem, _, suffix in split if suffix.lower() in _READABLE}
    for entry in entries:
        name = path_text(entry.name)
        if is_hidden(name) or name in _CLUTTER:
            tree.skipped += [] if name.startswith(_CLUTTER) else [Path(entry)]
        elif os.path.isdir(entry):
            real = Path(entry).resolve()
            if any(folder.is_relative_to(real) for folder in above):
                tree.skipped.append(Path(entry))
            else:
                _visit(tree, (*parts, name), (*above, real))
        elif _is_image(Path(entry), name, stems):
            tree.images.setdefault(parts, []).append(name)
        else:
            tree.others.append(Path(entry))


def _is_image(file: Path, name: str, stems: set[str]) -> bool:
    """Tell what may be a sample. One that cannot be decoded then stops `pack`, and is not lost."""
    stem, dot, suffix = name.rpartition(".")
    if not dot:
        if not file.is_file():
            return False
        with suppress(OSError, UnreadableImageError), file.open("rb") as opened:
            return bool(open_image(opened.read(_HEADER_BYTES)))
        return False
    # A camera saves its raw file beside the JPEG of the same picture.
    return suffix.lower() in _READABLE or (suffix.lower() in _UNREADABLE and stem not in stems)


def report_left_out(tree: Tree, files: Iterable[Path], why: str) -> None:
    """Name a few files of each suffix, so that many sidecar files do not hide the others."""
    kinds = defaultdict[str, list[Path]](list)
    for file in natsorted(files):
        kinds[file.suffix.lower()].append(file.relative_to(tree.root))
    if kinds:
        lines = [some(kind) for kind in sorted(kinds.values(), key=len, reverse=True)]
        count = sum(map(len, kinds.values()))
        log.info(
            f"Left out {count:,} of the files in {tree.root}, {why}:"
            + "".join(f"\n  {line}" for line in lines[:20])
            + "\n  and others" * (len(lines) > 20)
        )
    if tree.skipped:
        log.info(
            f"Left out {len(tree.skipped):,} hidden names or links to a folder above them: "
            f"{some(tree.skipped)}"
        )


_NO_CLASS = re.compile(r"(jpe?g)?(images?|imgs?)|pics|pictures|frames|data|files", re.I)


class _DomainFolder(NamedTuple):
    tree: Tree
    parts: Parts
    classes: dict[str, list[Parts]]
    """Each class's folders that hold images."""


def from_folders(
    trees: Sequence[Tree], numbering: Numbering, depth: int | None, unlabelled: bool
) -> Collection:
    """List the images. `depth` counts the levels of domain folders, which are usually found."""
    places: dict[Domain, _DomainFolder] = {}
    unlabelled = unlabelled or all(len(parts) == (depth or 0) for t in trees for parts in t.images)
    for tree in trees:
        levels = _levels(tree, depth, unlabelled)
        prefix = (path_text(tree.root.resolve().name),) * (len(trees) > 1)
        for parts in natsorted(tree.images):
            above = parts[:levels]
            place = places.setdefault(prefix + above, _DomainFolder(tree, above, {}))
            if place.tree is not tree:
                first, second = place.tree.path(*place.parts), tree.path(*above)
                raise InputError(f"{first} and {second} would be one domain; rename one")
            place.classes.setdefault("" if unlabelled else parts[levels], []).append(parts)
        report_left_out(tree, tree.others, "which are no images")

    if unlabelled:
        return _without_labels(places, numbering)
    found = {name for place in places.values() for name in place.classes}
    classes, labels = numbering.by_name(
        found if numbering.classes else found | _empty_classes(places)
    )
    _report_absent_classes(places, classes, labels)
    items = (item for domain, place in places.items() for item in _items(domain, place, labels))
    return Collection(classes, items, has_own_numbers=False)


def _without_labels(places: dict[Domain, _DomainFolder], numbering: Numbering) -> Collection:
    """Make a log of the images, whose only column is `path`."""
    items = [i for domain, place in places.items() for i in _items(domain, place, {"": NO_LABEL})]
    table = pa.table({"path": [class_name(item.path or "") for item in items]})
    rows = (item._replace(row=row) for row, item in enumerate(items))
    return Collection(numbering.classes, rows, log=table)


def _items(domain: Domain, place: _DomainFolder, labels: dict[str, int]) -> Iterator[Item]:
    for name in sorted(place.classes):
        for parts in place.classes[name]:
            for image in natsorted(sorted(place.tree.images[parts])):
                file = place.tree.path(*parts, image)
                path = "/".join((*parts[len(place.parts) :], image))
                yield Item(domain, key_for(path), labels[name], file.read_bytes, str(file), path)


def _levels(tree: Tree, depth: int | None, unlabelled: bool) -> int:
    if not tree.images:
        others = f", only {some([file.name for file in tree.others])}" if tree.others else ""
        raise InputError(f"{tree.root} holds no images, arrays, Parquet files or tars{others}")
    if unlabelled:
        if strays := [tree.path(*parts) for parts in tree.images if len(parts) < (depth or 0)]:
            raise InputError(f"there are images above the domain folders, in {some(strays)}")
        return depth or 0
    images_at = Counter[int]()
    for parts, images in tree.images.items():
        images_at[len(parts)] += len(images)
    levels = max(images_at.most_common(1)[0][0] - 1, 0) if depth is None else depth
    if strays := [tree.path(*parts) for parts in tree.images if len(parts) <= levels]:
        raise InputError(
            f"there are images outside any class folder, in {some(strays)}; move them, "
            "say with --depth how many levels of folders are domains, or with --unlabelled that "
            "no folder is a class"
        )
    if depth is None and levels and all(_NO_CLASS.fullmatch(p[levels]) for p in tree.images):
        return levels - 1  # Tiny ImageNet has `<class>/images/`
    return levels


def _empty_classes(places: dict[Domain, _DomainFolder]) -> set[str]:
    """Name the folders beside the classes that hold no file at all. Each keeps its number."""
    empty = set()
    for tree in {id(place.tree): place.tree for place in places.values()}.values():
        others = {file.parent.relative_to(tree.root).parts for file in tree.others}
        filled = {*tree.images, *(tuple(map(path_text, parts)) for parts in others)}
        above_files = {parts[:end] for parts in filled for end in range(len(parts) + 1)}
        domains = {place.parts for place in places.values() if place.tree is tree}
        empty |= {p[-1] for p in tree.folders if p not in above_files and p[:-1] in domains}
    return empty


def _report_absent_classes(
    places: dict[Domain, _DomainFolder], classes: Classes, labels: dict[str, int]
) -> None:
    for place in places.values():
        present = {labels[name] for name in place.classes}
        if absent := [name for label, name in enumerate(classes) if label not in present]:
            log.info(f"{place.tree.path(*place.parts)} has no images of the classes {some(absent)}")
