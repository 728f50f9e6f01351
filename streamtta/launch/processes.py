"""This module implements `--jobs`: it runs several jobs at once, each in its own process."""

import logging
import multiprocessing
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import torch

from streamtta.devices import choose_device, usable_cores, usable_gpus
from streamtta.evaluate.experiment import ExperimentCache
from streamtta.plugins import load_plugins
from streamtta.runs.execute import Failure, ProgressListener, ProgressUpdate, execute
from streamtta.runs.job import Job


class _Running(NamedTuple):
    job: Job
    slot: int
    process: BaseProcess


def run_in_processes(
    jobs: list[Job], slots: int, listener: ProgressListener
) -> Iterator[tuple[Job, Failure | None]]:
    """Run up to `slots` jobs at a time. Yield each when it ends, with its failure if it failed."""
    # A fork server imports torch once for all runs, and has touched no GPU.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    slots = min(slots, len(jobs))
    waiting, free = jobs[::-1], list(range(slots))
    running: dict[Any, _Running] = {}
    try:
        while waiting or running:
            while waiting and free:
                job, slot = waiting.pop(), free.pop()
                receiver, sender = context.Pipe(duplex=False)
                # multiprocessing's own pickler would spend a file descriptor on each tensor.
                pickled = pickle.dumps(_with_device_and_threads(job, slot, slots))
                process: BaseProcess = context.Process(
                    target=_run_in_child, args=(pickled, job.plugins, sender)
                )
                process.start()
                sender.close()
                running[receiver] = _Running(job, slot, process)
            for ready in wait(list(running)):
                if isinstance(message := _receive(ready, running[ready].process), ProgressUpdate):
                    listener(message)
                    continue
                job, slot, process = running.pop(ready)
                process.join()
                free.append(slot)
                yield job, message
    finally:
        for receiver, (_, _, process) in running.items():
            receiver.close()
            process.terminate()  # The run saves before it stops.
        for _, _, process in running.values():
            process.join()


def _with_device_and_threads(job: Job, slot: int, slots: int) -> Job:
    """Give a slot its share of the cores, and a GPU of its own unless the user chose a GPU."""
    device = choose_device(job.device)
    if device.type == "cuda" and str(job.device or "cuda") == "cuda":
        gpus = usable_gpus()
        device = torch.device("cuda", gpus[slot % len(gpus)])
    return replace(job, device=str(device), threads=max(usable_cores() // slots, 1))


def _run_in_child(pickled: bytes, plugins: tuple[Path, ...], sender: Connection) -> None:
    def send(message: ProgressUpdate | Failure | None) -> None:
        with suppress(BrokenPipeError):  # The run is worth saving even if nobody listens.
            sender.send(message)

    with suppress(KeyboardInterrupt):
        load_plugins(plugins)  # A plugin may define the class of the job's `network`.
        job = pickle.loads(pickled)
        if (device := torch.device(job.device)).type == "cuda":
            torch.cuda.set_device(device)  # This keeps the process from taking memory on GPU 0.
        cache = ExperimentCache(job.network)
        logging.disable(logging.WARNING)  # The parent has given these warnings already.
        with suppress(Exception):  # `execute` meets the error again, and reports it.
            cache.open(job.scenario)
        logging.disable(logging.NOTSET)
        send(execute(job, send, cache))


def _receive(receiver: Any, process: BaseProcess) -> ProgressUpdate | Failure | None:
    """Return a child's next message: its progress, its failure, or None once it has succeeded."""
    try:
        message: ProgressUpdate | Failure | None = receiver.recv()
    except EOFError:
        process.join()
        return Failure(f"its process ended early, with status {process.exitcode}")
    return message
