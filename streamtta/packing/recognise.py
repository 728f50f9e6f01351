"""Which layout a source has, and which of its files are to be packed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from natsort import natsorted

from streamtta.errors import InputError, some
from streamtta.packing import parquet, sheets, tars
from streamtta.packing.headers import names_paths
from streamtta.packing.walk import Tree, report_left_out, walk
from streamtta.shards.columns import column_named
from streamtta.shards.gaps import COUNT_FILE, require_whole

_BY_SUFFIX = {".npy": "arrays", ".parquet": "Parquet files", **dict.fromkeys(tars.OPENERS, "tars")}


@dataclass(frozen=True)
class Source:
    layout: str
    files: Sequence[Path] = ()
    trees: Sequence[Tree] = ()
    root: Path | None = None
    """Of a Hugging Face data set, whose files lie in folders below it."""


def recognise(given: Sequence[Path], path_column: str | None) -> Source:
    found = _by_kind_of_file(given)
    if found.layout == "list files":
        is_log = _are_a_log(found.files, path_column)
    else:
        is_log = found.layout == "Parquet files" and parquet.is_log(found.files[0], path_column)
    return replace(found, layout="logs") if is_log else found


def _are_a_log(files: Sequence[Path], path_column: str | None) -> bool:
    """Tell a log from list files, which hold only paths and the numbers of their true classes."""
    try:
        header = sheets.read_sheet(files[0], path_column or "path", names_paths).header
    except sheets.NoHeaderError:
        return False
    if len(files) == 1 and (path_column or column_named("path", header)):
        return True
    try:
        for file in files:
            sheets.read_list(file)
    except InputError:
        return True
    return False


def _by_kind_of_file(given: Sequence[Path]) -> Source:
    if missing := [path for path in given if not path.exists()]:
        raise InputError(f"there is nothing at {some(missing)}")
    if (layout := _one_layout(given)) != "folders":
        return Source(layout, given)
    trees = [walk(path) for path in given]
    return (_files_in(trees[0]) if len(trees) == 1 else None) or Source(layout, trees=trees)


def _layout_of(path: Path) -> str:
    if path.is_dir():
        return "folders"
    is_compressed_table = path.stem.lower().endswith((".csv", ".tsv", ".txt"))
    by_suffix = _BY_SUFFIX.get(path.suffix.lower(), "list files")
    return "list files" if by_suffix == "tars" and is_compressed_table else by_suffix


def _one_layout(paths: Sequence[Path]) -> str:
    layouts = set(map(_layout_of, paths))
    if len(layouts) != 1:
        raise InputError(
            f"pack takes one kind of source at a time, and got {some(sorted(layouts))}"
        )
    return layouts.pop()


def _files_in(tree: Tree) -> Source | None:
    """The arrays, tars or Parquet files that a folder stands for, unless it is class folders."""
    known = natsorted(file for file in tree.others if file.suffix.lower() in _BY_SUFFIX)
    tables = [file for file in known if file.suffix.lower() == ".parquet"]
    nested = any(file.parent != tree.root for file in tables)
    files = tables if nested else [file for file in known if file.parent == tree.root]
    if not files or (any(tree.images) and not _outweigh_images(tables, tree)):
        return None

    layout, count_file = _one_layout(files), tree.root / COUNT_FILE
    unused = {*tree.others, *_images(tree)} - {*files, count_file}
    report_left_out(tree, unused, f"which are not its {layout}")
    for folder in dict.fromkeys(file.parent for file in files) if layout != "arrays" else ():
        count = count_file.read_bytes() if layout == "tars" and count_file.is_file() else None
        names = [file.name for file in files if file.parent == folder]
        require_whole(folder, names, count, "To pack only some files, name them")
    return Source(layout, files, root=tree.root if nested else None)


def _outweigh_images(tables: Sequence[Path], tree: Tree) -> bool:
    """A data set's folder may also hold the pictures of its README."""
    if not (tables and parquet.has_images(tables[0])):
        return False
    return _bytes_in(tables) > _bytes_in(_images(tree))


def _images(tree: Tree) -> list[Path]:
    return [tree.path(*parts, name) for parts, names in tree.images.items() for name in names]


def _bytes_in(files: Sequence[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.exists())
