"""This module estimates how long some runs will take, by timing a few steps of each learner."""

import time
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

from streamtta import devices
from streamtta.evaluate.experiment import ExperimentCache
from streamtta.evaluate.loop import Simulation
from streamtta.evaluate.schedule import Schedule
from streamtta.runs.job import Job

# The timing stops at whichever limit comes first. The number of samples is large enough to include
# an update of a learner that uses `gather`.
_TIMED_SAMPLES = 256
_TIMED_SECONDS = 1.5


class _Timing(NamedTuple):
    startup_seconds: float
    seconds_per_sample: float


class DurationEstimator:
    """This class estimates run times. It times each learner, model and batch size only once."""

    def __init__(self, cache: ExperimentCache, jobs: int | None, on_cluster: bool) -> None:
        self._cache, self._jobs, self._on_cluster = cache, jobs, on_cluster
        self._timings: dict[tuple[str, str, int], _Timing] = {}

    def describe(self, todo: list[Job]) -> str:
        """Return an estimate such as "54 runs will take about 6 minutes"."""
        cores = devices.usable_cores()
        at_once = 1 if self._on_cluster else min(self._jobs or 1, len(todo))
        with devices.torch_threads(max(cores // at_once, 1) if at_once > 1 else None):
            seconds = [self._seconds(job) for job in todo]
        runs = f"{len(todo):,} runs" if len(todo) > 1 else "1 run"
        if self._on_cluster:
            return (
                f"{runs} would take about {_format_duration(sum(seconds))} on this machine's CPU, "
                f"and the longest {_format_duration(max(seconds))}"
            )
        elapsed = max(sum(seconds) / min(at_once, cores), *seconds)
        return f"{runs} will take about {_format_duration(elapsed)}"

    def _seconds(self, job: Job) -> float:
        key = job.label, job.scenario.model.model_dump_json(), job.rules.batch_size
        if key not in self._timings:
            local_job = replace(job, device="cpu") if self._on_cluster else job
            self._timings[key] = _time_first_steps(local_job, self._cache)
        data, timing = self._cache.open(job.scenario).data, self._timings[key]
        samples = (data.size or 0) * Schedule(data, job.seed, job.rules).passes
        return timing.startup_seconds + samples * timing.seconds_per_sample


def _time_first_steps(job: Job, cache: ExperimentCache) -> _Timing:
    experiment, device = cache.open(job.scenario), devices.choose_device(job.device)
    # Online steps are timed, since they cost about as much as offline steps and need no first pass.
    online = job.rules.model_copy(update={"epochs": 0, "score": "before"})
    config = replace(job.adapter_config(experiment, device), rules=online)
    workers = job.scenario.workers
    if workers is None:
        workers = devices.default_workers(device)
    began, steps = time.perf_counter(), []
    with suppress(Exception):  # The real run will meet the same error, and report it.
        simulation = Simulation(config, experiment, workers, exports=False)
        startup_seconds = time.perf_counter() - began
        with closing(simulation.play(Schedule(experiment.data, job.seed, online))) as outcomes:
            for outcome in outcomes:
                steps.append(outcome)
                # The first step is slow, so it counts only if it is the only one.
                timed = steps[1:] or steps
                seconds = sum(step.seconds for step in timed)
                samples = sum(step.task.size for step in timed)
                if len(steps) > 1 and (samples >= _TIMED_SAMPLES or seconds > _TIMED_SECONDS):
                    break
        return _Timing(startup_seconds, seconds / samples)
    return _Timing(0, 0)


def _format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds, -1), 10):.0f} seconds"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:,.1f} hours"
