"""Where each sample lies in a tar, so that it can be read in any order."""

import os
import tarfile
import zlib
from collections import defaultdict
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from streamtta.errors import InputError
from streamtta.files import is_hidden
from streamtta.shards.members import Members, split_member

VERSION = 1
END_MARK = bytes(1024)
_COMPRESSED = (b"\x1f\x8b", b"BZh9", b"\xfd7zXZ")

Index = NDArray[np.void]
"""A row for each sample: key, label, and the image's offset, size and checksum."""


def checksum(key: bytes, image: bytes) -> int:
    return zlib.crc32(image, zlib.crc32(key))


def build_index(file: BinaryIO, members: Members, name: object) -> Index:
    def read(member: tarfile.TarInfo) -> bytes:
        return os.pread(file.fileno(), member.size, member.offset_data)

    rows = []
    for key, sample in _group_by_key(file, name).items():
        try:
            if (chosen := members.choose(sample)) is None:
                continue
            label = members.parse_label(chosen[1], read(sample[chosen[1]]))
        except InputError as error:
            raise InputError(f"sample {key!r} of {name} {error}") from None
        image, stored_key = sample[chosen[0]], key.encode(errors="backslashreplace")
        rows.append(
            (stored_key, label, image.offset_data, image.size, checksum(stored_key, read(image)))
        )
    if not rows:
        raise InputError(f"{name} holds no sample with an image and a label")
    width = max(len(row[0]) for row in rows)
    columns = {"key": f"S{width}", "label": "<i4", "offset": "<i8", "size": "<i8", "sum": "<u4"}
    return np.array(rows, dtype=list(columns.items()))


def _group_by_key(file: BinaryIO, name: object) -> dict[str, dict[str, tarfile.TarInfo]]:
    """Plain `tar` does not keep a sample's members together."""
    if os.pread(file.fileno(), 8, 0).startswith(_COMPRESSED):
        raise InputError(f"{name} is compressed; convert it with `streamtta pack`")
    samples: dict[str, dict[str, tarfile.TarInfo]] = defaultdict(dict)
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar.getmembers():
                if (member.isfile() or member.islnk()) and not is_hidden(member.name):
                    key, extension = split_member(member.name)
                    if extension in samples[key]:
                        raise InputError(f"{name} holds {member.name!r} twice")
                    linked = tar.getmember(member.linkname) if member.islnk() else member
                    samples[key][extension] = linked
            # tarfile itself takes a file that was cut between two members for a whole one.
            whole = os.pread(file.fileno(), len(END_MARK), tar.offset) == END_MARK
    except (tarfile.TarError, KeyError):
        whole = False
    if not whole:
        raise InputError(f"{name} is cut short, or is no tar file; copy or pack it again")
    return samples
