"""Where downloads and slow results are kept. Everything there can be deleted and made again."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from numpy.typing import NDArray

from streamtta.errors import InputError
from streamtta.files import atomic_write

SHARDS, PIXELS = "shards", "pixels"
_LIMITED = {SHARDS: "*.tar", PIXELS: "*.pixels"}


def cache_file(kind: str, identity: object, suffix: str) -> Path:
    """Name a file in the cache. A new folder is private, since users' images may be."""
    with suppress(OSError):  # whoever needs to write there says what is wrong
        _folder(kind).parent.mkdir(0o700, parents=True, exist_ok=True)
        _folder(kind).mkdir(0o700, exist_ok=True)
    return _folder(kind) / (hashlib.sha256(repr(identity).encode()).hexdigest()[:32] + suffix)


def cached_array(kind: str, identity: object, make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """What `make` returns. A cache that is damaged or cannot be written costs only time."""
    path = cache_file(kind, identity, ".npy")
    with suppress(OSError, ValueError, EOFError):
        return np.load(path)
    array = make()
    with suppress(OSError), atomic_write(path, private=True) as file:
        np.save(file, array)
    return array


def cache_limit() -> float:
    """In bytes, for downloaded shards and finished pixels together."""
    gigabytes = os.environ.get("STREAMTTA_CACHE_GB", "20")
    try:
        return float(gigabytes) * 1e9
    except ValueError:
        raise InputError(f"STREAMTTA_CACHE_GB must be a number, not {gigabytes!r}") from None


def make_room(kinds: Sequence[str], spared: str, at_least: float = 0) -> bool:
    """Drop files until the rest keep to the limit and `at_least` bytes are freed, if that can be.

    One of `kinds` goes after the other, the least recently used first. Files whose names start
    with `spared` stay.
    """
    files = {kind: _oldest_first(kind) for kind in _LIMITED}
    held = sum(size for sizes in files.values() for size in sizes.values())
    excess = max(held - cache_limit(), at_least)
    for kind in kinds:
        for path, size in files[kind].items():
            if excess > 0 and not path.name.startswith(spared):
                path.unlink(missing_ok=True)
                excess -= size
    return excess <= 0


def _oldest_first(kind: str) -> dict[Path, int]:
    """The files' sizes."""
    found = []
    for path in _folder(kind).glob(_LIMITED[kind]):
        with suppress(FileNotFoundError):  # another process is making room too
            stat = path.stat()
            found.append((stat.st_mtime_ns, path, stat.st_size))
    return {path: size for _, path, size in sorted(found)}


def _folder(kind: str) -> Path:
    return Path(os.environ.get("STREAMTTA_CACHE") or platformdirs.user_cache_dir("streamtta"), kind)
