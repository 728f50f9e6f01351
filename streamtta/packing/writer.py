"""This module writes a data set as a folder of shards for each domain, and a stream file."""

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
from streamtta.errors import InputError, first_few
from streamtta.files import folder_name
from streamtta.packing.items import Dataset, DomainPath, Item
from streamtta.packing.numbering import FIRST_LABEL_IS_UNCLEAR, Classes, Numbering
from streamtta.shards import columns
from streamtta.shards.index import NO_LABEL, encode_key
from streamtta.shards.manifest import Manifest
from streamtta.vision.decode import (
    FULL_RANGE,
    PixelRange,
    UnreadableImageError,
    ValueSpread,
    decode,
    infer_pixel_ranges,
    open_image,
    value_spread,
)

log = logging.getLogger(__name__)

_IMAGES_PER_TASK = 16
_MAX_LISTED_PROBLEMS = 1000
_MAX_DOMAIN_NAME_LENGTH = 100
_MAX_FOLDER_NAME_LENGTH = 255
_RESERVED_DOMAIN_NAMES = ("each", "<<")  # These keys have a meaning in a stream file.


class CheckedItem(NamedTuple):
    """A checked item has an image that has been read, and is known to decode."""

    item: Item
    image: bytes
    extension: str
    has_more_frames: bool
    spread: ValueSpread | None


def write_dataset(
    dataset: Dataset,
    numbering: Numbering,
    out: Path,
    pixel_range: PixelRange | None,
    shard_size: int,
    skip_unreadable: bool,
) -> dict[str, int]:
    """Write each domain's shards and a stream file into `out`, and return the domains' sizes."""
    problems: list[str] = []
    writers: dict[str, DomainWriter] = {}
    folders: dict[str, Path] = {}
    checked = check_images(_check_labels(dataset.items, dataset.classes), problems)
    for domain, samples in groupby(checked, lambda sample: sample.item.domain):
        folder = _domain_folder(domain)
        if (out / folder / "shard-000000.tar").exists():
            raise InputError(f"two sources would make the domain {'/'.join(domain)!r}; rename one")
        name = _domain_name("-".join(domain) if domain else out.name, taken=writers)
        folders[name] = folder
        writers[name] = DomainWriter(dataset.classes, shard_size=shard_size, log=dataset.log)
        writers[name].write(out / folder, samples)
    _report_unreadable(problems, may_skip=skip_unreadable and bool(writers))
    if not writers:
        raise InputError("the source holds no images")

    # The pixel ranges and the numbering depend on all domains, so the manifests are written again.
    spreads = {name: writer.spreads for name, writer in writers.items() if writer.spreads}
    ranges = dict.fromkeys(spreads, pixel_range) if pixel_range else infer_pixel_ranges(spreads)
    labels = {label for writer in writers.values() for label in writer.label_counts} - {NO_LABEL}
    settled = _has_fixed_numbering(dataset, numbering, min(labels, default=0))
    for name, writer in writers.items():
        writer.write_manifest(out / folders[name], ranges.get(name), settled)
        writer.report(name)
    _write_stream_file(out / "stream.yaml", dataset, folders)
    return {name: writer.label_counts.total() for name, writer in writers.items()}


@dataclass
class DomainWriter:
    """A domain writer writes one domain's shards, and notes what the user should be told."""

    classes: Classes | None = None
    shard_size: int = 5000
    log: pa.Table | None = None
    label_counts: Counter[int] = field(default_factory=Counter)
    spreads: list[ValueSpread] = field(default_factory=list)
    _samples_per_shard: Counter[str] = field(default_factory=Counter)
    _unlabelled_per_shard: Counter[str] = field(default_factory=Counter)
    _key_uses: dict[str, int] = field(default_factory=dict)
    """This holds the keys in the order written, each with the number of items that had that key."""
    _log_rows: list[int | None] = field(default_factory=list)
    _changed_keys: list[str] = field(default_factory=list)
    _multi_frame_files: list[str] = field(default_factory=list)

    def write(self, folder: Path, samples: Iterable[CheckedItem]) -> None:
        """Write the shards, the log's rows if there is a log, and a manifest."""
        folder.mkdir(parents=True, exist_ok=True)
        remaining = iter(samples)
        for number, first in enumerate(remaining):
            in_shard = chain([first], islice(remaining, self.shard_size - 1))
            self._write_shard(folder / f"shard-{number:06}.tar", in_shard)
        if self.log:
            keys = pa.array([encode_key(key).decode() for key in self._key_uses])
            rows = self.log.take(self._log_rows).append_column(columns.KEY, keys)
            with (folder / columns.NAME).open("wb") as file:
                pq.write_table(rows, file, compression="zstd")
        self.write_manifest(folder, pixel_range=None, has_fixed_numbering=True)

    def write_manifest(
        self, folder: Path, pixel_range: PixelRange | None, has_fixed_numbering: bool
    ) -> None:
        Manifest(
            classes=self.classes,
            shards=self._samples_per_shard,
            unlabelled=self._unlabelled_per_shard,
            pixel_range=pixel_range,
            is_log=bool(self.log),
            has_fixed_numbering=has_fixed_numbering,
        ).write(folder)

    def report(self, name: str) -> None:
        """Tell the user of multi-frame files, unlabelled samples and renamed keys in a domain."""
        if files := self._multi_frame_files:
            log.warning(
                f"domain {name!r} has {len(files):,} files with several pages or frames, of which "
                f"only the first is played: {first_few(files)}; to play every frame, save each "
                "frame as a separate file"
            )
        if self.log:  # It is normal for a log to lack labels and to repeat paths.
            return
        if count := self.label_counts[NO_LABEL]:
            log.info(f"Domain {name!r} has {count:,} samples without a label, which are not graded")
        if keys := self._changed_keys:
            log.info(
                f"Domain {name!r} has {len(keys):,} samples with duplicate keys, so a number was "
                f"added to each: {first_few(keys)}; use these new keys in a `keys` file"
            )

    def _write_shard(self, path: Path, samples: Iterable[CheckedItem]) -> None:
        import webdataset  # This import is slow, because it imports torch.

        # Pass an open file, because webdataset runs a path that starts with `pipe:` as a command.
        with path.open("wb") as file, webdataset.TarWriter(file, encoder=False, mtime=0) as tar:
            tar.tarstream.encoding = "utf-8"  # The default depends on the locale.
            for sample in samples:
                tar.write(_tar_members(sample, self._unique_key(sample.item.key)))
                self._record(sample, path.name)

    def _record(self, sample: CheckedItem, shard: str) -> None:
        self._samples_per_shard[shard] += 1
        self.label_counts[sample.item.label] += 1
        self._log_rows.append(sample.item.row)
        if sample.item.label == NO_LABEL:
            self._unlabelled_per_shard[shard] += 1
        if sample.spread:
            self.spreads.append(sample.spread)
        if sample.has_more_frames:
            self._multi_frame_files.append(sample.item.origin)

    def _unique_key(self, wanted: str) -> str:
        """Add a number to a key that is taken, so that `a.jpg` and `a.png` stay two samples."""
        key = wanted
        while key in self._key_uses:
            self._key_uses[wanted] += 1
            key = f"{wanted}~{self._key_uses[wanted]}"
        self._key_uses[key] = 1
        if key != wanted:
            self._changed_keys.append(key)
        return key


def check_images(items: Iterable[Item], problems: list[str]) -> Iterator[CheckedItem]:
    """Yield the items whose images decode, and add a line to `problems` for each of the others."""
    remaining = iter(items)
    tasks = iter(lambda: list(islice(remaining, _IMAGES_PER_TASK)), [])
    workers = min(os.cpu_count() or 1, 8)
    results = map_ahead(lambda task: list(map(_check_image, task)), tasks, workers)
    for result in chain.from_iterable(results):
        if isinstance(result, str):
            problems.append(result)
        else:
            yield result


def _check_image(item: Item) -> CheckedItem | str:
    """Read and decode an item's image. If that fails, return a line that says why."""
    try:
        data = item.read()
        decode(data, FULL_RANGE)  # Any range will do to see whether it decodes.
        image, spread = open_image(data), value_spread(data)
    except OSError as error:
        return f"{item.origin}: {error.strerror}"
    except UnreadableImageError as error:
        return f"{item.origin}: {error}"
    if image.format in ("JPEG", "MPO"):  # A camera's further frames are previews or depth maps.
        return CheckedItem(item, data, "jpg", has_more_frames=False, spread=spread)
    has_more_frames = getattr(image, "is_animated", False)
    return CheckedItem(item, data, str(image.format).lower(), has_more_frames, spread)


def _check_labels(items: Iterable[Item], classes: Classes | None) -> Iterator[Item]:
    """Yield the items. Raise `InputError` if an item's label is past the last class."""
    for item in items:
        if classes and item.label >= len(classes):
            raise InputError(
                f"{item.origin} has label {item.label}, past the {len(classes)} classes; if the "
                "labels count from 1, say so with --first-label 1"
            )
        yield item


def _tar_members(sample: CheckedItem, key: str) -> dict[str, bytes | str]:
    members: dict[str, bytes | str] = {"__key__": key, sample.extension: sample.image}
    if sample.item.label != NO_LABEL:
        members["cls"] = str(sample.item.label).encode()
    if sample.item.path:
        members["json"] = json.dumps({"path": sample.item.path}).encode()
    return members


def _report_unreadable(problems: list[str], may_skip: bool) -> None:
    """List the unreadable images in a warning if they may be skipped, and in an error if not."""
    if not problems:
        return
    listing = "".join(f"\n  {problem}" for problem in problems[:_MAX_LISTED_PROBLEMS])
    if len(problems) > _MAX_LISTED_PROBLEMS:
        listing += "\n  and others"
    if not may_skip:
        raise InputError(
            f"cannot read {len(problems):,} of the images, so nothing was written:{listing}\n"
            "Mend them, or leave them out with --skip-unreadable"
        )
    log.warning(f"left out {len(problems):,} of the images:{listing}")


def _has_fixed_numbering(dataset: Dataset, numbering: Numbering, lowest_label: int) -> bool:
    """Return whether the user or the source fixed the class numbers. If not, a run infers them."""
    if not dataset.labels_are_source_numbers:
        return dataset.source_orders_classes or numbering.fixes_order_of(dataset.classes or ())
    may_count_from_1 = lowest_label == 1 and numbering.first_label is None
    if may_count_from_1 and dataset.classes:
        raise InputError(FIRST_LABEL_IS_UNCLEAR)
    return not may_count_from_1


def _write_stream_file(path: Path, dataset: Dataset, folders: dict[str, Path]) -> None:
    domains = {}
    for name, folder in folders.items():
        shards = folder.as_posix()
        # A path that starts with `~` would be taken for a home folder.
        domains[name] = {"shards": f"./{shards}" if shards.startswith("~") else shards}
        if dataset.domain_column:
            domains[name]["domain_column"] = dataset.domain_column
    stream: dict[str, Any] = {"domains": domains, "sequence": list(domains)}
    if dataset.log:
        stream["order"] = "stored"
    with path.open("wb") as file:
        YAML().dump(stream, file)


def _domain_name(wanted: str, taken: Container[str]) -> str:
    """Return the closest name to `wanted` that a stream file allows and that is not taken."""
    printable = "".join(
        character if character.isprintable() else quote(character, errors="surrogateescape")
        for character in re.sub(r"\s", " ", wanted)
    )
    stem = _shorten(printable, _MAX_DOMAIN_NAME_LENGTH) if printable.strip() else "unnamed"
    name, number = stem, 1
    while name in taken or name in _RESERVED_DOMAIN_NAMES:
        number += 1
        name = _shorten(f"{stem}~{number}", _MAX_DOMAIN_NAME_LENGTH)
    if name != wanted:
        log.info(f"A stream cannot name a domain {wanted!r}, so stream.yaml calls it {name!r}")
    return name


def _domain_folder(domain: DomainPath) -> Path:
    # An empty name becomes `%`. That cannot clash, because `folder_name` escapes a real `%`.
    return Path(*(_shorten(folder_name(part) or "%", _MAX_FOLDER_NAME_LENGTH) for part in domain))


def _shorten(name: str, limit: int) -> str:
    """Cut a long name, and end it in a hash so that different names stay different."""
    if len(name) <= limit:
        return name
    return f"{name[: limit - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
