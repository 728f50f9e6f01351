"""This module does work on threads, ahead of the code that needs the results."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

_worker = threading.local()


def is_abandoned() -> bool:
    """Return whether this thread works for a `map_ahead` that no longer needs its result."""
    return hasattr(_worker, "ended") and _worker.ended.is_set()


def map_ahead(
    work: Callable[[Task], Result], tasks: Iterable[Task], workers: int
) -> Generator[Result, None, None]:
    """Yield `work(task)` in order. Unlike `Executor.map`, it submits only a few tasks at a time."""
    if workers == 0:
        yield from map(work, tasks)
        return
    ended = threading.Event()
    pool = ThreadPoolExecutor(workers, initializer=lambda: setattr(_worker, "ended", ended))
    pending = deque[Future[Result]]()
    try:
        for task in tasks:
            pending.append(pool.submit(work, task))
            if len(pending) > workers + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)
