"""The cache keeps downloads and slow results. Everything in it can be deleted and made again."""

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
_EVICTABLE = {SHARDS: "*.tar", PIXELS: "*.pixels"}  # Only these files count towards the limit.


def cache_file(kind: str, identity: object, suffix: str) -> Path:
    """Return a cached file's path. New folders are private, since they may hold users' images."""
    with suppress(OSError):  # If this fails, the later write reports the error.
        _folder(kind).parent.mkdir(0o700, parents=True, exist_ok=True)
        _folder(kind).mkdir(0o700, exist_ok=True)
    return _folder(kind) / (hashlib.sha256(repr(identity).encode()).hexdigest()[:32] + suffix)


def cached_array(kind: str, identity: object, make: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """Return the cached array, or make and cache it. A failure of the cache is ignored."""
    path = cache_file(kind, identity, ".npy")
    with suppress(OSError, ValueError, EOFError):
        return np.load(path)
    array = make()
    with suppress(OSError), atomic_write(path, private=True) as file:
        np.save(file, array)
    return array


def cache_limit() -> float:
    """Return how many bytes the downloaded shards and cached pixels may take together."""
    gigabytes = os.environ.get("STREAMTTA_CACHE_GB", "20")
    try:
        return float(gigabytes) * 1e9
    except ValueError:
        raise InputError(f"STREAMTTA_CACHE_GB must be a number, not {gigabytes!r}") from None


def make_room(kinds: Sequence[str], spared: str, at_least: float = 0) -> bool:
    """Delete files until the cache is within its limit and `at_least` bytes are freed.

    The `kinds` are emptied in the given order, and each loses its least recently used files first.
    Files whose names start with `spared` are kept. Return whether enough was freed.
    """
    files = {kind: _oldest_first(kind) for kind in _EVICTABLE}
    held = sum(size for sizes in files.values() for size in sizes.values())
    excess = max(held - cache_limit(), at_least)
    for kind in kinds:
        for path, size in files[kind].items():
            if excess > 0 and not path.name.startswith(spared):
                path.unlink(missing_ok=True)
                excess -= size
    return excess <= 0


def _oldest_first(kind: str) -> dict[Path, int]:
    """Return the size of each file of a kind, least recently used first."""
    found = []
    for path in _folder(kind).glob(_EVICTABLE[kind]):
        with suppress(FileNotFoundError):  # Another process may be making room too.
            stat = path.stat()
            found.append((stat.st_mtime_ns, path, stat.st_size))
    return {path: size for _, path, size in sorted(found)}


def _folder(kind: str) -> Path:
    return Path(os.environ.get("STREAMTTA_CACHE") or platformdirs.user_cache_dir("streamtta"), kind)
