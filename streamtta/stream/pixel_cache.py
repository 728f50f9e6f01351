"""A stream's finished pixels on disk, so that only its first learner decodes and corrupts them.

A file holds a stretch of the stream: a checksum for each position, and then each one's pixels.
The checksum covers the pixels and what they were made from. What a kill, a full disk or two
writers leave half done therefore counts as absent, and nothing needs a lock.
"""

import errno
import math
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from streamtta.cache import PIXELS, cache_file, make_room

VERSION = 2
_FILE_BYTES = 64 << 20
_FILE_SAMPLES = 4096
_SPARE_BYTES = 2e9
"""The disk space that is left free, because the runs' results may need it."""
_SUM = np.dtype("<u8")

Images = NDArray[np.uint8]
Slot = tuple[int, int]
"""A position in the stream, and a 32-bit checksum of what the pixels there are made from."""


class PixelCache:
    """The pixels of the stream, seed and preprocessing in `identity`. Threads may share it."""

    def __init__(self, identity: object, size: tuple[int, int]) -> None:
        self._image_bytes = math.prod(size) * 3
        self._per_file = min(max(_FILE_BYTES // self._image_bytes, 1), _FILE_SAMPLES)
        self._stem = cache_file(PIXELS, (VERSION, identity, size, self._per_file), "")
        self._used: set[int] = set()
        self._reserved: set[int] = set()
        self.is_full = False
        """Whether it has stopped taking more."""

    def read(self, slots: Sequence[Slot], images: Images) -> list[int]:
        """Fill `images` with what is there, and return the places of the others."""
        found = set[int]()
        for number, first, places in self._stretches(slots, range(len(slots))):
            with suppress(OSError, ValueError), open(self._path(number), "rb") as file:
                file.seek(first * _SUM.itemsize)
                sums = np.frombuffer(file.read(len(places) * _SUM.itemsize), _SUM).tolist()
                if not any(sums):
                    continue
                file.seek(self._offset(first))
                length = file.readinto(images[places.start : places.stop].data)
                whole = places[: length // self._image_bytes]  # fewer, in a file that was cut
                pairs = zip(whole, sums, self._checksums(slots, images, whole), strict=False)
                found.update(place for place, stored, due in pairs if stored == due)
                if number not in self._used:
                    self._used.add(number)
                    os.utime(file.fileno())
        return [place for place in range(len(slots)) if place not in found]

    def write(self, slots: Sequence[Slot], images: Images, places: Iterable[int]) -> None:
        """Keep the images at these places, if there is room."""
        for number, first, some in self._stretches(slots, places):
            try:
                if not self._has_room(number):
                    continue
                sums = np.array(self._checksums(slots, images, some), _SUM)
                with open(self._path(number), "r+b") as file:
                    file.seek(self._offset(first))
                    file.write(images[some.start : some.stop].data)
                    file.seek(first * _SUM.itemsize)
                    file.write(sums.data)
            except FileNotFoundError:  # another process needed the room
                self._reserved.discard(number)
            except OSError as error:
                self._stop(give_back=error.errno in (errno.ENOSPC, errno.EDQUOT))

    def _has_room(self, number: int) -> bool:
        """A file counts at its full size from the start, so that writers need not agree."""
        if number not in self._reserved and not self.is_full:
            path = self._path(number)
            path.parent.mkdir(0o700, parents=True, exist_ok=True)  # the user may have cleared it
            path.touch(0o600)  # the images may be private
            size = self._offset(self._per_file)
            with path.open("ab") as file:
                if file.tell() < size:
                    file.truncate(size)
            # A stream that is too long keeps its start. Dropping that would leave no hit at all.
            if make_room([PIXELS], spared=self._stem.name, at_least=size - self._disk_room()):
                self._reserved.add(number)
            else:
                self.is_full = True
                path.unlink(missing_ok=True)
        return number in self._reserved and self._disk_room() > 0

    def _disk_room(self) -> float:
        disk = shutil.disk_usage(self._stem.parent)
        return disk.free - min(_SPARE_BYTES, disk.total / 10)

    def _stop(self, give_back: bool) -> None:
        self.is_full, reserved, self._reserved = True, self._reserved, set()
        for number in list(reserved) if give_back else ():  # a quota gives no warning
            with suppress(OSError):
                self._path(number).unlink()

    def _stretches(
        self, slots: Sequence[Slot], places: Iterable[int]
    ) -> Iterator[tuple[int, int, range]]:
        """Yield each run of adjacent slots: its file, its first row there, and its places."""
        spans: list[list[int]] = []
        following = None
        for place in places:
            position = slots[place][0]
            if (place, position) == following and position % self._per_file:
                spans[-1][1] += 1
            else:
                spans.append([place, place + 1])
            following = place + 1, position + 1
        for start, stop in spans:
            yield *divmod(slots[start][0], self._per_file), range(start, stop)

    def _checksums(self, slots: Sequence[Slot], images: Images, places: range) -> list[int]:
        """Return a checksum for each place. None is 0, which an unwritten part reads as."""
        flat, size = images.data.cast("B"), self._image_bytes
        return [
            (slots[place][1] << 32 | zlib.crc32(flat[place * size : (place + 1) * size])) or 1
            for place in places
        ]

    def _path(self, number: int) -> Path:
        return Path(f"{self._stem}-{number}.pixels")

    def _offset(self, row: int) -> int:
        return self._per_file * _SUM.itemsize + row * self._image_bytes
