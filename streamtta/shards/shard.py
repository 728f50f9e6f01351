"""One shard, local or remote, with its index kept in the cache."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from streamtta.cache import cache_file
from streamtta.errors import InputError
from streamtta.files import atomic_write
from streamtta.shards import columns, index, remote
from streamtta.shards.index import Index, Row
from streamtta.shards.manifest import Manifest
from streamtta.shards.members import NO_LABEL, Members
from streamtta.shards.transport import MissingError, Stamp
from streamtta.shards.urls import Location


class Shard:
    # No `cached_property` here: in Python 3.11 it holds one lock for all instances, so a slow
    # download would hold up every other shard.

    def __init__(
        self,
        location: Location,
        members: Members,
        packed: Manifest | None = None,
        log: pa.Table | None = None,
    ) -> None:
        self.location, self.log = location, log
        self.is_remote, self.name = location.is_url, location.name
        self.pixel_range = packed.pixel_range if packed else None
        self._packed_size = packed.shards.get(self.name) if packed else None
        self._packed_unlabelled = packed.unlabelled.get(self.name, 0) if packed else 0
        self._members = replace(members, unlabelled=True) if self._packed_unlabelled else members
        self._stamp: Stamp | None = None
        self._index: Index | None = None

    def __str__(self) -> str:
        return str(self.location)

    def __len__(self) -> int:
        return len(self.index) if self._packed_size is None else self._packed_size

    @property
    def size_is_known(self) -> bool:
        """Whether `len` can answer without a download."""
        return not self.is_remote or self._packed_size is not None or self._index_file().exists()

    def stamp(self) -> Stamp:
        """Return the version of a remote shard. The server is asked only once."""
        self._stamp = self._stamp or remote.stamp(self.location)
        return self._stamp

    def absence(self) -> MissingError | None:
        """Return the reason why the shard cannot be had, or None if it is there."""
        if not self.is_remote:
            exists = os.path.exists(self.location.with_secrets)
            return None if exists else MissingError(f"there is no shard at {self}")
        try:
            self.stamp()
        except MissingError as error:
            return error
        return None

    @property
    def index(self) -> Index:
        if self._index is None:
            self._index = self._checked(self._load_index())
        return self._index

    def images(self, rows: Iterable[Row]) -> Iterator[bytes]:
        with self.open() as file:
            for row in rows:
                if (image := row.read_image(file)) is None:
                    self._index_file().unlink(missing_ok=True)
                    raise InputError(f"{self} has changed since it was indexed; start again")
                yield image

    def open(self) -> BinaryIO:
        if self.is_remote:
            return remote.open_shard(self.location, self.stamp())
        try:
            return open(self.location.with_secrets, "rb", buffering=0)
        except OSError as error:
            raise InputError(f"cannot read {self}: {error.strerror}") from None

    def _load_index(self) -> Index:
        kept = self._index_file()
        try:
            rows: Index = np.load(kept)
        except (OSError, ValueError, EOFError):
            with self.open() as file:
                rows = index.build_index(file, self._members, self)
            with (
                suppress(OSError),
                atomic_write(kept, private=True) as cached,
            ):  # it only saves time
                np.save(cached, rows)
        return rows

    def _checked(self, rows: Index) -> Index:
        unlabelled = int((rows["label"] == NO_LABEL).sum())
        for what, found, packed in (
            ("samples", len(rows), self._packed_size),
            ("samples without a label", unlabelled, self._packed_unlabelled or None),
        ):
            if packed not in (None, found):
                raise InputError(
                    f"{self} holds {found:,} {what}, but `pack` wrote {packed:,}; copy or pack "
                    "it again"
                )
        if self.log is not None and self.log[columns.KEY].to_pylist() != [
            key.decode() for key in rows["key"].tolist()
        ]:
            raise InputError(f"{self} does not hold the samples of {columns.NAME}; pack it again")
        return rows

    def _index_file(self) -> Path:
        state: object
        if self.is_remote:
            state = self.stamp()
        else:
            # Tools such as `cp -p` put the time of modification back, but not that of change.
            stat = os.stat(self.location.with_secrets)
            state = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        identity = index.VERSION, self.location.with_secrets, self._members, state
        return cache_file("indexes", identity, ".npy")
