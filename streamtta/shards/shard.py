"""This module reads one shard, and asks a server about many shards at once."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from streamtta.ahead import map_ahead
from streamtta.cache import cache_file, cached_array
from streamtta.errors import InputError
from streamtta.shards import columns, index
from streamtta.shards.download import UNVERSIONED, file_version, open_shard
from streamtta.shards.index import NO_LABEL, Index, IndexRow, Members
from streamtta.shards.locate import check_folder_is_complete, gap_in_range
from streamtta.shards.manifest import Manifest
from streamtta.shards.transport import MissingError, RefusedError, Stamp
from streamtta.shards.urls import Location

LONGEST_GAP = 100
"""This many more shards are requested after a missing one, to tell a range's end from a gap."""
_REQUESTS_AT_ONCE = 8
_ASSUMED_SHARD_BYTES = 100_000_000


class Shard:
    """A shard is one local or remote tar. Its index is built on first use, and kept in the cache.

    Args:
        location: The tar's path or URL.
        members: Which of a sample's files are its image and its label.
        manifest: The manifest of the shard's folder, if there is one.
        log: The rows of the folder's log that belong to this shard, if there is a log.
    """

    # This class avoids `cached_property`. In Python 3.11 that holds one lock for all instances, so
    # a slow download would hold up every other shard.

    def __init__(
        self, location: Location, members: Members, manifest: Manifest | None, log: pa.Table | None
    ) -> None:
        self.location, self.log = location, log
        self.is_remote, self.name = location.is_url, location.name
        self.pixel_range = manifest.pixel_range if manifest else None
        self._packed_size = manifest.shards.get(self.name) if manifest else None
        self._packed_unlabelled = manifest.unlabelled.get(self.name, 0) if manifest else 0
        self._members = replace(members, unlabelled=True) if self._packed_unlabelled else members
        self._version: Stamp | None = None
        self._index: Index | None = None

    def __str__(self) -> str:
        return str(self.location)

    def __len__(self) -> int:
        return len(self.index) if self._packed_size is None else self._packed_size

    @property
    def size_is_known(self) -> bool:
        """This is true if `len` can answer without a download."""
        return not self.is_remote or self._packed_size is not None or self._index_file().exists()

    def version(self) -> Stamp:
        """Return the version of a remote shard. The server is asked only once."""
        if self._version is None:
            self._version = file_version(self.location)
        return self._version

    @property
    def index(self) -> Index:
        if self._index is None:
            rows = self._load_index()
            self._check_against_packed(rows)
            self._index = rows
        return self._index

    def images(self, rows: Iterable[IndexRow]) -> Iterator[bytes]:
        """Yield the encoded images of these rows. Raise an error if the shard has changed."""
        with self.open() as file:
            for row in rows:
                if (image := row.read_image(file)) is None:
                    self._index_file().unlink(missing_ok=True)
                    raise InputError(f"{self} has changed since it was indexed; start again")
                yield image

    def open(self) -> BinaryIO:
        if self.is_remote:
            return open_shard(self.location, self.version())
        try:
            return open(self.location.with_secrets, "rb", buffering=0)
        except OSError as error:
            raise InputError(f"cannot read {self}: {error.strerror}") from None

    def _load_index(self) -> Index:
        def build() -> Index:
            with self.open() as file:
                return index.build_index(file, self._members, self)

        return cached_array("indexes", self._index_identity(), build)

    def _check_against_packed(self, rows: Index) -> None:
        """Raise `InputError` unless the index agrees with the packed manifest and log."""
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
        if self.log is None:
            return
        if self.log[columns.KEY].to_pylist() != [key.decode() for key in rows["key"].tolist()]:
            raise InputError(f"{self} does not hold the samples of {columns.NAME}; pack it again")

    def _index_file(self) -> Path:
        return cache_file("indexes", self._index_identity(), ".npy")

    def _index_identity(self) -> object:
        """Return everything that the index depends on, which is its key in the cache."""
        version: object
        if self.is_remote:
            version = self.version()
        else:
            # Tools such as `cp -p` restore the modification time, but not the change time.
            stat = os.stat(self.location.with_secrets)
            version = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        return index.VERSION, self.location.with_secrets, self._members, version


def existing_in_remote_range(candidates: Sequence[Shard]) -> list[Shard]:
    """Find the shards of an open range on a server. Raise `InputError` if any may be missing."""
    found, errors = list[Shard](), list[MissingError]()
    with closing(map_ahead(_missing_error, candidates, _REQUESTS_AT_ONCE)) as answers:
        for shard, error in zip(candidates, answers, strict=True):
            if error:
                errors.append(error)
            elif errors:
                raise gap_in_range(errors[0], shard.name)
            else:
                found.append(shard)
            if len(errors) > LONGEST_GAP:
                break
    if not found:
        raise errors[0]

    names, wanted = [shard.name for shard in found], {shard.name for shard in candidates}
    is_confirmed = check_folder_is_complete(found[0].location.folder, names, wanted.__contains__)
    refusal = next((error for error in errors if isinstance(error, RefusedError)), None)
    if refusal and not is_confirmed:
        raise InputError(
            f"{refusal}. So the range may end at {names[-1]}, or go on with shards that you may "
            "not read. Get access to those, or close the range at its last number"
        )
    return found


def remote_fingerprints(shards: Sequence[Shard], budget: float) -> dict[str, str]:
    """Return named digests that change when the content of these remote shards does.

    Shards are downloaded and hashed in order, within a `budget` of bytes. After the first shard,
    hashing also ends at any shard whose ETag or date can be trusted. For the remaining shards, only
    their sizes and their ETags or dates are hashed.
    """
    versions = list(map_ahead(Shard.version, shards, _REQUESTS_AT_ONCE))
    sizes, etags, dates = zip(*versions, strict=True)
    is_versioned = [not (etag or "").startswith(UNVERSIONED) for etag in etags]
    digests = {}
    for number, shard in enumerate(shards):
        # A URL's query may select different bytes of the same size and date, so its shard is read.
        version_suffices = is_versioned[number] and not shard.location.query
        budget -= sizes[number] or _ASSUMED_SHARD_BYTES
        if budget < 0 or (number > 0 and version_suffices):
            break
        digests[f"samples of shard {number}"] = _digest(shard.index[["sum", "label"]].tolist())

    metadata = {"sizes": sizes}
    if len(digests) < len(shards):
        metadata |= {"ETags": etags} if all(etags) and all(is_versioned) else {"dates": dates}
    return digests | {kind: _digest(values) for kind, values in metadata.items() if all(values)}


def _missing_error(shard: Shard) -> MissingError | None:
    """Return the error that says why a remote shard is missing, or None if it is there."""
    try:
        shard.version()
    except MissingError as error:
        return error
    return None


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
