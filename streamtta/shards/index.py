"""This module finds where each sample lies in a tar, so that it can be read in any order."""

import json
import os
import posixpath
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtta.errors import InputError, first_few
from streamtta.files import is_hidden
from streamtta.vision.decode import RARE_SUFFIXES, SUFFIXES

NO_LABEL = -1
"""A sample without a label gets this value as its label."""
VERSION = 3
"""Increase this when the content of an index changes, so that cached indexes are built again."""
END_MARK = bytes(1024)
"""A complete tar ends in these two blocks of zeros."""

_MAX_PADDING = (1 << 20) + len(END_MARK)
"""Writers pad a tar to a whole record, which is 10 KiB by default and seldom over 1 MiB."""
_MAX_LINK_DEPTH = 8
_COMPRESSION_SIGNATURES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_USUAL_LABEL_FIELDS = ("label", "cls", "class", "target")
_UNLABELLED_HINT = "; if it is meant to have no label, give the domain `unlabelled: true`"

Index = NDArray[np.void]
"""An index is a structured array that has an `IndexRow` for each sample."""


@dataclass(frozen=True)
class Members:
    """These settings say which of a sample's files in a tar are its image and its label.

    `image` and `label` are extensions, such as `input.jpg`. `label_field` is the label's key in a
    JSON file. Those left out are found by convention.
    """

    image: str | None = None
    label: str | None = None
    label_field: str | None = None
    unlabelled: bool = False
    """If this is true, a sample may lack its label, or have the label -1."""

    def choose(self, extensions: Collection[str]) -> tuple[str, str | None] | None:
        """Return the extensions of the image and the label, or None if there is neither."""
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
                problem = (
                    f"has {len(found) or 'no'} {role} members among {first_few(list(extensions))}"
                )
                advice = f"name the right one with `{role}`"
                if len(extensions) == 1 and images:
                    advice = "if this is an archive of class folders, unpack it and pack those"
                hint = _UNLABELLED_HINT if role == "label" and not found else ""
                raise InputError(f"{problem}; {advice}{hint}")
        return images[0], labels[0]

    def parse_label(self, extension: str, data: bytes) -> int:
        try:
            label = json.loads(data) if extension.endswith("json") else int(data)
        except ValueError:
            label = data
        if isinstance(label, dict):
            fields = [self.label_field] if self.label_field else _USUAL_LABEL_FIELDS
            field = next((field for field in fields if field in label), None)
            if field is None and not self.unlabelled:
                names = first_few(list(label))
                raise InputError(
                    f"has the fields {names}; set `label_field` to one{_UNLABELLED_HINT}"
                )
            label = label.get(field)
        is_absent = label in (None, NO_LABEL)
        if is_absent and self.unlabelled:
            return NO_LABEL
        if type(label) is not int or not 0 <= label < 2**31:
            hint = _UNLABELLED_HINT if is_absent else ""
            raise InputError(
                f"has {data[:40]!r} as its label, which is not a class number of 0 or more{hint}"
            )
        return label


class IndexRow(NamedTuple):
    """A row says where a sample's image and label lie in the tar, and holds their checksums."""

    key: bytes
    label: int
    offset: int
    size: int
    sum: int
    """This checksum covers the key and the image."""
    label_offset: int = 0
    label_size: int = 0
    label_sum: int = 0

    def read_image(self, file: BinaryIO) -> bytes | None:
        """Return the image, or None if the image or its label has changed since it was indexed."""
        image = os.pread(file.fileno(), self.size, self.offset)
        label = os.pread(file.fileno(), self.label_size, self.label_offset)
        unchanged = _checksum(self.key, image) == self.sum and zlib.crc32(label) == self.label_sum
        return image if unchanged else None


def build_index(file: BinaryIO, members: Members, name: object) -> Index:
    """Index every sample in a tar, or refuse the tar. `name` is for messages."""
    rows, label_extensions, without_image = [], set[str | None](), {}
    for key, sample in _group_by_key(file, name).items():
        try:
            extensions = members.choose(sample)
            if extensions is None:
                without_image[key] = sample
            else:
                rows.append(_make_row(file, key, sample, members, *extensions))
                label_extensions.add(extensions[1])
        except InputError as error:
            raise InputError(f"sample {key!r} of {name} {error}") from None
    if not rows:
        raise InputError(f"{name} holds no sample with an image and a label")

    # A lone JSON file is usually metadata. If it holds a label, its sample has lost the image.
    for key, sample in without_image.items():
        for extension in sample.keys() & label_extensions:
            try:
                label = members.parse_label(extension, _read_member(file, sample[extension]))
            except InputError:
                continue
            if label != NO_LABEL:
                raise InputError(
                    f"sample {key!r} of {name} has a label, but no image among "
                    f"{first_few(list(sample))}; make the tar again"
                )
    key_type = f"S{max(len(row.key) for row in rows)}"
    types = key_type, "<i4", "<i8", "<u4", "<u4", "<i8", "<u4", "<u4"
    return np.array(rows, dtype=list(zip(IndexRow._fields, types, strict=True)))


def key_for(path: str) -> str:
    """Return an image's key, which is its path without a usual suffix and with `_` for dots."""
    stem, _, suffix = path.rpartition(".")
    parts = (stem if suffix.lower() in SUFFIXES else path).replace("\\", "/").split("/")
    return "/".join(part.replace(".", "_") for part in parts if part not in ("", "."))


def encode_key(key: str) -> bytes:
    """Return a key as an index stores it. Bytes of a file name that are not UTF-8 are escaped."""
    return key.encode(errors="backslashreplace")


def _checksum(key: bytes, image: bytes) -> int:
    return zlib.crc32(image, zlib.crc32(key))


def _make_row(
    file: BinaryIO,
    key: str,
    sample: dict[str, tarfile.TarInfo],
    members: Members,
    image_extension: str,
    label_extension: str | None,
) -> IndexRow:
    label, label_fields = NO_LABEL, (0, 0, 0)
    if label_extension:
        text = _read_member(file, sample[label_extension])
        label = members.parse_label(label_extension, text)
        label_fields = sample[label_extension].offset_data, len(text), zlib.crc32(text)
    image, encoded_key = sample[image_extension], encode_key(key)
    image_sum = _checksum(encoded_key, _read_member(file, image))
    return IndexRow(encoded_key, label, image.offset_data, image.size, image_sum, *label_fields)


def _read_member(file: BinaryIO, member: tarfile.TarInfo) -> bytes:
    if member.issym() or member.islnk():
        raise InputError("is a link to a file outside the tar; make it again with `tar -h`")
    if member.issparse():
        raise InputError("is stored as a sparse file; make the tar again without `--sparse`")
    return os.pread(file.fileno(), member.size, member.offset_data)


def _matching(extensions: Collection[str], named: str | None, usual: Collection[str]) -> list[str]:
    """Return the extensions that the user named, or else those that end in a usual suffix."""
    if named:
        return [extension for extension in extensions if extension == named.lower().lstrip(".")]
    return [extension for extension in extensions if extension.rpartition(".")[2] in usual]


def _group_by_key(file: BinaryIO, name: object) -> dict[str, dict[str, tarfile.TarInfo]]:
    """Collect each sample's members by extension. Plain `tar` does not keep them together."""
    entries = _list_entries(file, name)
    by_path = {posixpath.normpath(entry.name): entry for entry in entries}
    samples: dict[str, dict[str, tarfile.TarInfo]] = defaultdict(dict)
    for entry in entries:
        if not entry.isdir() and not is_hidden(entry.name):
            key, extension = _split_member_name(entry.name)
            if extension in samples[key]:
                raise InputError(f"{name} holds {entry.name!r} twice")
            samples[key][extension] = _follow_links(entry, by_path)
    return samples


def _split_member_name(name: str) -> tuple[str, str]:
    """Return a member's key and extension. The key ends at the first dot of the base name."""
    folder, slash, base = name.removeprefix("./").rpartition("/")
    stem, _, extension = base.partition(".")
    return folder + slash + stem, extension.lower()


def _follow_links(entry: tarfile.TarInfo, by_path: dict[str, tarfile.TarInfo]) -> tarfile.TarInfo:
    """Return the entry that a link leads to. A link that leaves the tar is returned as it is."""
    for _ in range(_MAX_LINK_DEPTH):
        if not (entry.issym() or entry.islnk()):
            break
        start = posixpath.dirname(entry.name) if entry.issym() else ""
        entry = by_path.get(posixpath.normpath(posixpath.join(start, entry.linkname)), entry)
    return entry


def _list_entries(file: BinaryIO, name: object) -> list[tarfile.TarInfo]:
    """List a tar's entries. Raise `InputError` unless the tar is complete.

    `tarfile` silently stops reading where a tar is truncated, damaged or zeroed, so this function
    checks the bytes after the last entry.
    """
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
            entries = tar.getmembers()
            rest = os.pread(file.fileno(), _MAX_PADDING + 1, tar.offset)
    except (tarfile.TarError, ValueError):
        if os.pread(file.fileno(), 8, 0).startswith(_COMPRESSION_SIGNATURES):
            raise InputError(f"{name} is compressed; convert it with `streamtta pack`") from None
        rest = b""
    if len(rest) < len(END_MARK):
        raise InputError(f"{name} is cut short, or is not a tar file; copy or pack it again")
    if rest.strip(b"\0") or len(rest) > _MAX_PADDING:
        raise InputError(
            f"{name} goes on after its last readable member, so it is damaged or is several tars "
            "joined by `cat`; copy it again, or give the tars one by one"
        )
    return entries
