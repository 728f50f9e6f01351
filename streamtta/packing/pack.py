"""`pack`: images as people keep them become shards and a stream file."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import get_args
from unicodedata import normalize

from streamtta.errors import InputError, unknown
from streamtta.files import PathLike, atomic_folder, read_lines
from streamtta.packing import arrays, folders, lists, logs, parquet, tars
from streamtta.packing.numbering import ClassOrder, Numbering
from streamtta.packing.recognise import recognise
from streamtta.packing.times import Clock, DateOrder, TimeUnit
from streamtta.packing.writer import write_domains
from streamtta.shards.members import Members
from streamtta.vision.decode import PixelRange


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
