"""This module finds where each sample lies in a tar, so that it can be read in any order."""

import os
import posixpath
import tarfile
import zlib
from collections import defaultdict
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtta.errors import InputError, some
from streamtta.files import is_hidden
from streamtta.shards.members import NO_LABEL, Members, split_member

VERSION = 3
END_MARK = bytes(1024)
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_MOST_LINKS = 8
_MOST_PADDING = (1 << 20) + len(END_MARK)
"""Writers pad a tar to a whole record, which is 10 KiB by default and seldom over 1 MiB."""

Index = NDArray[np.void]
"""A `Row` for each sample."""


class Row(NamedTuple):
    key: bytes
    label: int
    offset: int
    size: int
    sum: int
    """The checksum of the key and the image."""
    label_offset: int = 0
    label_size: int = 0
    label_sum: int = 0

    def read_image(self, file: BinaryIO) -> bytes | None:
        """Return the image, or None if it or its label is no longer what was indexed."""
        image = os.pread(file.fileno(), self.size, self.offset)
        label = os.pread(file.fileno(), self.label_size, self.label_offset)
        unchanged = (checksum(self.key, image), zlib.crc32(label)) == (self.sum, self.label_sum)
        return image if unchanged else None


def checksum(key: bytes, image: bytes) -> int:
    return zlib.crc32(image, zlib.crc32(key))


def build_index(file: BinaryIO, members: Members, name: object) -> Index:
    """Index every sample in a tar, or refuse the tar. `name` is for messages."""

    def read(member: tarfile.TarInfo) -> bytes:
        if member.issym() or member.islnk():
            raise InputError("is a link to a file outside the tar; make it again with `tar -h`")
        if member.issparse():
            raise InputError("is stored as a sparse file; make the tar again without `--sparse`")
        return os.pread(file.fileno(), member.size, member.offset_data)

    rows, label_extensions, without_image = [], set[str](), {}
    for key, sample in _group_by_key(file, name).items():
        try:
            if (chosen := members.choose(sample)) is None:
                without_image[key] = sample
                continue
            label, label_place = NO_LABEL, (0, 0, 0)
            if extension := chosen[1]:
                text = read(sample[extension])
                label = members.parse_label(extension, text)
                label_place = sample[extension].offset_data, len(text), zlib.crc32(text)
                label_extensions.add(extension)
            image, stored_key = sample[chosen[0]], key.encode(errors="backslashreplace")
            image_place = image.offset_data, image.size, checksum(stored_key, read(image))
        except InputError as error:
            raise InputError(f"sample {key!r} of {name} {error}") from None
        rows.append(Row(stored_key, label, *image_place, *label_place))
    if not rows:
        raise InputError(f"{name} holds no sample with an image and a label")

    # A JSON member alone is usually metadata. If it holds a label, it is a sample's.
    for key, sample in without_image.items():
        for extension in label_extensions & sample.keys():
            label = NO_LABEL
            with suppress(InputError):
                label = members.parse_label(extension, read(sample[extension]))
            if label != NO_LABEL:
                raise InputError(
                    f"sample {key!r} of {name} has a label, but no image among "
                    f"{some(list(sample))}; make the tar again"
                )
    types = (f"S{max(len(row.key) for row in rows)}", "<i4", *("<i8", "<u4", "<u4") * 2)
    return np.array(rows, dtype=list(zip(Row._fields, types, strict=True)))


def _group_by_key(file: BinaryIO, name: object) -> dict[str, dict[str, tarfile.TarInfo]]:
    """Collect each sample's members by extension. Plain `tar` does not keep them together."""
    entries = _entries(file, name)
    by_path = {posixpath.normpath(entry.name): entry for entry in entries}
    samples: dict[str, dict[str, tarfile.TarInfo]] = defaultdict(dict)
    for entry in entries:
        if not entry.isdir() and not is_hidden(entry.name):
            key, extension = split_member(entry.name)
            if extension in samples[key]:
                raise InputError(f"{name} holds {entry.name!r} twice")
            samples[key][extension] = _followed(entry, by_path)
    return samples


def _followed(entry: tarfile.TarInfo, by_path: dict[str, tarfile.TarInfo]) -> tarfile.TarInfo:
    """Return the entry that a link leads to. A link that leads to none is returned as it is."""
    for _ in range(_MOST_LINKS):
        if not (entry.issym() or entry.islnk()):
            break
        start = posixpath.dirname(entry.name) if entry.issym() else ""
        entry = by_path.get(posixpath.normpath(posixpath.join(start, entry.linkname)), entry)
    return entry


def _entries(file: BinaryIO, name: object) -> list[tarfile.TarInfo]:
    """List a whole tar. `tarfile` stops without an error at a cut, at damage and at zeros."""
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
            entries = tar.getmembers()
            rest = os.pread(file.fileno(), _MOST_PADDING + 1, tar.offset)
    except (tarfile.TarError, ValueError):
        if os.pread(file.fileno(), 8, 0).startswith(_COMPRESSED):
            raise InputError(f"{name} is compressed; convert it with `streamtta pack`") from None
        rest = b""
    if len(rest) < len(END_MARK):
        raise InputError(f"{name} is cut short, or is no tar file; copy or pack it again")
    if rest.strip(b"\0") or len(rest) > _MOST_PADDING:
        raise InputError(
            f"{name} goes on after its last readable member, so it is damaged or is several tars "
            "joined by `cat`; copy it again, or give the tars one by one"
        )
    return entries
