"""Trials: a stress at one level, as scenarios that are run, and the gains that they show."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from streamtta import devices
from streamtta.adapt.recipe import with_needed_source_data
from streamtta.errors import InputError
from streamtta.evaluate.experiment import ExperimentCache
from streamtta.evaluate.leakage import without_graded_source_images
from streamtta.evaluate.loop import Simulation
from streamtta.evaluate.schedule import Schedule
from streamtta.files import short_folder_name
from streamtta.launch.conflicts import settle_conflicts
from streamtta.launch.preflight import plan_jobs
from streamtta.launch.run import run_jobs, unfinished
from streamtta.launch.slurm import Slurm
from streamtta.results.metrics.intervals import Gain
from streamtta.results.metrics.stress import gain_over
from streamtta.runs.execute import Failure
from streamtta.runs.job import Job, run_folder
from streamtta.scenario.load import load_points
from streamtta.scenario.schema import LearnerEntry
from streamtta.store.folder import Run, read_run
from streamtta.studies.stress.base import Stress
from streamtta.studies.stress.draft import Draft
from streamtta.studies.stress.subjects import Subject, Tree
from streamtta.studies.writing import check_scenario_output, write_scenario


@dataclass(frozen=True)
class Trial:
    stress: Stress
    level: int
    """Of the stream that is played."""
    seeds: tuple[int, ...]
    scale: int = 1
    """It has so many times the usual number of samples."""

    @property
    def subject(self) -> Subject:
        return self.stress.material.subject

    def name(self, seed: int) -> str:
        """Each seed has a scenario of its own, since it also chooses the samples."""
        name = f"{self.stress.name}-{self.level}" + f"-x{self.scale}" * (self.scale > 1)
        return name + f"-seed-{seed}" * bool(seed)

    def __str__(self) -> str:
        return self.stress.describe(self.level)


@dataclass(frozen=True)
class Runner:
    """Runs trials under `out`, all of a round together, so that jobs and a cluster stay busy."""

    out: Path
    cache: ExperimentCache
    plugins: tuple[Path, ...]
    """This process has loaded them already."""
    device: str | None
    jobs: int | None
    cluster: Slurm | None
    overwrite: bool
    progress: bool
    inputs: list[Path]
    """The user's files, which no written scenario may replace."""
    failures: dict[str, Failure] = field(default_factory=dict)
    planned: set[Path] = field(default_factory=set)

    def scenario(self, trial: Trial, learners: list[str], seed: int) -> Tree:
        stress, draft = trial.stress, Draft(trial.subject, self.out / "inputs")
        sequence = stress.sequence(draft, trial.level, trial.scale * stress.material.samples, seed)
        stream = draft.finished(sequence)
        return trial.subject.derived(stream, stress.rules(trial.level), learners, seed)

    def folder(self, trial: Trial, seed: int) -> Path:
        """Runs of each size lie apart, since an unclear verdict is met by raising `--samples`."""
        subject, size = short_folder_name(trial.subject.name), trial.stress.material.samples
        return self.out / "runs" / subject / f"{size}-samples" / trial.name(seed)

    def plan(self, wanted: Mapping[Trial, list[str]]) -> list[Job]:
        """Write the scenarios, and return the runs that are still to do."""
        todo: list[Job] = []
        for trial, asked in wanted.items():
            learners = [learner for learner in asked if not self._fail_early(trial, learner)]
            for seed in trial.seeds if learners else ():
                scenario, folder = self.scenario(trial, learners, seed), self.folder(trial, seed)
                check_scenario_output(folder / "scenario.yaml", "stress", self.inputs)
                with _quietly():  # the user's own scenario has given the same warnings
                    planned = plan_jobs(scenario, None, (), folder, self.cache)
                with _quietly() if self.planned else nullcontext():
                    settle_conflicts(planned, folder, self.overwrite, ())
                if self.planned.isdisjoint(plan.job.folder for plan in planned):
                    write_scenario(folder / "scenario.yaml", "stress", scenario, f"With {trial}.")
                heading = ", ".join(filter(None, [trial.subject.name, str(trial)]))
                todo += [
                    replace(job, device=self.device, plugins=self.plugins, heading=f"{heading}: ")
                    for job in unfinished(planned)
                    if job.folder not in self.planned  # or it has failed already
                ]
                self.planned.update(plan.job.folder for plan in planned)
        return todo

    def leaves_no_source_data(self, trial: Trial, learner: str) -> bool:
        """Tell whether a trial grades so many of the source images that too few remain."""
        subject = trial.subject
        entry = LearnerEntry.model_validate(subject.entries[learner])
        if not (subject.scenario.source_data and with_needed_source_data(entry, None).source_data):
            return False
        for seed in trial.seeds:
            (point,) = load_points(self.scenario(trial, [learner], seed))
            with _quietly():
                experiment = self.cache.open(point.scenario)
            try:
                without_graded_source_images(experiment, seed)
            except InputError:
                return True
        return False

    def _fail_early(self, trial: Trial, learner: str) -> bool:
        """Count a run that cannot start as failed, so that a search does not pass it for safe."""
        if refused := self.leaves_no_source_data(trial, learner):
            reason = "the search would grade it on its `source_data`; lower --samples"
            self.failures[f"{trial}: {learner}"] = Failure(reason, bad_input=True)
            self.planned.update(self._run_folders(trial, learner))
        return refused

    def run(self, todo: list[Job]) -> None:
        self.failures.update(run_jobs(todo, self.cache, self.jobs, self.cluster, self.progress))

    def has_planned(self, trial: Trial, learner: str) -> bool:
        return self.planned.issuperset(self._run_folders(trial, learner))

    def runs(self, trial: Trial, learner: str) -> list[Run]:
        """One for each seed, or none if one of them has failed."""
        folders = self._run_folders(trial, learner)
        runs = [run for run in map(read_run, folders) if run and run.finished]
        return runs if len(runs) == len(trial.seeds) else []

    def gain(self, trial: Trial, learner: str, positions: range | None) -> Gain | None:
        """None if a run has failed, or no sample had a label."""
        if not (pairs := self._comparable(trial, learner)):
            return None
        return gain_over([ours for ours, _ in pairs], [theirs for _, theirs in pairs], positions)

    def remark(self, trial: Trial, learner: str) -> str:
        """Return what to add to a condition if another version of streamtta made some runs."""
        pairs = self._comparable(trial, learner)
        remarks = list(dict.fromkeys(filter(None, _version_marks(pairs[0]))))
        if len(pairs) < len(trial.seeds):
            remarks.append(f"{len(pairs)} of {len(trial.seeds)} seeds")
        return f" [{', '.join(remarks)}]" if remarks else ""

    def _comparable(self, trial: Trial, learner: str) -> list[tuple[Run, Run]]:
        """Pair each seed's run with the source's. Only one version counts, and today's is first."""
        pairs = list(zip(self.runs(trial, learner), self.runs(trial, "source"), strict=False))
        newest = min(map(_version_marks, pairs), default=None)
        return [pair for pair in pairs if _version_marks(pair) == newest]

    def _run_folders(self, trial: Trial, learner: str) -> list[Path]:
        return [run_folder(self.folder(trial, seed), learner, seed) for seed in trial.seeds]


def _version_marks(runs: Iterable[Run]) -> list[str]:
    return [run.record.version_mark or "" for run in runs]


def together(wanted: Iterable[tuple[Trial, str]]) -> dict[Trial, list[str]]:
    """Learners that want the same trial share its scenario and its source."""
    trials: dict[Trial, list[str]] = {}
    for trial, learner in dict.fromkeys(wanted):
        trials.setdefault(trial, []).append(learner)
    return trials


@contextmanager
def _quietly() -> Iterator[None]:
    log = logging.getLogger("streamtta")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


# MERGED forecast.py: How long some runs will take, from timing a few steps of each learner.


_SAMPLES = 256
"""Enough to meet the updates of a learner that gathers its samples first."""
_SECONDS = 1.5


class _Pace(NamedTuple):
    """In seconds."""

    start: float
    sample: float


class Forecast:
    def __init__(self, cache: ExperimentCache, jobs: int | None, on_cluster: bool) -> None:
        self._cache, self._jobs, self._on_cluster = cache, jobs, on_cluster
        self._paces: dict[tuple[str, str, int], _Pace] = {}

    def worded(self, todo: list[Job]) -> str:
        """Such as "54 runs will take about 6 minutes"."""
        cores = devices.usable_cores()
        at_once = 1 if self._on_cluster else min(self._jobs or 1, len(todo))
        with devices.torch_threads(max(cores // at_once, 1) if at_once > 1 else None):
            seconds = [self._seconds(job) for job in todo]
        runs = f"{len(todo):,} run{'s' * (len(todo) > 1)}"
        if self._on_cluster:
            return (
                f"{runs} would take about {_rounded(sum(seconds))} on this machine's CPU, and the "
                f"longest {_rounded(max(seconds))}"
            )
        wall = max(sum(seconds) / min(at_once, cores), *seconds)
        return f"{runs} will take about {_rounded(wall)}"

    def _seconds(self, job: Job) -> float:
        kind = job.label, job.scenario.model.model_dump_json(), job.rules.batch_size
        if kind not in self._paces:
            here = replace(job, device="cpu") if self._on_cluster else job
            self._paces[kind] = _pace(here, self._cache)
        data, pace = self._cache.open(job.scenario).data, self._paces[kind]
        samples = (data.size or 0) * Schedule(data, job.seed, job.rules).passes
        return pace.start + samples * pace.sample


def _pace(job: Job, cache: ExperimentCache) -> _Pace:
    experiment, device = cache.open(job.scenario), devices.choose_device(job.device)
    # An offline step costs about what an online one does, and needs no survey of the segment.
    online = job.rules.model_copy(update={"epochs": 0, "score": "before"})
    recipe = replace(job.recipe(experiment, device), rules=online)
    workers = (
        devices.default_workers(device) if job.scenario.workers is None else job.scenario.workers
    )
    began, steps = time.perf_counter(), []
    with suppress(Exception):  # the run meets it again, and reports it
        simulation = Simulation(recipe, experiment, workers, exports=False)
        start = time.perf_counter() - began
        with closing(simulation.play(Schedule(experiment.data, job.seed, online))) as outcomes:
            for outcome in outcomes:
                steps.append((outcome.seconds, outcome.task.size))
                # The first step is slow, and counts only if it is the only one.
                seconds, samples = map(sum, zip(*steps[1:] or steps, strict=True))
                if len(steps) > 1 and (samples >= _SAMPLES or seconds > _SECONDS):
                    break
        return _Pace(start, seconds / samples)
    return _Pace(0, 0)


def _rounded(seconds: float) -> str:
    if seconds < 90:
        return f"{max(round(seconds, -1), 10):.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:,.1f} hours"
