"""Stopping between two steps instead of within one."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from streamtta.shards.remote import allow_downloads, cancel_downloads, stop_fetching_ahead

# submitit warns of a time limit or a pre-emption with SIGUSR2.
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


@contextmanager
def deferred_stops() -> Iterator[list[int]]:
    """Collect stop signals, and on leaving deliver the first. A second Ctrl-C does not wait."""
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def defer(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        cancel_downloads()  # or a stalled one would keep the step from ending

    usual = {number: signal.signal(number, defer) for number in _STOPS}
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
        if received:  # The signal may end the process without running its exit handlers.
            stop_fetching_ahead()
        allow_downloads()
    if received:
        signal.raise_signal(received[0])
        raise SystemExit(128 + received[0])  # its usual handler let it pass
