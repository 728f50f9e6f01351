"""This module runs `render` in other processes.

Threads would be too slow, since they share the GIL with each other and with the learner. The
workers are plain subprocesses. `multiprocessing` would either fork a program that has threads, or
run the program's main module again, which breaks a script without a `__main__` guard.
"""

import atexit
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import ImageFile

from streamtta.errors import InputError
from streamtta.vision.decode import UnreadableImageError
from streamtta.vision.render import Rendered, render, renderer_version

RenderArguments = tuple[Any, ...]
"""These are the arguments of one call of `render`, of which the first is the image's file."""
_Packed = tuple[tuple[int, ...], bytes] | UnreadableImageError

_BUFFER_BYTES = 1 << 16
"""This fits within a socket's own buffer, so that a worker seldom waits to send."""
_GROUP_BYTES = 16 << 20
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # Without these, glibc hands each image's arrays back to the system, and faults them in again.
    **dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(32 << 20)),
}

_idle: list["_Worker"] = []
"""Idle workers are kept for the next run, since starting a worker takes a third of a second."""


def render_in_worker(calls: Iterable[RenderArguments]) -> Iterator[Rendered]:
    """Yield what `render` returns for each call. Each calling thread gets its own worker."""
    for group in _groups(calls):
        worker = _take_worker()
        try:
            yield from worker.render(group)
        except BaseException:  # The worker's next caller would get the rest of these images.
            worker.stop()
            raise
        _idle.append(worker)


class _Worker:
    """A worker is a subprocess. It ends when its socket closes, even if its parent is killed."""

    def __init__(self) -> None:
        paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
        ours, theirs = socket.socketpair()
        with ours, theirs:
            ours.settimeout(None)  # The program may have set a default timeout.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(paths)},
                start_new_session=True,  # This keeps Ctrl-C from reaching it.
            )
            self._channel = _channel(ours)
        try:
            if self._receive() != renderer_version():
                raise OSError(
                    "streamtta or a library has changed since this program started, so restart it"
                )
        except OSError:
            self.stop()
            raise

    def render(self, calls: list[RenderArguments]) -> Iterator[Rendered]:
        with suppress(ConnectionError):  # `_receive` reports a worker that has died.
            pickle.dump((ImageFile.LOAD_TRUNCATED_IMAGES, calls), self._channel, protocol=5)
            self._channel.flush()
        return (_unpacked(self._receive()) for _ in calls)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(ConnectionError):
            self._channel.close()

    def _receive(self) -> Any:
        try:
            return pickle.load(self._channel)
        except (EOFError, pickle.UnpicklingError, ConnectionError):
            status = self._process.wait()
            problem = f"a loading process ended with status {status}"
            if status == -signal.SIGKILL:
                problem += "; if memory ran out, lower `workers`"
            raise OSError(problem) from None


def _take_worker() -> _Worker:
    """Return an idle worker that is still alive, or start a new one."""
    with suppress(IndexError):  # No worker is idle.
        while not (worker := _idle.pop()).is_alive:
            worker.stop()
        return worker
    try:
        return _Worker()
    except OSError as error:
        raise InputError(
            f"cannot start a process to load images: {error}. `workers: 0` needs none"
        ) from None


def _groups(calls: Iterable[RenderArguments]) -> Iterator[list[RenderArguments]]:
    """Split a batch, so that its large files are not in memory all at once."""
    group, group_bytes = [], 0
    for arguments in calls:
        group.append(arguments)
        group_bytes += len(arguments[0])
        if group_bytes > _GROUP_BYTES:
            yield group
            group, group_bytes = [], 0
    if group:
        yield group


def _packed(rendered: Rendered) -> _Packed:
    """Return an array as its shape and bytes. Pickling small arrays would slow decoding by 20%."""
    return (rendered.shape, rendered.tobytes()) if isinstance(rendered, np.ndarray) else rendered


def _unpacked(packed: _Packed | InputError) -> Rendered:
    if isinstance(packed, InputError):
        raise packed
    return np.ndarray(packed[0], np.uint8, packed[1]) if isinstance(packed, tuple) else packed


def _channel(end: socket.socket) -> io.BufferedRWPair:
    return cast(io.BufferedRWPair, end.makefile("rwb", _BUFFER_BYTES))


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle.pop().stop()


os.register_at_fork(after_in_child=_idle.clear)


def _serve() -> None:
    """Render images for the parent process until it closes the socket."""
    # Slurm signals all of a job's processes, but the run needs its workers to finish a step.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR2:
        signal.signal(number, signal.SIG_IGN)
    end = socket.socket(fileno=sys.stdin.fileno())
    end.setblocking(True)
    with suppress(EOFError, pickle.UnpicklingError, ConnectionError), _channel(end) as channel:
        pickle.dump(renderer_version(), channel)
        while True:
            channel.flush()
            ImageFile.LOAD_TRUNCATED_IMAGES, calls = pickle.load(channel)
            try:
                for arguments in calls:
                    pickle.dump(_packed(render(*arguments)), channel, protocol=5)
            except InputError as error:
                pickle.dump(error, channel)


if __name__ == "__main__":
    _serve()
