"""One run, wired together. Plain runs, `--jobs` and Slurm all come through `execute`."""

import logging
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any

import torch

from streamtta import devices
from streamtta.errors import InputError
from streamtta.evaluate import cost
from streamtta.evaluate.experiment import Experiment, ExperimentCache
from streamtta.evaluate.leakage import without_graded_source_images
from streamtta.evaluate.loop import Simulation
from streamtta.evaluate.schedule import Schedule
from streamtta.plugins import load_plugins
from streamtta.runs import resume
from streamtta.runs.claim import MODEL, LockedError, claim, locked, record_resumption, update_record
from streamtta.runs.job import Job
from streamtta.runs.recorder import Recorder, Tally
from streamtta.shards.download import (
    DownloadCancelledError,
    allow_downloads,
    cancel_downloads,
    stop_fetching_ahead,
)
from streamtta.shards.urls import redact
from streamtta.store.folder import Run
from streamtta.store.record import Record
from streamtta.store.tables import SCHEMAS

log = logging.getLogger(__name__)


# MERGED signals.py: Stopping between two steps instead of within one.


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


@dataclass(frozen=True)
class Update:
    run: str
    done: int
    total: int | None
    error_rate: float | None


@dataclass(frozen=True)
class Failure:
    message: str
    bad_input: bool = False


Listener = Callable[[Update], None]


def execute(
    job: Job, listener: Listener | None = None, cache: ExperimentCache | None = None
) -> Failure | None:
    """Do a run, or the rest of it. Without a `cache`, this is a process of its own."""
    try:
        if cache is None:
            load_plugins(job.plugins)
        with locked(job.folder):
            experiment = (cache or ExperimentCache(job.network)).open(job.scenario)
            with deferred_stops() as stops:
                if record := claim(job, experiment):
                    _run_and_mark(job, record, experiment, listener, stops)
    except Exception as error:  # one failed run must not stop the others
        return _failure(error)
    return None


def _failure(error: Exception) -> Failure:
    if isinstance(error, InputError | OSError):
        bad_input = isinstance(error, InputError) and not isinstance(error, LockedError)
        return Failure(redact(str(error)), bad_input)
    return Failure(redact("".join(traceback.format_exception(error)).rstrip()))


def _run_and_mark(
    job: Job, record: Record, experiment: Experiment, listener: Listener | None, stops: list[int]
) -> None:
    try:
        with devices.torch_threads(record.threads):
            ending = _run(job, record, experiment, listener, stops)
    except DownloadCancelledError:
        ending = {"status": "stopped"}
    except Exception as error:
        with suppress(OSError):  # on a full disk it stays `running`, which is unfinished too
            update_record(job.folder, status="failed", error=_failure(error).message)
        raise
    update_record(job.folder, **ending)
    if ending["status"] == "finished":
        (job.folder / resume.NAME).unlink(missing_ok=True)
    else:
        log.info(f"{job} is saved; the same command carries on from here")


def _run(
    job: Job, record: Record, experiment: Experiment, listener: Listener | None, stops: list[int]
) -> dict[str, Any]:
    """Play the stream, and return the fields to update in run.json."""
    scenario, device = job.scenario, torch.device(record.device)
    if job.learner.source_data:
        experiment = without_graded_source_images(experiment, job.seed)
    cost.reset_peak_memory(device)
    workers = devices.default_workers(device) if scenario.workers is None else scenario.workers
    simulation = Simulation(
        job.recipe(experiment, device), experiment, workers, scenario.save_model
    )
    schedule = Schedule(
        experiment.data, job.seed, job.rules, scenario.probes, experiment.probe_data
    )
    tally = resume.load_state(job.folder, simulation, schedule)
    recorder = Recorder(job, tally)
    _check_earlier_rows(Run(job.folder, record), tally)
    if (job.folder / resume.NAME).exists():
        record_resumption(job.folder, record, tally.rows.get("steps", 0))
    total = experiment.data.size and experiment.data.size * schedule.passes

    def show_progress() -> None:
        if listener:
            rate = tally.errors / tally.graded if tally.graded else None
            listener(Update(str(job), tally.stepped, total, rate))

    def save() -> None:
        recorder.flush()
        resume.save_state(job.folder, simulation, tally)

    show_progress()
    saved_at = time.monotonic()
    with closing(simulation.play(islice(schedule, tally.tasks, None))) as outcomes:
        try:
            for outcome in outcomes:
                recorder.add(outcome)
                if stops:
                    save()
                    return {"status": "stopped"}
                if time.monotonic() - saved_at >= scenario.checkpoint_seconds:
                    save()
                    saved_at = time.monotonic()
                show_progress()
        except DownloadCancelledError:
            if not job.rules.epochs:  # offline, it may have been within a survey
                save()
            raise
        except Exception:
            with suppress(Exception):  # keep the results so far, and the first error
                recorder.flush()
            raise
    recorder.flush()
    show_progress()
    if not tally.rows.get("predictions"):
        raise InputError("no image of the stream is readable")
    spent = cost.summary(simulation.meter, simulation.learner)
    if scenario.save_model:
        _save_model(job, simulation)
    return {"status": "finished", "rows": tally.rows, "cost": spent}


def _check_earlier_rows(run: Run, tally: Tally) -> None:
    if missing := run.missing_rows(tally.rows):
        raise InputError(f"it cannot resume, since {missing}; start it anew with --redo")
    tally.rows = {table: count for table in SCHEMAS if (count := run.count_rows(table))}


def _save_model(job: Job, simulation: Simulation) -> None:
    try:
        simulation.export(job.folder / MODEL)
    except InputError as error:  # its predictions are a result all the same
        log.warning(f"{job}: {error}")
