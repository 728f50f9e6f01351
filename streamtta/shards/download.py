"""This module downloads files into a private cache, with retries.

The cache also keeps the server's answers to small requests, so that a filled cache works offline.
Every wait for the network can be cancelled, so that a run can stop at once.
"""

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

RETRY_SECONDS = (0.5, 2.0, 8.0)
UNVERSIONED = "unversioned-"
"""If a server gives neither an ETag nor a date, we make up an ETag that starts with this."""

_MAX_RETRY_AFTER_SECONDS = 600
_POLL_SECONDS = 0.05
_OFFLINE_SECONDS = 600
_THIS_PROCESS = uuid.uuid4().hex
_PREFETCH_THREAD = "streamtta-fetch-ahead"
# These markers are cached in place of an answer if the file was absent or was refused.
_ABSENT, _REFUSED = b"", b"\0refused"

_offline_until: dict[str, float] = {}
"""After a server times out, its cached answers are used without a request until this time."""

T = TypeVar("T")


class DownloadCancelledError(Exception):
    """A download was given up, because of `cancel_downloads`."""


def file_version(url: Location) -> Stamp:
    """Return the current version of a remote file, or raise `MissingError`."""

    def request() -> bytes:
        version = transport.request_version(url)
        # A size alone cannot show that a cached copy is current, so only this process trusts it.
        if not (version.etag or version.date):
            version = version._replace(etag=UNVERSIONED + _THIS_PROCESS)
        return json.dumps(version).encode()

    return Stamp(*json.loads(_request_with_offline_copy("stamp", url, request)))


def read_if_present(url: Location) -> bytes | None:
    """Return a small file's content, or None if it is absent, empty or refused by the server."""

    def request() -> bytes:
        return b"".join(transport.read_blocks(url))

    try:
        return _request_with_offline_copy("content", url, request) or None
    except MissingError:
        return None


def list_folder(folder: Location) -> list[str]:
    """Return the names in a remote folder. Those of subfolders end in a slash."""

    def request() -> bytes:
        return json.dumps(transport.list_folder(folder)).encode()

    try:
        return json.loads(_request_with_offline_copy("listing", folder, request))
    except MissingError as error:
        raise InputError(
            f"{error}. If the folder is there but may not be listed, name its shards, as in "
            "`{0..9}.tar`"
        ) from None


def open_shard(url: Location, version: Stamp) -> BinaryIO:
    """Open the cached copy of this version of a shard, and download it first if there is none."""
    path = cache_file(SHARDS, (url.with_secrets, version), ".tar")
    while True:
        try:
            # The copy is missing if it was never downloaded, or if another process just evicted it.
            with suppress(FileNotFoundError):
                os.utime(path)  # The cache evicts the files that were used least recently.
                return path.open("rb", buffering=0)
            _fill_cache(url, version, path)
        except OSError as error:
            raise InputError(
                f"cannot keep {url} in {path.parent}: {error.strerror}; make room, or set "
                "STREAMTTA_CACHE to another folder"
            ) from None


def fetch_ahead(open_file: Callable[[], BinaryIO]) -> None:
    """Open and close a shard in the background, so that it is in the cache when it is needed."""

    def fetch() -> None:
        # Whoever needs the shard will try again, and will report the error.
        with suppress(InputError, DownloadCancelledError):
            open_file().close()

    threading.Thread(target=fetch, name=_PREFETCH_THREAD, daemon=True).start()


@atexit.register
def stop_fetching_ahead() -> None:
    """Cancel all downloads, and let those in the background delete their partial files."""
    cancel_downloads()
    for thread in threading.enumerate():
        if thread.name == _PREFETCH_THREAD:
            thread.join(1)


def cancel_downloads() -> None:
    """Make every wait for the network raise `DownloadCancelledError`, until `allow_downloads`.

    It is safe in a signal handler. Local shards, and those already fetched, can still be read.
    """
    _Cancellation.is_active = True
    _Cancellation.count += 1


def allow_downloads() -> None:
    """Let new downloads start. Those that were cancelled stay cancelled."""
    _Cancellation.is_active = False


class _Cancellation:
    """This records whether downloads are cancelled now, and counts the cancellations so far.

    It has no lock, because taking a lock in a signal handler could deadlock.
    """

    is_active = False
    count = 0


class _Waiter:
    """A waiter does all the waiting for one request, and gives up when downloads are cancelled."""

    def __init__(self) -> None:
        self._count_at_start = _Cancellation.count

    def raise_if_cancelled(self) -> None:
        if _Cancellation.is_active or _Cancellation.count != self._count_at_start or is_abandoned():
            raise DownloadCancelledError("the download was cancelled")

    def call(self, blocking: Callable[[], T]) -> T:
        """Call `blocking` on a thread that can be abandoned, since nothing interrupts a socket."""
        outcome = Future[T]()

        def work() -> None:
            try:
                outcome.set_result(blocking())
            except BaseException as error:
                outcome.set_exception(error)

        self.raise_if_cancelled()
        threading.Thread(target=work, daemon=True).start()
        while not wait([outcome], _POLL_SECONDS).done:
            self.raise_if_cancelled()
        return outcome.result()

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.raise_if_cancelled()
            time.sleep(min(left, _POLL_SECONDS))

    @contextmanager
    def locked(self, path: Path) -> Iterator[None]:
        lock = FileLock(path)
        while not lock.is_locked:
            self.raise_if_cancelled()
            with suppress(Timeout):
                lock.acquire(_POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()


def _request_with_offline_copy(kind: str, url: Location, request: Callable[[], bytes]) -> bytes:
    """Return the server's answer and cache it. If the server is out of reach, use the cache."""
    transport.check_url(url)
    path, waiter = cache_file("answers", (kind, url.with_secrets), ""), _Waiter()
    cached = None
    with suppress(OSError):
        cached = path.read_bytes()
    server = f"{url.scheme}://{urlsplit(url.with_secrets).netloc.rpartition('@')[2]}"

    def save(answer: bytes) -> None:
        if answer != cached:
            with suppress(OSError), atomic_write(path, private=True) as file:
                file.write(answer)

    def attempt() -> bytes:
        if cached is not None and time.monotonic() < _offline_until.get(server, 0):
            return _replay(url, cached)
        try:
            answer = _call(url, request, waiter)
        except MissingError as error:
            save(_REFUSED if isinstance(error, RefusedError) else _ABSENT)
            raise
        except UnreachableError as error:
            if cached is None:
                raise
            if error.was_slow:
                _offline_until[server] = time.monotonic() + _OFFLINE_SECONDS
            _log_offline_once(server)
            return _replay(url, cached)
        save(answer)
        return answer

    return _with_retries(attempt, waiter)


def _replay(url: Location, answer: bytes) -> bytes:
    """Return a cached answer. If it marks an absent or refused file, raise that error again."""
    out_of_reach = f"cannot fetch {url}: the server is out of reach, and when last asked it"
    if answer == _ABSENT:
        raise MissingError(f"{out_of_reach} had no such file")
    if answer == _REFUSED:
        raise RefusedError(f"{out_of_reach} refused")
    return answer


@cache
def _log_offline_once(server: str) -> None:
    log.info(f"{server} is out of reach, so its files come from the cache")


def _fill_cache(url: Location, version: Stamp, path: Path) -> None:
    """Download a shard to `path`, unless another thread or process does so first."""
    waiter = _Waiter()
    with waiter.locked(path.with_suffix(".lock")):
        if not path.exists():
            _with_retries(lambda: _download(url, version, path, waiter), waiter)
            make_room([PIXELS, SHARDS], spared=path.name)


def _download(url: Location, version: Stamp, path: Path, waiter: _Waiter) -> None:
    blocks, tail = transport.read_blocks(url, version), b""
    with atomic_write(path, private=True) as file:
        while block := _call(url, lambda: next(blocks, b""), waiter):
            file.write(block)
            tail = (tail + block)[-len(END_MARK) :]
        # If the server gives no size, only the tar's end shows that all of it arrived.
        if version.size is None and tail != END_MARK:
            raise TransientError(f"cannot fetch {url}: it arrived cut short, or is not a tar file")


def _call(url: Location, request: Callable[[], T], waiter: _Waiter) -> T:
    """Make a request that can be cancelled, and raise any failure as one of our errors."""
    try:
        return waiter.call(request)
    except (InputError, DownloadCancelledError):
        raise
    except Exception as error:  # Each library has error classes of its own.
        waiter.raise_if_cancelled()
        raise transport.classify_error(url, error) from None


def _with_retries(attempt: Callable[[], T], waiter: _Waiter) -> T:
    for pause in RETRY_SECONDS:
        try:
            return attempt()
        except TransientError as error:
            retry_after = error.retry_after
            if retry_after > _MAX_RETRY_AFTER_SECONDS:
                advice = f"the server asks you to try again in {retry_after:,.0f} s"
                raise InputError(f"{error}; {advice}") from None
        waiter.sleep(max(pause, retry_after))
    return attempt()
