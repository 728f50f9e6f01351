"""One shard, local or remote, with its index kept in the cache."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from streamtta.ahead import map_ahead
from streamtta.cache import cache_file
from streamtta.errors import InputError
from streamtta.files import atomic_write
from streamtta.shards import columns, index
from streamtta.shards.download import UNVERSIONED, open_shard, stamp
from streamtta.shards.index import NO_LABEL, Index, Members, Row
from streamtta.shards.locate import TO_PLAY_A_PART, check_against_declared
from streamtta.shards.manifest import Manifest
from streamtta.shards.transport import MissingError, RefusedError, Stamp
from streamtta.shards.urls import Location

log = logging.getLogger(__name__)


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
        self._stamp = self._stamp or stamp(self.location)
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
            return open_shard(self.location, self.stamp())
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


# MERGED survey.py: This module asks of many shards at once which are there, and whether they ha ...


LONGEST_GAP = 100
"""A server is asked for this many shards after the last one, to tell the end from a gap."""
_REQUESTS_AT_ONCE = 8
_ASSUMED_BYTES = 100_000_000


def until_end(candidates: Sequence[Shard]) -> list[Shard]:
    """Return the shards of an open range, and stop unless it is clear that they are all."""
    is_remote, folder = candidates[0].is_remote, candidates[0].location.folder
    found, absences = list[Shard](), list[MissingError]()
    with closing(map_ahead(Shard.absence, candidates, _REQUESTS_AT_ONCE * is_remote)) as answers:
        for shard, absence in zip(candidates, answers, strict=True):
            if absence:
                absences.append(absence)
            elif absences:
                raise InputError(f"{absences[0]}, though {shard.name} is there. {TO_PLAY_A_PART}")
            else:
                found.append(shard)
            if is_remote and len(absences) > LONGEST_GAP:
                break
    if not found:
        raise absences[0]

    names, wanted = [shard.name for shard in found], {shard.name for shard in candidates}
    is_declared = check_against_declared(folder, names, wanted.__contains__)
    refusal = next((each for each in absences if isinstance(each, RefusedError)), None)
    if refusal and not is_declared:
        raise InputError(
            f"{refusal}. So the range may end at {names[-1]}, or go on with shards that you may "
            "not read. Get access to those, or close the range at its last number"
        )
    log.info(f"the range in {folder} ends at {names[-1]}, after {len(names):,} shards")
    return found


def content_marks(shards: Sequence[Shard], budget: float) -> dict[str, str]:
    """Return digests that change with remote shards' content. Fetch `budget` bytes at most."""
    stamps = list(map_ahead(Shard.stamp, shards, _REQUESTS_AT_ONCE))
    sizes, etags, dates = zip(*stamps, strict=True)
    versioned = [not (etag or "").startswith(UNVERSIONED) for etag in etags]
    marks = {}
    for number, shard in enumerate(shards):
        # Another query may select other bytes of the same size and date, so those are read.
        stamp_suffices = versioned[number] and not shard.location.query
        budget -= sizes[number] or _ASSUMED_BYTES
        if budget < 0 or (number > 0 and stamp_suffices):
            break
        marks[f"samples of shard {number}"] = _digest(shard.index[["sum", "label"]].tolist())

    told = {"sizes": sizes}
    if len(marks) < len(shards):
        told |= {"ETags": etags} if all(etags) and all(versioned) else {"dates": dates}
    return marks | {kind: _digest(values) for kind, values in told.items() if all(values)}


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
