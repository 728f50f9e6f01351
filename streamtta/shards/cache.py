"""Where indexes and downloads are kept. Everything there can be deleted and made again."""

import hashlib
import os
from pathlib import Path

import platformdirs

from streamtta.errors import InputError


def cache_file(kind: str, identity: object, suffix: str) -> Path:
    home = os.environ.get("STREAMTTA_CACHE") or platformdirs.user_cache_dir("streamtta")
    return Path(home, kind, hashlib.sha256(repr(identity).encode()).hexdigest()[:32] + suffix)


def download_limit() -> float:
    """In bytes."""
    gigabytes = os.environ.get("STREAMTTA_CACHE_GB", "20")
    try:
        return float(gigabytes) * 1e9
    except ValueError:
        raise InputError(f"STREAMTTA_CACHE_GB must be a number, not {gigabytes!r}") from None
