"""This module waits for the network in a way that can be cancelled."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, Timeout

from streamtta.ahead import is_abandoned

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
