"""The one loop that loads batches: ahead of their use, and onto the device."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import cache
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from streamtta.ahead import map_ahead
from streamtta.evaluate.schedule import Task
from streamtta.stream.loader import Loaded, Loader
from streamtta.stream.pixel_cache import PixelCache
from streamtta.stream.segment import Pick
from streamtta.vision.processes import render_in_process
from streamtta.vision.render import render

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
