"""This module reads, decodes and corrupts the samples that a stream's plan picked."""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import ImageFile

from streamtta.errors import InputError, under
from streamtta.seeding import derive_seed
from streamtta.shards.index import Row
from streamtta.shards.shard import Shard
from streamtta.stream.data import StreamData
from streamtta.stream.labels import ClassMap
from streamtta.stream.pixel_cache import PixelCache, Slot
from streamtta.stream.plan import Pick, Segment
from streamtta.vision.corruptions import Corruption
from streamtta.vision.decode import PixelRange, UnreadableImageError, size_of
from streamtta.vision.preprocessing import Preprocessing
from streamtta.vision.render import Original, Rendered, render, renderer_version

Renderer = Callable[[Iterable[Original], Preprocessing, tuple[int, int]], Iterator[Rendered]]


@dataclass
class Effort:
    """What it took to load some samples."""

    seconds: float = 0
    files: float = 0
    """The seconds spent on shards and the cache, and not on decoding or corrupting."""
    cache_is_full: bool = False

    def __add__(self, later: "Effort") -> "Effort":
        return Effort(self.seconds + later.seconds, self.files + later.files, later.cache_is_full)


@dataclass(frozen=True)
class Loaded:
    """The readable samples among some picks."""

    images: NDArray[np.uint8]
    """The pixels, of shape (samples, height, width, 3)."""
    labels: list[int]
    """The labels as the model numbers them, or `NO_LABEL`, or `UNKNOWN`."""
    keys: list[str]
    picks: list[Pick]
    kept: list[int]
    """Their places among the picks that were asked for."""
    shards: list[str] = field(default_factory=list)
    """The file name of each one's shard. With its key, that traces it where keys repeat."""
    domains: list[str] = field(default_factory=list)
    """Each sample's domain as the results name it, which may come from a log's column."""
    log: pa.Table | None = None
    """Their rows, if the stream plays a log."""
    effort: Effort = field(default_factory=Effort)


class _Sample(NamedTuple):
    pick: Pick
    shard: Shard
    row: Row
    pixel_range: PixelRange | None

    @property
    def slot(self) -> Slot:
        pick, _, row, pixel_range = self
        return pick.position, zlib.crc32(_treatment(pixel_range, *pick.corruptions), row.sum)

    def error(self, problem: str) -> InputError:
        return InputError(f"sample {self.row.key.decode()!r} of {self.shard} {problem}")


@dataclass(frozen=True)
class Loader:
    preprocessing: Preprocessing
    size: tuple[int, int]
    classes: int | None = None
    skip_unreadable: bool = False
    class_map: ClassMap = field(default_factory=ClassMap)
    """It turns the shards' labels into the model's outputs."""

    def cache_for(self, data: StreamData, seed: int) -> PixelCache:
        """Return the pixel cache for picks that stand where this stream's plan puts them."""
        code = renderer_version(), ImageFile.LOAD_TRUNCATED_IMAGES
        return PixelCache((code, data.digest, seed, self.preprocessing), self.size)

    def load(
        self,
        segment: Segment,
        picks: list[Pick],
        cache: PixelCache | None = None,
        renderer: Renderer = render,
    ) -> Loaded:
        data, began = segment.data, time.perf_counter()
        samples = _find(data, picks)
        images = np.empty((len(picks), *self.size, 3), np.uint8)
        slots = [sample.slot for sample in samples] if cache else []
        absent = cache.read(slots, images) if cache else list(range(len(picks)))

        effort, unreadable = Effort(files=time.perf_counter() - began), set[int]()
        groups = _by_shard(samples, absent)
        originals = _read(segment, ([samples[place] for place in own] for own in groups), effort)
        rendered = renderer(originals, self.preprocessing, self.size)
        for place, pixels in zip(chain(*groups), rendered, strict=True):
            if isinstance(pixels, UnreadableImageError):
                if not self.skip_unreadable:
                    raise samples[place].error(
                        f"is unreadable ({pixels}); pack it again, or set `skip_unreadable: true`"
                    )
                unreadable.add(place)
            elif pixels.shape[:2] != self.size:
                raise samples[place].error(_sizes_differ(pixels.shape, self.size))
            else:
                images[place] = pixels
        rendered_at = time.perf_counter()
        if cache:
            cache.write(slots, images, (place for place in absent if place not in unreadable))
            effort.cache_is_full = cache.is_full
        effort.files += time.perf_counter() - rendered_at
        effort.seconds = time.perf_counter() - began

        kept = [place for place in range(len(picks)) if place not in unreadable]
        samples, picks = [samples[place] for place in kept], [picks[place] for place in kept]
        return Loaded(
            images[kept] if unreadable else images,
            self._labels(data, samples),
            [sample.row.key.decode() for sample in samples],
            picks,
            kept,
            [sample.shard.name for sample in samples],
            [data.domain_of(pick.domain, pick.number, pick.nearest) for pick in picks],
            data.log_rows([pick.domain for pick in picks], [pick.number for pick in picks]),
            effort,
        )

    def _labels(self, data: StreamData, samples: list[_Sample]) -> list[int]:
        names = {sample.pick.domain for sample in samples}
        relabellings = {name: self.class_map.outputs_for(data.samples[name]) for name in names}
        labels = [
            relabellings[pick.domain].get(row.label, row.label) for pick, _, row, _ in samples
        ]
        for sample, label in zip(samples, labels, strict=True):
            if self.classes is not None and label >= self.classes:
                raise sample.error(f"has label {label}, but the model has {self.classes} classes")
        return labels


def _find(data: StreamData, picks: list[Pick]) -> list[_Sample]:
    samples = []
    for pick in picks:
        shard, row = data.samples[pick.domain].find(pick.number)
        samples.append(
            _Sample(pick, shard, row, data.pixel_ranges[pick.domain] or shard.pixel_range)
        )
    return samples


@lru_cache(maxsize=256)
def _treatment(pixel_range: PixelRange | None, *corruptions: Corruption) -> bytes:
    return repr((pixel_range, corruptions)).encode()


def _by_shard(samples: list[_Sample], places: list[int]) -> list[list[int]]:
    """Group the places by shard, so that a batch opens each shard once."""
    groups: dict[Shard, list[int]] = {}
    for place in places:
        groups.setdefault(samples[place].shard, []).append(place)
    return list(groups.values())


def _read(segment: Segment, groups: Iterable[list[_Sample]], effort: Effort) -> Iterator[Original]:
    began = time.perf_counter()
    for group in groups:
        domain, shard = segment.data.samples[group[0].pick.domain], group[0].shard
        images = domain.images(shard, [sample.row for sample in group])
        for image, (pick, _, _, pixel_range) in zip(images, group, strict=True):
            effort.files += time.perf_counter() - began
            seed = derive_seed(segment.seed, "corruption", pick.position) if pick.corruptions else 0
            yield Original(image, pixel_range, pick.corruptions, seed)
            began = time.perf_counter()


def image_size(data: StreamData, preprocessing: Preprocessing) -> tuple[int, int]:
    """(height, width) after resizing; without that, the one of each domain's first image."""
    if preprocessing.size:
        return preprocessing.size
    size = None
    for name, samples in data.packed.items():
        with under("domains", name):
            for number in range(samples.reach(16)):
                if (found := size_of(samples.read(number).image)) is None:
                    continue  # the run reports or skips it
                if found != (size := size or found):
                    raise InputError(f"domain {name!r} {_sizes_differ(found, size)}")
    if size is None:
        raise InputError("none of the first images is readable", at=("domains",))
    return size


def _sizes_differ(found: tuple[int, ...], usual: tuple[int, ...]) -> str:
    return (
        f"has an image of {found[1]} x {found[0]}, where others are {usual[1]} x {usual[0]}; "
        "set the model's `resize`"
    )
