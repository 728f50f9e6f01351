"""This module implements `--cluster slurm`: it submits the runs as job arrays, through submitit."""

import logging
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from streamtta.devices import parse_device, usable_cores
from streamtta.errors import InputError
from streamtta.runs.execute import Failure, execute
from streamtta.runs.job import Job
from streamtta.store.folder import read_run

log = logging.getLogger(__name__)

_MAX_TIMEOUTS = 100
_POLL_SECONDS = 30
_USUAL_ARRAY_SIZE = 1001


@dataclass(frozen=True)
class Slurm:
    """These are the resources that each run asks of a cluster, for `run(cluster=...)`.

    A run that is pre-empted or reaches its time limit saves its state, and is queued again.

    Args:
        partition: The partition. By default Slurm chooses.
        gpus: The number of GPUs, 0 or 1. By default it is 1 if the device is `cuda`.
        cpus: The number of cores.
        minutes: The time limit.
        memory_gb: The memory in gigabytes. By default Slurm chooses.
        account: The account to charge.

    >>> streamtta.Slurm(partition="gpu", gpus=1, cpus=8).minutes
    240
    """

    partition: str | None = None
    gpus: int | None = None
    cpus: int = 1
    minutes: int = 240
    memory_gb: int | None = None
    account: str | None = None


class _Requeueable:
    """submitit calls this on a node to do one run."""

    def __call__(self, job: Job) -> Failure | None:
        try:
            return execute(replace(job, threads=usable_cores()))
        except SystemExit as stop:
            if stop.code == 128 + signal.SIGTERM:
                _requeue_if_preempted()
            raise

    def checkpoint(self, job: Job) -> Any:
        """Tell submitit to queue the same job again, since a run resumes by itself."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job)


def _requeue_if_preempted() -> None:
    """Queue the job again if its SIGTERM was the warning of a pre-emption.

    Slurm does not requeue a job that exits by itself during the grace time. `scancel` also sends
    SIGTERM, but by then the job no longer counts as running.
    """
    # Use the form JOB_TASK, because the last task's SLURM_JOB_ID is also the whole array's id.
    parts = [os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    job_id = "_".join(parts) if all(parts) else os.environ["SLURM_JOB_ID"]
    command = ["squeue", "--noheader", "--jobs", job_id, "--format", "%T"]
    state = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    if state.strip() == "RUNNING":
        subprocess.run(["scontrol", "requeue", job_id], check=False)


def run_on_slurm(
    jobs: list[Job], slurm: Slurm, at_once: int | None
) -> Iterator[tuple[Job, Failure | None]]:
    """Submit the jobs and wait. If they do not fit in one array, submit one array at a time."""
    slurm = replace(slurm, gpus=_gpus_for(jobs[0].device, slurm.gpus))
    if not shutil.which("sbatch"):
        raise InputError("there is no `sbatch` here; run this on the cluster's login node")
    size = _largest_array()
    for start in range(0, len(jobs), size):
        yield from _run_array(jobs[start : start + size], slurm, at_once)


def _gpus_for(name: str | None, gpus: int | None) -> int:
    if name is None or (device := parse_device(name)).type != "cuda":
        return gpus or 0
    if gpus == 0:
        raise InputError(f"--device {name} needs a GPU, and --gpus 0 asks Slurm for none")
    if device.index:
        raise InputError(f"Slurm gives each run one GPU, so there is no {name}; use --device cuda")
    return gpus or 1


def _largest_array() -> int:
    """Return how many tasks the cluster allows in an array. It is 1 where arrays are off."""
    command = ["scontrol", "show", "config"]
    try:
        config = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    except FileNotFoundError:
        return _USUAL_ARRAY_SIZE
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)
    return max(min(map(int, limits), default=_USUAL_ARRAY_SIZE), 1)


def _run_array(
    jobs: list[Job], slurm: Slurm, at_once: int | None
) -> Iterator[tuple[Job, Failure | None]]:
    submitted = _submit(jobs, slurm, at_once)
    array, logs = submitted[0].job_id.partition("_")[0], submitted[0].paths.folder
    log.info(f"Waiting for Slurm job {array} ({len(jobs)} runs). Its logs are in {logs}")
    try:
        pause = 1.0
        while _is_queued(array):
            time.sleep(pause := min(pause * 1.1, _POLL_SECONDS))
    except (KeyboardInterrupt, SystemExit):
        subprocess.run(["scancel", array], check=False)  # Each run saves before it stops.
        raise
    # The run folders tell what happened: sacct is often off, and a requeue muddles exit codes.
    for job, handle in zip(jobs, submitted, strict=True):
        if (run := read_run(job.folder)) and run.finished:
            yield job, None
        else:
            recorded = run.record.error if run else None
            yield job, Failure(recorded or f"unfinished; see {handle.paths.stderr}")


def _submit(jobs: list[Job], slurm: Slurm, at_once: int | None) -> list[Any]:
    try:
        import submitit
    except ImportError:
        raise InputError("--cluster slurm needs submitit: install the extra `slurm`") from None

    # The pickled jobs hold the scenario's URLs with their secrets. submitit writes them with the
    # default permissions, and again at each requeue, so the folder itself must be private.
    folder = jobs[0].out / ".slurm"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    executor = submitit.SlurmExecutor(folder, max_num_timeout=_MAX_TIMEOUTS)
    wanted = {
        "partition": slurm.partition,
        "gpus_per_node": slurm.gpus,
        "cpus_per_task": slurm.cpus,
        "time": slurm.minutes,
        "mem": slurm.memory_gb and f"{slurm.memory_gb}G",
        "account": slurm.account,
        "array_parallelism": at_once,
    }
    executor.update_parameters(
        job_name="streamtta",
        signal_delay_s=min(90, slurm.minutes * 15),
        additional_parameters={"requeue": True},
        **{name: value for name, value in wanted.items() if value},
    )
    try:
        return executor.map_array(_Requeueable(), jobs)
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"Slurm refused the job: {error}") from None


def _is_queued(array: str) -> bool:
    asked = subprocess.run(
        ["squeue", "--noheader", "--jobs", array], capture_output=True, text=True, check=False
    )
    if asked.returncode:  # A busy controller is no reason to stop waiting.
        return "Invalid job id" not in asked.stderr
    return bool(asked.stdout.strip())
