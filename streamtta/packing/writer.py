"""From a collection of items to a folder of shards for each domain, and a stream file."""

import hashlib
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
from ruamel.yaml import YAML

from streamtta.ahead import map_ahead
from streamtta.errors import InputError, some
from streamtta.files import folder_name, path_text
from streamtta.packing.items import FROM_0_OR_1, Collection, Domain, Item, Numbering
from streamtta.shards import columns
from streamtta.shards.index import NO_LABEL
from streamtta.shards.manifest import Manifest
from streamtta.vision.decode import (
    FULL_RANGE,
    PixelRange,
    Spread,
    UnreadableImageError,
    decode,
    open_image,
    settled_ranges,
    spread_of,
)

log = logging.getLogger(__name__)

_IMAGES_PER_TASK = 16
_LISTED_PROBLEMS = 1000
_MAX_NAME, _MAX_FOLDER = 100, 255
_RESERVED = ("each", "<<")  # as keys, these mean something in a stream file


def write_domains(
    collection: Collection,
    numbering: Numbering,
    out: Path,
    pixel_range: PixelRange | None,
    shard_size: int,
    skip: bool,
) -> dict[str, int]:
    """Write each domain's shards and a stream file into `out`, and return the domains' sizes."""
    problems: list[str] = []
    written: dict[str, DomainWriter] = {}
    domains, folders = {}, {}
    checked = readable(_within_classes(collection.items, collection.classes), problems)
    for domain, samples in groupby(checked, lambda sample: sample.item.domain):
        folder = _domain_folder(domain)
        if (out / folder / "shard-000000.tar").exists():
            raise InputError(f"two sources would make the domain {'/'.join(domain)!r}; rename one")
        name = _domain_name("-".join(domain) if domain else path_text(out.name), written)
        written[name] = DomainWriter(collection.classes, None, shard_size, collection.log)
        folders[name] = folder
        written[name].write(out / folder, samples)
        # A path that starts with `~` would be taken for a home folder.
        domains[name] = {"shards": "./" * str(folder).startswith("~") + folder.as_posix()}
        if collection.domain_column:
            domains[name]["domain_column"] = collection.domain_column

    listing = "".join(f"\n  {problem}" for problem in problems[:_LISTED_PROBLEMS])
    listing += "\n  and others" * (len(problems) > _LISTED_PROBLEMS)
    if problems and not (skip and written):
        raise InputError(
            f"cannot read {len(problems):,} of the images, so nothing was written:{listing}\n"
            "Mend them, or leave them out with --skip-unreadable"
        )
    if not written:
        raise InputError("the source holds no images")
    if problems:
        log.warning(f"left out {len(problems):,} of the images:{listing}")
    deep = {name: writer.spreads for name, writer in written.items() if writer.spreads}
    ranges = dict.fromkeys(deep, pixel_range) if pixel_range else settled_ranges(deep)
    labels = {label for writer in written.values() for label in writer.labels} - {NO_LABEL}
    settled = _is_settled(collection, numbering, min(labels, default=0))
    for name, writer in written.items():
        writer.write_manifest(out / folders[name], ranges.get(name), settled)
        writer.report(name)
    stream: dict[str, Any] = {"domains": domains, "sequence": list(domains)}
    if collection.log:
        stream["order"] = "stored"
    with (out / "stream.yaml").open("wb") as file:
        YAML().dump(stream, file)
    return {name: writer.labels.total() for name, writer in written.items()}


def _is_settled(collection: Collection, numbering: Numbering, lowest: int) -> bool:
    """Return whether the labels are known to be the model's numbers. If not, a run decides."""
    if not collection.has_own_numbers:
        return collection.has_own_order or numbering.settles(collection.classes or ())
    may_count_from_1 = lowest == 1 and numbering.first_label is None
    if may_count_from_1 and collection.classes:
        raise InputError(FROM_0_OR_1)
    return not may_count_from_1


def _within_classes(items: Iterable[Item], classes: tuple[str, ...] | None) -> Iterator[Item]:
    for item in items:
        if classes and item.label >= len(classes):
            raise InputError(
                f"{item.origin} has label {item.label}, past the {len(classes)} classes; if the "
                "labels count from 1, say so with --first-label 1"
            )
        yield item


class Checked(NamedTuple):
    """An item whose image decodes."""

    item: Item
    image: bytes
    extension: str
    has_more_frames: bool
    spread: Spread | None


def readable(items: Iterable[Item], problems: list[str]) -> Iterator[Checked]:
    """Yield the items whose images decode, and add a line to `problems` for each other one."""
    remaining = iter(items)
    groups = iter(lambda: list(islice(remaining, _IMAGES_PER_TASK)), [])
    workers = min(os.cpu_count() or 1, 8)
    for checked in chain.from_iterable(map_ahead(_check_all, groups, workers)):
        if isinstance(checked, str):
            problems.append(checked)
        else:
            yield checked


def _check_all(items: list[Item]) -> list[Checked | str]:
    return [_check(item) for item in items]


def _check(item: Item) -> Checked | str:
    try:
        data = item.read()
        decode(data, FULL_RANGE)  # any range will do to see that it decodes
        image, spread = open_image(data), spread_of(data)
    except OSError as error:
        return f"{item.origin}: {error.strerror}"
    except UnreadableImageError as error:
        return f"{item.origin}: {error}"
    if image.format in ("JPEG", "MPO"):  # a camera's further frames are previews or depth maps
        return Checked(item, data, "jpg", False, spread)
    more_frames = getattr(image, "is_animated", False)
    return Checked(item, data, str(image.format).lower(), more_frames, spread)


@dataclass
class DomainWriter:
    """This writes one domain, and keeps what the user should hear about it."""

    classes: tuple[str, ...] | None
    pixel_range: PixelRange | None
    shard_size: int
    log: pa.Table | None = None
    labels: Counter[int] = field(default_factory=Counter)
    spreads: list[Spread] = field(default_factory=list)
    _counts: Counter[str] = field(default_factory=Counter)
    _unlabelled: Counter[str] = field(default_factory=Counter)
    _key_uses: dict[str, int] = field(default_factory=dict)
    _rows: list[int | None] = field(default_factory=list)
    _renamed: list[str] = field(default_factory=list)
    _with_frames: list[str] = field(default_factory=list)

    def write(self, folder: Path, samples: Iterable[Checked]) -> None:
        import webdataset  # slow to import, since it imports torch

        folder.mkdir(parents=True, exist_ok=True)
        remaining = iter(samples)
        counts, unlabelled = self._counts, self._unlabelled
        for first in remaining:
            name = f"shard-{len(counts):06}.tar"
            # Given a name instead of a file, webdataset would take `pipe:` for a command.
            with (
                (folder / name).open("wb") as file,
                webdataset.TarWriter(file, encoder=False, mtime=0) as tar,
            ):
                tar.tarstream.encoding = "utf-8"  # and not the locale's
                for sample in chain([first], islice(remaining, self.shard_size - 1)):
                    tar.write(self._members(sample))
                    counts[name] += 1
                    unlabelled[name] += sample.item.label == NO_LABEL
        if self.log:
            rows = self.log.take(self._rows).append_column(
                columns.KEY, pa.array(list(self._key_uses))
            )
            with (folder / columns.NAME).open("wb") as file:
                pq.write_table(rows, file, compression="zstd")
        self.write_manifest(folder, self.pixel_range, settled=True)

    def write_manifest(self, folder: Path, pixel_range: PixelRange | None, settled: bool) -> None:
        """Record what was written. `pack` repeats this with what only all domains can tell."""
        counts = self._counts, +self._unlabelled
        Manifest(self.classes, *counts, pixel_range, bool(self.log), settled).write(folder)

    def report(self, name: str) -> None:
        if self._with_frames:
            log.warning(
                f"domain {name!r} has {len(self._with_frames):,} files with several pages or "
                f"frames, of which only the first is played: {some(self._with_frames)}; to play "
                "all, save each alone"
            )
        if self.log:  # a log may well lack labels and repeat paths
            return
        if count := self.labels[NO_LABEL]:
            log.info(f"Domain {name!r} has {count:,} samples without a label, which are not graded")
        if self._renamed:
            log.info(
                f"Domain {name!r} has {len(self._renamed):,} samples whose keys were taken, and so "
                f"got a number: {some(self._renamed)}; use these in a `keys` file"
            )

    def _members(self, sample: Checked) -> dict[str, bytes | str]:
        item = sample.item
        self.labels[item.label] += 1
        self._rows.append(item.row)
        self.spreads += [sample.spread] if sample.spread else []
        self._with_frames += [item.origin] if sample.has_more_frames else []
        members: dict[str, bytes | str] = {"__key__": self._distinct(item.key)}
        members[sample.extension] = sample.image
        if item.label != NO_LABEL:
            members["cls"] = str(item.label).encode()
        if item.path:
            members["json"] = json.dumps({"path": item.path}).encode()
        return members

    def _distinct(self, wanted: str) -> str:
        """`a.jpg` and `a.png` would otherwise be one sample."""
        key = wanted
        while key in self._key_uses:
            self._key_uses[wanted] += 1
            key = f"{wanted}~{self._key_uses[wanted]}"
        self._key_uses[key] = 1
        self._renamed += [key] if key != wanted else []
        return key


def _domain_name(wanted: str, taken: Container[str]) -> str:
    spaced = re.sub(r"\s", " ", wanted)
    plain = "".join(each if each.isprintable() else _escaped(each) for each in spaced)
    name = plain = _shortened(plain, _MAX_NAME) if plain.strip() else "unnamed"
    number = 1
    while name in taken or name in _RESERVED:
        number += 1
        name = _shortened(f"{plain}~{number}", _MAX_NAME)
    if name != wanted:
        log.info(f"A stream cannot name a domain {wanted!r}, so stream.yaml calls it {name!r}")
    return name


def _domain_folder(domain: Domain) -> Path:
    # No other name is quoted as a lone `%`.
    return Path(*(_shortened(folder_name(part) or "%", _MAX_FOLDER) for part in domain))


def _escaped(character: str) -> str:
    return quote(character, errors="surrogateescape")


def _shortened(name: str, limit: int) -> str:
    if len(name) <= limit:
        return name
    return f"{name[: limit - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
