"""The one loop that loads batches: ahead of their use, and onto the device."""

import logging
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import cache
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from streamtta.ahead import map_ahead
from streamtta.devices import usable_cores
from streamtta.evaluate.schedule import Task
from streamtta.stream.loader import Effort, Loaded, Loader
from streamtta.stream.pixel_cache import PixelCache
from streamtta.stream.plan import Pick
from streamtta.vision.render import render
from streamtta.vision.workers import render_in_process

log = logging.getLogger(__name__)


_Order = tuple[Task, list[Pick], PixelCache]


class LoadedTask(NamedTuple):
    task: Task
    loaded: Loaded
    images: Tensor
    """uint8, on the device. Channels come first in shape, and last in memory."""


def load_tasks(
    tasks: Iterable[Task],
    loader: Loader,
    device: torch.device,
    workers: int,
    take_turns: bool = False,
) -> Generator[LoadedTask, None, None]:
    """Load the tasks' images while the caller works on earlier ones.

    With `take_turns`, nothing is loaded while the caller works. A learner on the CPU needs that:
    otherwise a stream's first run, which decodes the images for the later ones, would share its
    cores with the loader and seem to cost more than they do.
    """
    # To a GPU, a batch is copied on a stream of its own while the step before it runs.
    copies = torch.cuda.Stream(device) if device.type == "cuda" else None
    renderer = render_in_process if workers else render
    cache_for = cache(loader.cache_for)  # probes are streams of their own

    def load(order: _Order) -> LoadedTask:
        task, picks, pixel_cache = order
        loaded = loader.load(task.segment, picks, pixel_cache, renderer)
        images = torch.from_numpy(loaded.images)
        if copies is not None:
            with torch.cuda.stream(copies):
                images = images.pin_memory().to(device, non_blocking=True)
        return LoadedTask(task, loaded, images)

    # The plan is followed on this thread, so that only the loading is shared out.
    orders = (
        (task, task.picks(), cache_for(task.segment.data, task.segment.seed)) for task in tasks
    )
    load_all = _map_in_turns if take_turns else map_ahead
    with closing(load_all(load, orders, workers)) as arrivals:
        for task, loaded, images in arrivals:
            if copies is not None:
                computing = torch.cuda.current_stream(device)
                computing.wait_stream(copies)
                images.record_stream(computing)
            yield LoadedTask(task, loaded, images.to(device).permute(0, 3, 1, 2))


def _map_in_turns(
    load: Callable[[_Order], LoadedTask], orders: Iterator[_Order], workers: int
) -> Generator[LoadedTask, None, None]:
    """Let the workers load a few batches each, and keep them idle until those have been used."""
    while turn := list(islice(orders, 2 * workers or 1)):
        ready: list[LoadedTask] = []
        try:
            ready.extend(map_ahead(load, turn, workers))
        except Exception:
            yield from ready  # The batches before a faulty one are played, with any workers.
            raise
        yield from ready


# MERGED bottleneck.py: Telling the user when a run waits for its images, and what to change.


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
