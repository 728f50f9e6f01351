"""Checking items and writing them as shards."""

import io
import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from PIL import Image

from streamtta.ahead import map_ahead
from streamtta.packing.items import Item
from streamtta.shards.manifest import Manifest
from streamtta.vision.decode import FORMATS, UnreadableImageError, decode

_IMAGES_PER_TASK = 16

Record = dict[str, bytes | str]


def readable(items: Iterable[Item], problems: list[str]) -> Iterator[tuple[Item, Record]]:
    """The items whose images decode, with their records. The others go to `problems`."""
    remaining = iter(items)
    groups = iter(lambda: list(islice(remaining, _IMAGES_PER_TASK)), [])
    workers = min(os.cpu_count() or 1, 8)
    checked = map_ahead(lambda group: [(item, _record(item)) for item in group], groups, workers)
    for item, record in chain.from_iterable(checked):
        if isinstance(record, str):
            problems.append(f"{item.origin}: {record}")
        else:
            yield item, record


def write_domain(
    folder: Path, records: Iterable[Record], classes: tuple[str, ...] | None, shard_size: int
) -> int:
    import webdataset  # slow to import, since it imports torch

    folder.mkdir(parents=True, exist_ok=True)
    counts: dict[str, int] = {}
    remaining = _with_distinct_keys(records)
    for first in remaining:
        name, count = f"shard-{len(counts):06}.tar", 0
        # Given a name instead of a file, webdataset would take `pipe:` for a command.
        with (
            (folder / name).open("wb") as file,
            webdataset.TarWriter(file, encoder=False, mtime=0) as tar,
        ):
            for record in chain([first], islice(remaining, shard_size - 1)):
                tar.write(record)
                count += 1
        counts[name] = count
    Manifest(classes, counts).write(folder)
    return sum(counts.values())


def _record(item: Item) -> Record | str:
    """A sample's members, or why it has none."""
    try:
        image = item.read()
        decode(image)
    except OSError as error:
        return str(error.strerror)
    except UnreadableImageError as error:
        return str(error)
    kind = Image.open(io.BytesIO(image), formats=FORMATS).format or ""
    extension = "jpg" if kind in ("JPEG", "MPO") else kind.lower()
    record: Record = {"__key__": item.key, extension: image, "cls": str(item.label).encode()}
    if item.path:
        record["json"] = json.dumps({"path": item.path}).encode()
    return record


def _with_distinct_keys(records: Iterable[Record]) -> Iterator[Record]:
    """`a.jpg` and `a.png` would otherwise be one sample."""
    uses: dict[str, int] = {}
    for record in records:
        key = wanted = str(record["__key__"])
        while key in uses:
            uses[wanted] += 1
            key = f"{wanted}~{uses[wanted]}"
        uses[key] = 1
        yield record | {"__key__": key}
