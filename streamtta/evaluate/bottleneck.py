"""Telling the user when a run waits for its images, and what to change."""

import logging
import time
from collections.abc import Generator
from contextlib import closing

from streamtta.devices import usable_cores
from streamtta.evaluate.loading import LoadedTask
from streamtta.stream.loader import Effort

log = logging.getLogger(__name__)

_STRETCH_SECONDS = 20
_WORTH_TELLING = 1 / 3

_given: set[str] = set()
"""A table's runs would each repeat the same advice."""


def watched(
    arrivals: Generator[LoadedTask, None, None], workers: int
) -> Generator[LoadedTask, None, None]:
    """The same batches. It judges a stretch at a time, since domains differ in their cost."""
    began = asked = None
    waited, effort = 0.0, Effort()
    with closing(arrivals):
        for arrival in arrivals:
            now = time.perf_counter()
            if began is None or asked is None:  # the first batch waits for workers to start
                began = now
            else:
                waited, effort = waited + now - asked, effort + arrival.loaded.effort
            if now - began >= _STRETCH_SECONDS:
                _judge(waited / (now - began), effort, workers)
                began, waited, effort = now, 0.0, Effort()
            yield arrival
            asked = time.perf_counter()


def _judge(share: float, effort: Effort, workers: int) -> None:
    if share >= _WORTH_TELLING and (advice := _advice(effort, workers)) not in _given:
        _given.add(advice)
        log.info(f"This run is waiting for its images {share:.0%} of the time. {advice}")


def _advice(effort: Effort, workers: int) -> str:
    if effort.files > effort.seconds / 2:
        return (
            "Most of that goes to files; keep the shards and STREAMTTA_CACHE on a fast local disk, "
            f"or raise `workers` from {workers}"
        )
    cores = usable_cores()
    change = (
        f"raise `workers` from {workers}, up to {cores}"
        if workers < cores
        else f"give it more than its {cores} core{'s' * (cores > 1)}, and as many `workers`"
    )
    later = (
        "The cache is full, so later learners will wait too; raise STREAMTTA_CACHE_GB, or make "
        "room on its disk"
        if effort.cache_is_full
        else "Later learners on this stream and seed reuse as many as the cache can hold"
    )
    return f"Most of that goes to decoding and corrupting them; {change}. {later}"
