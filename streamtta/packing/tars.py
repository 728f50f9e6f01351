"""WebDataset tars that cannot be read in place, because they are compressed."""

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
from streamtta.packing.items import Collection, Item, Numbering
from streamtta.shards.index import Members, build_index, key_for

OPENERS: dict[str, Callable[..., Any]] = {
    ".tar": open,
    ".tgz": gzip.open,
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def from_tars(files: Sequence[Path], numbering: Numbering, members: Members) -> Collection:
    """The files are parts of one domain."""
    items = (item for file in files for item in _items(file, members, numbering))
    return Collection(numbering.classes, items)


def _items(file: Path, members: Members, numbering: Numbering) -> Iterator[Item]:
    with tempfile.TemporaryFile() as plain:
        try:
            with OPENERS[file.suffix.lower()](file, "rb") as compressed:
                shutil.copyfileobj(compressed, plain)
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"cannot unpack {file}: {error}") from None
        plain.seek(0)
        for key, label, offset, size, *_ in build_index(plain, members, file).tolist():
            read = partial(bytes, os.pread(plain.fileno(), size, offset))
            origin = f"{file}, sample {key.decode()}"
            yield Item((), key_for(key.decode()), numbering.label(label, origin), read, origin)
