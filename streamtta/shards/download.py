"""Files by URL, with retries, through a private cache that also serves offline."""

import atexit
import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import urlsplit

from filelock import FileLock, Timeout

from streamtta.ahead import is_abandoned
from streamtta.cache import PIXELS, SHARDS, cache_file, make_room
from streamtta.errors import InputError
from streamtta.files import atomic_write
from streamtta.shards import transport
from streamtta.shards.index import END_MARK
from streamtta.shards.transport import (
    MissingError,
    RefusedError,
    Stamp,
    TransientError,
    UnreachableError,
)
from streamtta.shards.urls import Location

log = logging.getLogger(__name__)


# MERGED waiting.py: This module waits for the network in a way that can be cancelled.


_POLL_SECONDS = 0.05

T = TypeVar("T")


class DownloadCancelledError(Exception):
    """A download was given up, because of `cancel_downloads`."""


class _State:
    """This holds plain values only, because a signal handler that took a lock could deadlock."""

    cancelled = False
    cancellations = 0


def cancel_downloads() -> None:
    """Make all who wait for the network raise `DownloadCancelledError`, until `allow_downloads`.

    It is safe in a signal handler. Local shards, and those already fetched, can still be read.
    """
    _State.cancelled = True
    _State.cancellations += 1


def allow_downloads() -> None:
    """Let new downloads start. Those that were cancelled stay so."""
    _State.cancelled = False


class Wait:
    """The waiting of one request, over all its attempts."""

    def __init__(self) -> None:
        self._cancellations = _State.cancellations

    def check(self) -> None:
        if _State.cancelled or _State.cancellations != self._cancellations or is_abandoned():
            raise DownloadCancelledError("the download was cancelled")

    def call(self, blocking: Callable[[], T]) -> T:
        """Call `blocking` on a thread that can be abandoned, since nothing interrupts a socket."""
        outcome = Future[T]()

        def work() -> None:
            try:
                outcome.set_result(blocking())
            except BaseException as error:
                outcome.set_exception(error)

        self.check()
        threading.Thread(target=work, daemon=True).start()
        while not wait([outcome], _POLL_SECONDS).done:
            self.check()
        return outcome.result()

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.check()
            time.sleep(min(left, _POLL_SECONDS))

    @contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        lock = FileLock(path)
        while not lock.is_locked:
            self.check()
            with suppress(Timeout):
                lock.acquire(_POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()


__all__ = ["DownloadCancelledError", "allow_downloads", "cancel_downloads"]


RETRY_SECONDS = (0.5, 2.0, 8.0)
MAX_RETRY_AFTER_SECONDS = 600
UNVERSIONED = "unversioned-"
"""The start of the ETag that we give a file whose server tells neither an ETag nor a date."""

_THIS_PROCESS = uuid.uuid4().hex
_ABSENT, _REFUSED = b"", b"\0refused"
_FETCHER = "streamtta-fetch-ahead"
_SILENCE_SECONDS = 600
_silent_until: dict[str, float] = {}
"""Servers that are not asked for a while, because each question would wait for a timeout."""


def stamp(url: Location) -> Stamp:
    """Return what tells this version of a file from others, or raise `MissingError`."""

    def request() -> bytes:
        told = transport.stamp(url)
        if not (told.etag or told.date):  # a size alone cannot vouch for a cached copy
            told = told._replace(etag=UNVERSIONED + _THIS_PROCESS)
        return json.dumps(told).encode()

    return Stamp(*json.loads(_ask("stamp", url, request)))


def read_if_present(url: Location) -> bytes | None:
    """Return a small file that need not exist. One that the server refuses counts as absent."""
    with suppress(MissingError):
        return _ask("content", url, lambda: b"".join(transport.blocks(url))) or None
    return None


def listing(folder: Location) -> list[str]:
    """Return the names in a folder. Those of subfolders end in a slash."""
    try:
        return json.loads(
            _ask("listing", folder, lambda: json.dumps(transport.listing(folder)).encode())
        )
    except MissingError as error:
        raise InputError(
            f"{error}. If the folder is there but may not be listed, name its shards, as in "
            "`{0..9}.tar`"
        ) from None


def open_shard(url: Location, stamp: Stamp) -> BinaryIO:
    """Open the cached copy of this version of a shard, and download it first if there is none."""
    path = cache_file(SHARDS, (url.with_secrets, stamp), ".tar")
    while True:
        try:
            with suppress(FileNotFoundError):  # not yet there, or another process just dropped it
                os.utime(path)
                return path.open("rb", buffering=0)
            _fetch(url, stamp, path)
        except OSError as error:
            raise InputError(
                f"cannot keep {url} in {path.parent}: {error.strerror}; make room, or set "
                "STREAMTTA_CACHE to another folder"
            ) from None


def fetch_ahead(open_file: Callable[[], BinaryIO]) -> None:
    def fetch() -> None:
        # Whoever needs the shard will try again, and report.
        with suppress(InputError, DownloadCancelledError):
            open_file().close()

    threading.Thread(target=fetch, name=_FETCHER, daemon=True).start()


@atexit.register
def stop_fetching_ahead() -> None:
    """Give downloads in the background the moment that they need to delete their partial files."""
    cancel_downloads()
    for thread in threading.enumerate():
        if thread.name == _FETCHER:
            thread.join(1)


def _ask(question: str, url: Location, request: Callable[[], bytes]) -> bytes:
    """Return the server's answer and keep it. If the server is out of reach, use the kept one."""
    transport.check_url(url)
    kept, wait = cache_file("answers", (question, url.with_secrets), ""), Wait()
    earlier = None
    with suppress(OSError):
        earlier = kept.read_bytes()
    server = f"{url.scheme}://{urlsplit(url.with_secrets).netloc.rpartition('@')[2]}"

    def keep(answer: bytes) -> bytes:
        if answer != earlier:
            with suppress(OSError), atomic_write(kept, private=True) as file:
                file.write(answer)
        return answer

    def attempt() -> bytes:
        if earlier is not None and time.monotonic() < _silent_until.get(server, 0):
            return _replay(url, earlier)
        try:
            return keep(_call(url, request, wait))
        except MissingError as error:
            keep(_REFUSED if isinstance(error, RefusedError) else _ABSENT)
            raise
        except UnreachableError as error:
            if earlier is None:
                raise
            if error.was_slow:
                _silent_until[server] = time.monotonic() + _SILENCE_SECONDS
            _announce_offline(server)
            return _replay(url, earlier)

    return _with_retries(attempt, wait)


def _replay(url: Location, answer: bytes) -> bytes:
    out_of_reach = f"cannot fetch {url}: the server is out of reach, and when last asked it"
    if answer == _ABSENT:
        raise MissingError(f"{out_of_reach} had no such file")
    if answer == _REFUSED:
        raise RefusedError(f"{out_of_reach} refused")
    return answer


@cache
def _announce_offline(server: str) -> None:
    log.info(f"{server} is out of reach, so its files come from the cache")


def _fetch(url: Location, stamp: Stamp, path: Path) -> None:
    wait = Wait()
    with wait.locked(path.with_suffix(".lock")):
        if not path.exists():
            _with_retries(lambda: _download(url, stamp, path, wait), wait)
            make_room([PIXELS, SHARDS], spared=path.name)


def _download(url: Location, stamp: Stamp, path: Path, wait: Wait) -> None:
    blocks, tail = transport.blocks(url, stamp), b""
    with atomic_write(path, private=True) as file:
        while block := _call(url, lambda: next(blocks, b""), wait):
            file.write(block)
            tail = (tail + block)[-len(END_MARK) :]
        if stamp.size is None and tail != END_MARK:
            raise TransientError(f"cannot fetch {url}: it arrived cut short, or is no tar file")


def _call(url: Location, request: Callable[[], T], wait: Wait) -> T:
    try:
        return wait.call(request)
    except (InputError, DownloadCancelledError):
        raise
    except Exception as error:  # each library has error classes of its own
        wait.check()
        raise transport.diagnosis(url, error) from None


def _with_retries(attempt: Callable[[], T], wait: Wait) -> T:
    for pause in RETRY_SECONDS:
        try:
            return attempt()
        except TransientError as error:
            if (asked := error.retry_after) > MAX_RETRY_AFTER_SECONDS:
                raise InputError(f"{error}; try again in {asked:,.0f} s, as it asks") from None
        wait.sleep(max(pause, asked))
    return attempt()
