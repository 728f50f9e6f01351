"""`pack`: recognise the layout, and make the output appear whole or not at all."""

import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from natsort import natsorted
from ruamel.yaml import YAML

from streamtta.errors import InputError, some
from streamtta.files import PathLike, folder_name, is_hidden, read_lines
from streamtta.packing import arrays, folders, lists, parquet, tars
from streamtta.packing.items import Collection, Item
from streamtta.packing.writer import readable, write_domain
from streamtta.shards.members import Members

log = logging.getLogger(__name__)


def pack(
    source: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    classes: PathLike | None = None,
    depth: int | None = None,
    images: PathLike | None = None,
    first_label: int = 0,
    image_column: str | None = None,
    label_column: str | None = None,
    domain_column: str | None = None,
    shard_size: int = 5000,
    skip_unreadable: bool = False,
) -> dict[str, int]:
    """Write WebDataset shards and a `stream.yaml` to `out`, and return each domain's size.

    `source` is class folders or a tree of them, list files, CIFAR-C arrays, Hugging Face Parquet
    or compressed tars. The options are those of `streamtta pack`; see docs/data.md.
    """
    given = [Path(source)] if isinstance(source, str | os.PathLike) else list(map(Path, source))
    out = Path(out).resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} already holds something; remove it, or choose another --out")
    names = _read_classes(Path(classes)) if classes else None
    layout, paths = _recognise(given)
    if layout == "folders":
        collection = folders.from_folders(paths, names, depth)
    elif layout == "lists":
        collection = lists.from_lists(paths, names, Path(images) if images else None, first_label)
    elif layout == "arrays":
        collection = arrays.from_arrays(paths, names)
    elif layout == "parquet":
        columns = parquet.Columns(image_column, label_column, domain_column)
        collection = parquet.from_parquet(paths, names, columns)
    else:
        collection = tars.from_tars(paths, names, Members(image_column, label_column))

    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".packing-", dir=out.parent) as scratch:
        staged = Path(scratch, out.name)
        sizes = _write(collection, staged, shard_size, skip_unreadable)
        staged.replace(out)
    for warning in collection.warnings:
        log.warning(warning)
    return sizes


def _layout_of(path: Path) -> str:
    if path.is_dir():
        return "folders"
    by_suffix = {".npy": "arrays", ".parquet": "parquet", **dict.fromkeys(tars.OPENERS, "tars")}
    return by_suffix.get(path.suffix.lower(), "lists")


def _recognise(given: list[Path]) -> tuple[str, list[Path]]:
    if missing := [path for path in given if not path.exists()]:
        raise InputError(f"there is nothing at {some(missing)}")
    if len(given) == 1 and given[0].is_dir() and not folders.has_images(given[0]):
        inside = (path for path in given[0].iterdir() if not is_hidden(path.name))
        files = [path for path in inside if _layout_of(path) not in ("folders", "lists")]
        given = natsorted(files) or given
    if len(layouts := sorted({_layout_of(path) for path in given})) != 1:
        raise InputError(f"pack takes one kind of source at a time, and got {some(layouts)}")
    return layouts[0], given


def _read_classes(path: Path) -> tuple[str, ...]:
    names = tuple(line for _, line in read_lines(path))
    if len(set(names)) < len(names) or not names:
        raise InputError(f"{path} must list each class once, one to a line")
    return names


def _write(collection: Collection, out: Path, shard_size: int, skip: bool) -> dict[str, int]:
    problems: list[str] = []
    sizes, domains = {}, {}
    checked = readable(_within_classes(collection.items, collection.classes), problems)
    for domain, pairs in groupby(checked, lambda pair: pair[0].domain):
        name, folder = "-".join(domain) or out.name, Path(*map(folder_name, domain))
        if name in sizes or not all(domain):
            raise InputError(f"the domain name {name!r} is empty or taken; rename it")
        records = (record for _, record in pairs)
        sizes[name] = write_domain(out / folder, records, collection.classes, shard_size)
        domains[name] = {"shards": folder.as_posix()}

    listing = "".join(f"\n  {problem}" for problem in problems)
    if problems and not (skip and sizes):
        raise InputError(
            f"cannot read {len(problems):,} of the images, so nothing was written:{listing}\n"
            "Mend them, or leave them out with --skip-unreadable"
        )
    if not sizes:
        raise InputError("the source holds no images")
    if problems:
        log.warning(f"left out {len(problems):,} of the images:{listing}")
    YAML().dump({"domains": domains, "sequence": list(domains)}, out / "stream.yaml")
    return sizes


def _within_classes(items: Iterable[Item], classes: tuple[str, ...] | None) -> Iterator[Item]:
    for item in items:
        if classes and item.label >= len(classes):
            raise InputError(
                f"{item.origin} has label {item.label}, past the {len(classes)} classes"
            )
        yield item
