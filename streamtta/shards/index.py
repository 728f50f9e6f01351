"""This module finds where each sample lies in a tar, so that it can be read in any order."""

import json
import os
import posixpath
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtta.errors import InputError, some
from streamtta.files import is_hidden
from streamtta.vision.decode import RARE_SUFFIXES, SUFFIXES

# MERGED members.py: Which member of a sample is its image, and which its label.


NO_LABEL = -1
"""The label of a sample that has none."""

_LABEL_FIELDS = ("label", "cls", "class", "target")
_IF_UNLABELLED = "; if it is meant to have no label, give the domain `unlabelled: true`"


def split_member(name: str) -> tuple[str, str]:
    """Return a member's key and extension. The key ends at the first dot of the base name."""
    folder, slash, base = name.removeprefix("./").rpartition("/")
    stem, _, extension = base.partition(".")
    return folder + slash + stem, extension.lower()


def key_for(path: str) -> str:
    """The key that `pack` gives an image: its path, less a usual suffix, with `_` for dots."""
    stem, _, suffix = path.rpartition(".")
    parts = (stem if suffix.lower() in SUFFIXES else path).replace("\\", "/").split("/")
    return "/".join(part.replace(".", "_") for part in parts if part not in ("", "."))


@dataclass(frozen=True)
class Members:
    """Extensions, such as `input.jpg`. Those left out are found by convention."""

    image: str | None = None
    label: str | None = None
    label_field: str | None = None
    unlabelled: bool = False
    """Whether a sample may lack its label, or have -1."""

    def choose(self, extensions: Collection[str]) -> tuple[str, str | None] | None:
        """Return the image's and the label's extension, or None for a file that is no sample."""
        images = _matching(extensions, self.image, SUFFIXES)
        images = images or _matching(extensions, self.image, RARE_SUFFIXES)
        labels = _matching(extensions, self.label, {"json" if self.label_field else "cls"})
        if not images and not labels:
            return None
        labels = labels or _matching(extensions, self.label, {"json"})
        if self.unlabelled and len(images) == 1 and not labels:
            return images[0], None
        for role, found in ("image", images), ("label", labels):
            if len(found) != 1:
                problem = f"has {len(found) or 'no'} {role} members among {some(list(extensions))}"
                advice = f"name the right one with `{role}`"
                if len(extensions) == 1 and images:
                    advice = "if this is an archive of class folders, unpack it and pack those"
                hint = _IF_UNLABELLED if role == "label" and not found else ""
                raise InputError(f"{problem}; {advice}{hint}")
        return images[0], labels[0]

    def parse_label(self, extension: str, data: bytes) -> int:
        try:
            label = json.loads(data) if extension.endswith("json") else int(data)
        except ValueError:
            label = data
        if isinstance(label, dict):
            fields = [self.label_field] if self.label_field else _LABEL_FIELDS
            field = next((field for field in fields if field in label), None)
            if field is None and not self.unlabelled:
                raise InputError(
                    f"has the fields {some(list(label))}; set `label_field` to one{_IF_UNLABELLED}"
                )
            label = label.get(field)
        if (absent := label in (None, NO_LABEL)) and self.unlabelled:
            return NO_LABEL
        if type(label) is not int or not 0 <= label < 2**31:
            raise InputError(
                f"has {data[:40]!r} as its label, which is no class number from 0"
                + _IF_UNLABELLED * absent
            )
        return label


def _matching(extensions: Collection[str], named: str | None, usual: Collection[str]) -> list[str]:
    if named:
        return [extension for extension in extensions if extension == named.lower().lstrip(".")]
    return [extension for extension in extensions if extension.rpartition(".")[2] in usual]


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
