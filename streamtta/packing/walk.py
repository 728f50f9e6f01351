"""List the files below a folder, and report those that are not packed."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from natsort import natsorted

from streamtta.errors import InputError, some
from streamtta.files import is_hidden, path_text, system_path
from streamtta.vision.decode import RARE_SUFFIXES, SUFFIXES, UnreadableImageError, open_image

log = logging.getLogger(__name__)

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
