"""This module caches a stream's pixels on disk, so that only its first learner renders them.

Each file holds the images at consecutive positions of the stream: first a checksum for each image,
and then the pixels. A checksum covers the pixels and the inputs that they were rendered from. A
killed process, a full disk or two writers may leave an entry half written. That entry counts as
missing, so nothing needs a lock.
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

_VERSION = 2
_FILE_BYTES = 64 << 20
_FILE_SAMPLES = 4096
_SPARE_BYTES = 2e9
"""This much disk space is left free, because the runs' results may need it."""
_SUM = np.dtype("<u8")  # Checksums are stored in this type.

Images = NDArray[np.uint8]
Slot = tuple[int, int]
"""A slot is a position in the stream, and a 32-bit checksum of the inputs for rendering it."""


class PixelCache:
    """This caches the pixels of one stream, seed and preprocessing. Threads may share it."""

    def __init__(self, identity: object, size: tuple[int, int]) -> None:
        self._image_bytes = math.prod(size) * 3
        self._per_file = min(max(_FILE_BYTES // self._image_bytes, 1), _FILE_SAMPLES)
        self._stem = cache_file(PIXELS, (_VERSION, identity, size, self._per_file), "")
        self._used: set[int] = set()
        self._reserved: set[int] = set()
        self.is_full = False
        """This is true once the cache has stopped making new files."""

    def read(self, slots: Sequence[Slot], images: Images) -> list[int]:
        """Fill `images` with the cached pixels, and return the indices of the missing ones."""
        found = set[int]()
        for number, first, indices in self._adjacent_runs(slots, range(len(slots))):
            with suppress(OSError, ValueError), open(self._path(number), "rb") as file:
                file.seek(first * _SUM.itemsize)
                sums = np.frombuffer(file.read(len(indices) * _SUM.itemsize), _SUM).tolist()
                if not any(sums):
                    continue
                file.seek(self._offset(first))
                length = file.readinto(images[indices.start : indices.stop].data)
                whole = indices[: length // self._image_bytes]  # The file may be truncated.
                pairs = zip(whole, sums, self._checksums(slots, images, whole), strict=False)
                found.update(index for index, stored, actual in pairs if stored == actual)
                if number not in self._used:
                    self._used.add(number)
                    os.utime(file.fileno())  # The least recently used files are deleted first.
        return [index for index in range(len(slots)) if index not in found]

    def write(self, slots: Sequence[Slot], images: Images, indices: Iterable[int]) -> None:
        """Store the images at these indices, if there is room."""
        for number, first, run in self._adjacent_runs(slots, indices):
            try:
                if not self._reserve(number):
                    continue
                sums = np.array(self._checksums(slots, images, run), _SUM)
                with open(self._path(number), "r+b") as file:
                    file.seek(self._offset(first))
                    file.write(images[run.start : run.stop].data)
                    file.seek(first * _SUM.itemsize)
                    file.write(sums.data)
            except FileNotFoundError:  # Another process deleted the file to make room.
                self._reserved.discard(number)
            except OSError as error:
                self._stop(delete_files=error.errno in (errno.ENOSPC, errno.EDQUOT))

    def _reserve(self, number: int) -> bool:
        """Reserve space for this file on its first use, and return whether it may be written.

        A file has its full size from the start, so that several writers need not coordinate.
        """
        if number not in self._reserved and not self.is_full:
            path = self._path(number)
            path.parent.mkdir(0o700, parents=True, exist_ok=True)  # The user may have cleared it.
            path.touch(0o600)  # The images may be private.
            size = self._offset(self._per_file)
            with path.open("ab") as file:
                if file.tell() < size:
                    file.truncate(size)
            # If a stream does not fit, only its start is cached. If its later files evicted the
            # earlier ones, the next learner would find none of its images.
            if make_room([PIXELS], spared=self._stem.name, at_least=size - self._disk_room()):
                self._reserved.add(number)
            else:
                self.is_full = True
                path.unlink(missing_ok=True)
        return number in self._reserved and self._disk_room() > 0

    def _disk_room(self) -> float:
        disk = shutil.disk_usage(self._stem.parent)
        return disk.free - min(_SPARE_BYTES, disk.total / 10)

    def _stop(self, delete_files: bool) -> None:
        """Stop writing. With `delete_files`, also delete the files, to make room for results."""
        reserved, self._reserved = self._reserved, set()
        self.is_full = True
        for number in list(reserved) if delete_files else ():
            with suppress(OSError):
                self._path(number).unlink()

    def _adjacent_runs(
        self, slots: Sequence[Slot], indices: Iterable[int]
    ) -> Iterator[tuple[int, int, range]]:
        """Yield the file number, first row and indices of each run of adjacent slots."""
        spans: list[list[int]] = []
        following = None
        for index in indices:
            position = slots[index][0]
            if (index, position) == following and position % self._per_file:
                spans[-1][1] += 1
            else:
                spans.append([index, index + 1])
            following = index + 1, position + 1
        for start, stop in spans:
            yield *divmod(slots[start][0], self._per_file), range(start, stop)

    def _checksums(self, slots: Sequence[Slot], images: Images, indices: range) -> list[int]:
        """Return a checksum for each index. None of them is 0, which marks an unwritten entry."""
        flat, size = images.data.cast("B"), self._image_bytes
        return [
            (slots[index][1] << 32 | zlib.crc32(flat[index * size : (index + 1) * size])) or 1
            for index in indices
        ]

    def _path(self, number: int) -> Path:
        return Path(f"{self._stem}-{number}.pixels")

    def _offset(self, row: int) -> int:
        return self._per_file * _SUM.itemsize + row * self._image_bytes
