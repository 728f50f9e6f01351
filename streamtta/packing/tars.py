"""This module reads WebDataset tars to repack them. A run cannot play a compressed tar directly."""

import bz2
import gzip
import lzma
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from streamtta.errors import InputError
from streamtta.packing.items import Dataset, Item
from streamtta.packing.numbering import Numbering
from streamtta.shards.index import Members, build_index, key_for

OPENERS: dict[str, Callable[..., Any]] = {
    ".tar": open,
    ".tgz": gzip.open,
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def from_tars(files: Sequence[Path], numbering: Numbering, members: Members) -> Dataset:
    """Read these tars as the parts of one domain."""
    items = (item for file in files for item in _items(file, members, numbering))
    return Dataset(numbering.classes, items)


def _items(file: Path, members: Members, numbering: Numbering) -> Iterator[Item]:
    with tempfile.TemporaryFile() as unpacked:
        try:
            with OPENERS[file.suffix.lower()](file, "rb") as compressed:
                shutil.copyfileobj(compressed, unpacked)
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"cannot unpack {file}: {error}") from None
        unpacked.seek(0)
        for key, label, offset, size, *_ in build_index(unpacked, members, file).tolist():
            # The image is read now, because the file may be closed before `read` is called.
            read = partial(bytes, os.pread(unpacked.fileno(), size, offset))
            origin = f"{file}, sample {key.decode()}"
            yield Item((), key_for(key.decode()), numbering.label(label, origin), read, origin)
