"""One shard, local or remote, with its index kept in the cache."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from streamtta.errors import InputError
from streamtta.files import whole_file
from streamtta.shards import index, remote
from streamtta.shards.cache import cache_file
from streamtta.shards.members import Members


class Shard:
    def __init__(self, location: str, members: Members, packed_size: int | None = None) -> None:
        self.location = location
        self.is_remote = remote.is_url(location)
        self._members = members
        self._packed_size = packed_size

    def __len__(self) -> int:
        return len(self.index) if self._packed_size is None else self._packed_size

    @property
    def size_is_known(self) -> bool:
        """Whether `len` can answer without a download."""
        return not self.is_remote or self._packed_size is not None or self._index_file.exists()

    @cached_property
    def index(self) -> index.Index:
        try:
            rows: index.Index = np.load(self._index_file)
        except (OSError, ValueError, EOFError):
            with self._open() as file:
                rows = index.build_index(file, self._members, self.location)
            with suppress(OSError), whole_file(self._index_file) as cached:  # it only saves time
                np.save(cached, rows)
        if self._packed_size not in (None, len(rows)):
            raise InputError(
                f"{self.location} holds {len(rows):,} samples, but `pack` wrote "
                f"{self._packed_size:,}; copy or pack it again"
            )
        return rows

    def read(self, row: int) -> tuple[str, int, bytes]:
        """A sample's key, label and image."""
        key, label, offset, size, expected = self.index[row].item()
        with self._open() as file:
            image = os.pread(file.fileno(), size, offset)
        if index.checksum(key, image) != expected:
            self._index_file.unlink(missing_ok=True)
            raise InputError(f"{self.location} has changed since it was indexed; start again")
        return key.decode(), label, image

    @cached_property
    def _index_file(self) -> Path:
        identity: list[object] = [index.VERSION, self.location, self._members]
        if not self.is_remote:
            stat = os.stat(self.location)
            identity += [stat.st_size, stat.st_mtime_ns]
        return cache_file("indexes", identity, ".npy")

    def _open(self) -> BinaryIO:
        if self.is_remote:
            return remote.open_remote(self.location)
        try:
            return open(self.location, "rb", buffering=0)
        except OSError as error:
            raise InputError(f"cannot read {self.location}: {error.strerror}") from None
