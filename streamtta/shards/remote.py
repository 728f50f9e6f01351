"""Files by URL, through a cache of whole shards that drops the least recently used."""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit

from filelock import FileLock, Timeout

from streamtta.cache import PIXELS, SHARDS, cache_file, make_room
from streamtta.errors import InputError
from streamtta.files import atomic_write
from streamtta.shards import transport
from streamtta.shards.index import END_MARK
from streamtta.shards.retries import AbsentError, with_retries
from streamtta.shards.transport import Stamp
from streamtta.shards.urls import is_url
from streamtta.shards.waiting import DownloadCancelledError, Wait, allow_downloads, cancel_downloads

__all__ = ["DownloadCancelledError", "allow_downloads", "cancel_downloads", "is_url"]

RETRY_SECONDS = (0.5, 2.0, 8.0)

_SILENCE_SECONDS = 600
_silent_until: dict[str, float] = {}
"""Servers behind a firewall, where each question would wait for a timeout."""


def open_remote(url: str, stamp: Stamp) -> BinaryIO:
    """A file whose stamp has changed is fetched anew."""
    path = cache_file(SHARDS, (url, stamp), ".tar")
    while True:
        try:
            os.utime(path)
            return path.open("rb", buffering=0)
        except FileNotFoundError:  # not yet there, or another process just dropped it
            _fetch(url, path)


def fetch_ahead(open_shard: Callable[[], BinaryIO]) -> None:
    def fetch() -> None:
        # Whoever needs the shard will try again, and report.
        with suppress(InputError, OSError, DownloadCancelledError):
            open_shard().close()

    threading.Thread(target=fetch, daemon=True).start()


def read_if_present(url: str) -> bytes | None:
    return _ask("content", url, lambda: b"".join(transport.blocks(url))) or None


def stamp_if_present(url: str) -> Stamp | None:
    answer = _ask("stamp", url, lambda: json.dumps(transport.stamp(url)).encode())
    return Stamp(*json.loads(answer)) if answer else None


def glob_remote(pattern: str) -> list[str]:
    wait = Wait()
    return with_retries(
        pattern, lambda: wait.call(lambda: transport.glob(pattern)), wait, RETRY_SECONDS
    )


def _ask(question: str, url: str, request: Callable[[], bytes]) -> bytes:
    """Empty for an absent file. Answers are kept, so that a filled cache serves offline."""
    transport.check_url(url)
    kept, wait = cache_file("answers", (question, url), ""), Wait()
    earlier = kept.read_bytes() if kept.exists() else None

    server = urlsplit(url).netloc

    def attempt() -> bytes:
        if earlier is not None and time.monotonic() < _silent_until.get(server, 0):
            return earlier
        try:
            return wait.call(request)
        except URLError as error:
            if earlier is None or isinstance(error, HTTPError):
                raise
            if isinstance(error.reason, TimeoutError):
                _silent_until[server] = time.monotonic() + _SILENCE_SECONDS
            return earlier

    try:
        answer = with_retries(url, attempt, wait, RETRY_SECONDS)
    except AbsentError:
        answer = b""
    if answer != earlier:
        with suppress(OSError), atomic_write(kept) as file:
            file.write(answer)
    return answer


def _fetch(url: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    wait = Wait()
    _remove_stale_partial_files(path.parent)
    with wait.locked(path.with_suffix(".lock")):
        if not path.exists():
            with_retries(url, lambda: _download(url, path, wait), wait, RETRY_SECONDS)
            make_room([PIXELS, SHARDS], spared=path.name)


def _download(url: str, path: Path, wait: Wait) -> None:
    blocks, partial, tail = transport.blocks(url), path.with_suffix(".partial"), b""
    with wait.writing(partial), partial.open("wb") as file:
        while block := wait.call(lambda: next(blocks, b"")):
            file.write(block)
            tail = (tail + block)[-len(END_MARK) :]
        if tail != END_MARK:
            raise OSError("it arrived cut short, or is no plain tar file")
        file.flush()
        os.fsync(file.fileno())
        partial.replace(path)


def _remove_stale_partial_files(folder: Path) -> None:
    """A download in progress holds its lock, and one that was killed does not."""
    for partial in folder.glob("*.partial"):
        with suppress(Timeout), FileLock(partial.with_suffix(".lock"), timeout=0):
            partial.unlink(missing_ok=True)
