"""`--jobs`: several runs at once on one machine, each in a process of its own."""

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
from streamtta.runs.execute import Failure, Listener, Update, execute
from streamtta.runs.job import Job


class _Running(NamedTuple):
    job: Job
    slot: int
    process: BaseProcess


def run_in_processes(
    jobs: list[Job], slots: int, listener: Listener
) -> Iterator[tuple[Job, Failure | None]]:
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
                pickled = pickle.dumps(_placed(job, slot, slots))
                process: BaseProcess = context.Process(
                    target=_work, args=(pickled, job.plugins, sender)
                )
                process.start()
                sender.close()
                running[receiver] = _Running(job, slot, process)
            for ready in wait(list(running)):
                if isinstance(message := _receive(ready, running[ready].process), Update):
                    listener(message)
                    continue
                job, slot, process = running.pop(ready)
                process.join()
                free.append(slot)
                yield job, message
    finally:
        for receiver, (_, _, process) in running.items():
            receiver.close()
            process.terminate()  # it saves before it stops
        for _, _, process in running.values():
            process.join()


def _placed(job: Job, slot: int, slots: int) -> Job:
    """Give a slot its share of the cores, and a GPU of its own unless the user has named one."""
    device = choose_device(job.device)
    if device.type == "cuda" and str(job.device or "cuda") == "cuda":
        gpus = usable_gpus()
        device = torch.device("cuda", gpus[slot % len(gpus)])
    return replace(job, device=str(device), threads=max(usable_cores() // slots, 1))


def _work(pickled: bytes, plugins: tuple[Path, ...], sender: Connection) -> None:
    def send(message: Update | Failure | None) -> None:
        with suppress(BrokenPipeError):  # the run is worth saving even if nobody listens
            sender.send(message)

    with suppress(KeyboardInterrupt):
        load_plugins(plugins)  # a live model's class may come from one
        job = pickle.loads(pickled)
        if (device := torch.device(job.device)).type == "cuda":
            torch.cuda.set_device(device)  # or every process would also take memory on GPU 0
        cache = ExperimentCache(job.network)
        logging.disable(logging.WARNING)  # the parent has opened the same data, and has warned
        with suppress(Exception):  # `execute` meets it again, and reports it
            cache.open(job.scenario)
        logging.disable(logging.NOTSET)
        send(execute(job, send, cache))


def _receive(receiver: Any, process: BaseProcess) -> Update | Failure | None:
    try:
        message: Update | Failure | None = receiver.recv()
    except EOFError:
        process.join()
        return Failure(f"its process ended early, with status {process.exitcode}")
    return message
