"""`pack`: images as people keep them become shards and a stream file."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args
from unicodedata import normalize

from natsort import natsorted

from streamtta.errors import InputError, some, unknown
from streamtta.files import PathLike, atomic_folder, read_lines
from streamtta.packing import arrays, folders, lists, logs, parquet, sheets, tars
from streamtta.packing.folders import Tree, report_left_out, walk
from streamtta.packing.headers import names_paths
from streamtta.packing.items import ClassOrder, Numbering
from streamtta.packing.times import Clock, DateOrder, TimeUnit
from streamtta.packing.writer import write_domains
from streamtta.shards.columns import column_named
from streamtta.shards.index import Members
from streamtta.shards.locate import COUNT_FILE, require_whole
from streamtta.vision.decode import PixelRange

# MERGED recognise.py: Which layout a source has, and which of its files are to be packed.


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


def pack(
    source: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    classes: PathLike | None = None,
    class_order: ClassOrder | None = None,
    depth: int | None = None,
    images: PathLike | None = None,
    first_label: int | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    domain_column: str | None = None,
    time_column: str | None = None,
    date_order: DateOrder | None = None,
    time_zone: str | None = None,
    time_unit: TimeUnit | None = None,
    unlabelled: bool = False,
    pixel_range: tuple[float, float] | None = None,
    shard_size: int = 5000,
    skip_unreadable: bool = False,
) -> dict[str, int]:
    """Turn images into WebDataset shards, with a `stream.yaml` that plays them.

    Args:
        source: Class folders or a tree of them, a folder of images, a log, list files,
            CIFAR-C arrays, a Hugging Face data set or its Parquet files, or compressed tars.
        out: A new or empty folder. Only you can read a new one.
        classes: A file of the class names, one to a line, in the model's order.
        class_order: How names such as `2` and `10` are numbered: `"numeric"`, or `"alphabetical"`
            as by `ImageFolder`. Left out, a run settles it with the model, or stops.
        depth: The levels of domain folders above the class folders.
        images: Where the paths of a list or a log start. By default, beside it.
        first_label: The number of the first class in the source, where that is not evident.
        image_column: The column or tar member of the images.
        label_column: The column or tar member of the labels.
        domain_column: The column that names domains.
        time_column: A log's column of times.
        date_order: How a log writes a date such as 01/02/2024: `"dmy"`, `"mdy"` or `"ymd"`.
        time_zone: The zone of a log's times, such as `"Europe/Berlin"`.
        time_unit: What a log's times count, where they are numbers whose size does not tell:
            `"seconds"`, `"milliseconds"` or `"days"`.
        unlabelled: Whether folders are no classes, and tars and tables may lack labels.
        pixel_range: The values of black and white in images of more than 8 bits.
        shard_size: The number of samples in a shard.
        skip_unreadable: Whether to leave out images that cannot be read, instead of stopping.

    Returns:
        The number of samples in each domain.

    >>> from pathlib import Path
    >>> from PIL import Image
    >>> for folder in "day/cat", "day/dog", "night/cat", "night/dog":
    ...     Path("photos", folder).mkdir(parents=True)
    ...     Image.new("RGB", (32, 32)).save(f"photos/{folder}/1.png")
    >>> streamtta.pack("photos", "shards")
    {'day': 2, 'night': 2}
    """
    given = [Path(source)] if isinstance(source, str | os.PathLike) else list(map(Path, source))
    out = Path(out).resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} already holds something; remove it, or choose another --out")
    if class_order not in (None, *get_args(ClassOrder)):
        raise InputError(unknown("class order", str(class_order), get_args(ClassOrder)))
    if shard_size < 1:
        raise InputError("--shard-size must be at least 1")
    pixel_range = pixel_range and _checked_range(pixel_range)
    numbering = Numbering(
        _read_classes(Path(classes)) if classes else None, class_order, first_label
    )

    found = recognise(given, image_column)
    for flag, value, layouts in (
        ("--class-order", class_order, ("folders", "Parquet files", "logs")),
        ("--depth", depth, ("folders",)),
        ("--images", images, ("list files", "logs")),
        ("--image-column", image_column, ("tars", "Parquet files", "logs")),
        ("--label-column", label_column, ("tars", "Parquet files", "logs")),
        ("--domain-column", domain_column, ("Parquet files", "logs")),
        ("--time-column", time_column, ("logs",)),
        ("--date-order", date_order, ("logs",)),
        ("--time-zone", time_zone, ("logs",)),
        ("--time-unit", time_unit, ("logs",)),
        ("--unlabelled", unlabelled or None, ("folders", "tars", "Parquet files", "logs")),
    ):
        if value is not None and found.layout not in layouts:
            raise InputError(f"{flag} does not apply to {found.layout}; leave it out")

    start = Path(images) if images else None
    if found.layout == "folders":
        collection = folders.from_folders(found.trees, numbering, depth, unlabelled)
    elif found.layout == "logs":
        named = logs.LogColumns(image_column, label_column, time_column, domain_column)
        clock = Clock(date_order, time_zone, time_unit)
        collection = logs.from_logs(found.files, numbering, named, clock, start)
    elif found.layout == "list files":
        collection = lists.from_lists(found.files, numbering, start)
    elif found.layout == "arrays":
        collection = arrays.from_arrays(found.files, numbering)
    elif found.layout == "tars":
        members = Members(image_column, label_column, unlabelled=unlabelled)
        collection = tars.from_tars(found.files, numbering, members)
    else:
        columns = parquet.Columns(image_column, label_column, domain_column, unlabelled)
        collection = parquet.from_parquet(found.files, numbering, columns, found.root)
    with atomic_folder(out, private=True) as staged:
        return write_domains(
            collection, numbering, staged, pixel_range, shard_size, skip_unreadable
        )


def _checked_range(ends: Sequence[float]) -> PixelRange:
    if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
        raise InputError("--pixel-range takes the value of black, and then a higher one of white")
    return float(ends[0]), float(ends[1])


def _read_classes(path: Path) -> tuple[str, ...]:
    names = tuple(line for _, line in read_lines(path))
    if len({normalize("NFC", name) for name in names}) < len(names) or not names:
        raise InputError(f"{path} must list each class once, one to a line")
    return names
