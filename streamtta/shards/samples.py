"""A domain's shards as one numbered sequence of samples."""

import copy
import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamtta.cache import cache_limit
from streamtta.errors import InputError, some
from streamtta.files import read_lines
from streamtta.shards import columns, transport
from streamtta.shards.class_names import agreed_classes
from streamtta.shards.download import fetch_ahead
from streamtta.shards.index import Members, Row, key_for
from streamtta.shards.locate import expand, is_open_ended, locate, manifest_in, read_beside
from streamtta.shards.manifest import Manifest
from streamtta.shards.shard import Shard, content_marks, until_end
from streamtta.shards.urls import Location, public
from streamtta.vision.decode import PixelRange


class Sample(NamedTuple):
    key: str
    label: int
    image: bytes
    shard: str
    pixel_range: PixelRange | None
    """The range that the sample was packed with."""


class RangeEnd(NamedTuple):
    """Where an open range, such as `{00000..99999}.tar`, was found to end."""

    pattern: str
    """The range as it was written, without secrets."""
    last: str
    """The file name of its last shard."""
    shards: int


class Samples:
    """Local shards are indexed at once, and remote ones when they are first needed."""

    def __init__(
        self,
        patterns: Iterable[str | Location],
        root: str | Location,
        members: Members | None = None,
    ) -> None:
        transport.forget_listings()
        manifests: dict[str, Manifest | None] = {}
        logs: dict[str, dict[str, pa.Table]] = {}

        def shard_at(location: Location) -> Shard:
            folder = location.folder
            if (place := folder.address) not in manifests:
                manifests[place] = manifest_in(folder)
                logs[place] = _log_in(folder, manifests[place])
            rows = logs[place].get(location.name)
            return Shard(location, members or Members(), manifests[place], rows)

        named: list[Shard] = []
        self._shards: list[Shard] = []
        self.range_ends: list[RangeEnd] = []
        for pattern in map(Location, patterns):
            if is_open_ended(pattern):
                candidates = list(map(shard_at, expand(pattern, Location(root))))
                shards = until_end(candidates)
                self.range_ends.append(RangeEnd(str(pattern), shards[-1].name, len(shards)))
                named += candidates if shards[0].is_remote else shards
            else:
                shards = list(map(shard_at, locate(pattern, Location(root))))
                named += shards
            self._shards += shards
        claims = {packed and packed.settled for packed in manifests.values()}
        self.settled = False if False in claims else None if None in claims else True
        """Whether the numbering of the classes is fixed. It is None unless the manifests say."""
        self.whole = self
        """The samples before any were left out by `only` or `listed_in`."""
        self.class_names = agreed_classes(
            {public(folder): packed.classes for folder, packed in manifests.items() if packed}
        )
        self.is_remote = any(shard.is_remote for shard in self._shards)
        self._starts = [0]
        self._chosen: NDArray[np.int64] | None = None
        self._announced: set[Shard] = set()
        self.log = _joined_log(self._shards)
        """Each sample's columns, if any come from a log."""
        self.digest = _digest(named, self.log)

    def __len__(self) -> int:
        return self.reach(2**62)

    @property
    def locations(self) -> list[str]:
        """Each shard's path or URL, without secrets."""
        return [str(shard) for shard in self._shards]

    @property
    def size_is_known(self) -> bool:
        return all(shard.size_is_known for shard in self._shards)

    def reach(self, count: int) -> int:
        """Return the lower of `count` and the size. Fetch only the shards needed to tell."""
        if self._chosen is not None:
            return min(count, len(self._chosen))
        while self._starts[-1] < count and len(self._starts) <= len(self._shards):
            self._starts.append(self._starts[-1] + len(self._shards[len(self._starts) - 1]))
        return min(count, self._starts[-1])

    @property
    def reached(self) -> int:
        """How many samples can be read so far. Unlike `reach`, any thread may ask."""
        return self._starts[-1] if self._chosen is None else len(self._chosen)

    @cached_property
    def labels(self) -> NDArray[np.int32]:
        return self._column("label")

    @cached_property
    def keys(self) -> NDArray[np.bytes_]:
        return self._column("key")

    @cached_property
    def checksums(self) -> NDArray[np.int64]:
        """A number for each sample that identifies its key and image. It fetches remote shards."""
        # The size keeps the 32-bit sums of two large domains from meeting by chance.
        return self._column("size").astype(np.int64) << 32 | self._column("sum")

    def content_marks(self, budget: float) -> dict[str, str]:
        """Return what `digest` cannot tell of remote shards. Fetch `budget` bytes at most."""
        shards = [shard for shard in self._shards if shard.is_remote]
        return content_marks(shards, budget) if shards else {}

    def find(self, number: int) -> tuple[Shard, Row]:
        """Return a sample's shard and its row in the index. `reach` must have passed `number`."""
        if self._chosen is not None:
            number = int(self._chosen[number])
        place = bisect_right(self._starts, number) - 1
        shard = self._shards[place]
        return shard, Row._make(shard.index.item(number - self._starts[place]))

    def images(self, shard: Shard, rows: Iterable[Row]) -> Iterator[bytes]:
        yield from shard.images(rows)
        if self.is_remote and shard not in self._announced:
            self._announced.add(shard)
            place = self._shards.index(shard)
            for following in self._shards[place + 1 : place + 2]:
                if following.is_remote:
                    fetch_ahead(following.open)

    def read(self, number: int) -> Sample:
        shard, row = self.find(number)
        [image] = self.images(shard, [row])
        return Sample(row.key.decode(), row.label, image, str(shard), shard.pixel_range)

    def listed_in(self, key_list: Path) -> "Samples":
        """Return the samples whose keys or image paths a file lists, in the file's order."""
        lines = [line for _, line in read_lines(key_list)]
        wanted = dict.fromkeys(lines)
        keys = (key.decode() for shard in self._shards for key in shard.index["key"].tolist())
        numbers: dict[str, list[int]] = {
            key: [] for name in wanted for key in (name, key_for(name))
        }
        for number, key in zip(range(len(self)), keys, strict=True):
            if key in numbers:
                numbers[key].append(number)
        found = {name: numbers[name] or numbers[key_for(name)] for name in wanted}
        if missing := [name for name, matches in found.items() if not matches]:
            raise InputError(f"{key_list} has keys that the shards lack: {some(missing)}")
        if not found:
            raise InputError(f"{key_list} lists no key")
        if shared := [name for name, matches in found.items() if len(matches) > 1]:
            raise InputError(
                f"{key_list} has keys that several samples share: {some(shared)}; name the shards "
                "to play, or make the keys distinct with `streamtta pack`"
            )
        uses = Counter(found[line][0] for line in lines)
        if repeated := [name for name in found if uses[found[name][0]] > 1]:
            raise InputError(
                f"{key_list} names a sample more than once: {some(repeated)}; list each once, and "
                "use `repeat` to play them again"
            )
        return self.only(np.array(list(uses)))

    def only(self, numbers: NDArray[np.int64]) -> "Samples":
        """Return the samples with these numbers, which are read from the same shards."""
        self.reach(int(numbers.max()) + 1)
        chosen = copy.copy(self)
        for cached in "labels", "keys", "checksums":
            vars(chosen).pop(cached, None)
        chosen._chosen = numbers if self._chosen is None else self._chosen[numbers]
        chosen.log = None if self.log is None else self.log.take(numbers)
        chosen.digest = hashlib.sha256(self.digest.encode() + numbers.tobytes()).hexdigest()
        return chosen

    def require_random_access(self) -> None:
        """Jumping between more shards than the cache holds would fetch one for every image."""
        needed = 0
        for shard in self._shards:
            needed += int(shard.index["offset"].max()) if shard.is_remote else 0
            if needed > cache_limit():
                raise InputError(
                    "these remote shards do not fit in the cache together; use `order: stored`, "
                    "or raise STREAMTTA_CACHE_GB"
                )

    def _column(self, name: str) -> NDArray[Any]:
        column = np.concatenate([shard.index[name] for shard in self._shards])
        return column if self._chosen is None else column[self._chosen]


def _log_in(folder: Location, packed: Manifest | None) -> dict[str, pa.Table]:
    if not (packed and packed.is_log):
        return {}
    where = str(folder / columns.NAME)
    return columns.rows_by_shard(read_beside(folder, columns.NAME), packed, where)


def _joined_log(shards: list[Shard]) -> pa.Table | None:
    if all(shard.log is None for shard in shards):
        return None
    return columns.joined([shard.log or columns.no_columns(len(shard)) for shard in shards])


def _digest(shards: Iterable[Shard], log: pa.Table | None) -> str:
    """Digest the samples and their columns, however they are split. A URL stands for its shard."""
    digest, pixel_range = hashlib.sha256(), None
    for shard in shards:
        if shard.pixel_range != pixel_range:
            digest.update(repr(pixel_range := shard.pixel_range).encode())
        if shard.is_remote:
            digest.update(shard.location.address.encode())
        else:
            labels = shard.index["label"] & (2**31 - 1)  # or -1 would hide the checksum
            digest.update(shard.index["sum"].astype("<i8") << 31 | labels)
    if log is not None:
        digest.update(columns.digest_of(log))
    return digest.hexdigest()
