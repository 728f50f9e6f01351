"""Shards by URL, through a cache of whole files that drops the least recently used."""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from filelock import FileLock

from streamtta.errors import InputError
from streamtta.files import whole_file
from streamtta.shards.cache import cache_file, download_limit
from streamtta.shards.index import END_MARK

# fsspec knows many more, and some of them run commands or read local files.
SCHEMES = ("https", "http", "s3", "gs", "hf")
RETRY_SECONDS = (0.5, 2.0, 8.0)

T = TypeVar("T")


def is_url(location: str) -> bool:
    return re.match(r"[\w+:]+://", location) is not None


def open_remote(url: str) -> BinaryIO:
    path = cache_file("shards", url, ".tar")
    while True:
        try:
            os.utime(path)
            return path.open("rb", buffering=0)
        except FileNotFoundError:  # not yet there, or another process just dropped it
            _fetch(url, path)


def fetch_ahead(url: str) -> None:
    def fetch() -> None:
        with suppress(InputError, OSError):  # whoever needs the shard will try again, and report
            open_remote(url).close()

    threading.Thread(target=fetch, daemon=True).start()


def read_if_present(url: str) -> bytes | None:
    def read() -> bytes | None:
        filesystem, path = _filesystem(url)
        return filesystem.cat_file(path) if filesystem.exists(path) else None

    return _with_retries(url, read)


def glob_remote(pattern: str) -> list[str]:
    filesystem, path = _filesystem(pattern)
    found = _with_retries(pattern, lambda: filesystem.glob(path))
    return [filesystem.unstrip_protocol(name) for name in found]


def _filesystem(url: str) -> tuple[Any, str]:
    import fsspec

    if url.partition("://")[0] not in SCHEMES or "::" in url:
        raise InputError(f"cannot read {url!r}: a URL is one of {', '.join(SCHEMES)}, with no `::`")
    try:
        filesystem, path = fsspec.url_to_fs(url)
    except ImportError as error:
        raise InputError(f"cannot read {url}: {error}") from None
    return filesystem, path


def _fetch(url: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _with_retries(url, lambda: _download(url, path))
            _make_room(kept=path)


def _download(url: str, path: Path) -> None:
    filesystem, name = _filesystem(url)
    # Many web servers cannot serve ranges, so ask those for one stream.
    streaming = {"block_size": 0} if url.startswith("http") else {}
    with filesystem.open(name, **streaming) as remote, whole_file(path) as local:
        tail = b""
        while block := remote.read(1 << 20):
            local.write(block)
            tail = (tail + block)[-len(END_MARK) :]
        if tail != END_MARK or remote.size not in (None, local.tell()):
            raise OSError("it arrived cut short, or is no plain tar file")


def _with_retries(url: str, attempt: Callable[[], T]) -> T:
    pauses = iter(RETRY_SECONDS)
    while True:
        try:
            return attempt()
        except InputError:
            raise
        except Exception as error:  # each filesystem has error classes of its own
            if (pause := next(pauses, None)) is None:
                missing = isinstance(error, FileNotFoundError)
                cause = (error.__cause__ or "there is no such file") if missing else error
                raise InputError(f"cannot fetch {url}: {cause}") from None
            time.sleep(pause)


def _make_room(kept: Path) -> None:
    with FileLock(kept.with_name("all.lock")):
        sizes = {path: path.stat() for path in kept.parent.glob("*.tar")}
        excess = sum(stat.st_size for stat in sizes.values()) - download_limit()
        for path in sorted(sizes, key=lambda path: sizes[path].st_mtime_ns):
            if excess > 0 and path != kept:
                path.unlink()
                excess -= sizes[path].st_size
