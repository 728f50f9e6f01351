"""`stress`: run every learner under every condition, and say where it helps and where it hurts."""

import logging
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock, Timeout
from rich.console import Console

from streamtta.devices import choose_device, device_name
from streamtta.errors import InputError, unknown
from streamtta.evaluate.experiment import ExperimentCache
from streamtta.files import PathLike, check_output, short_folder_name, withdrawn
from streamtta.launch.conflicts import mark_for_redoing
from streamtta.launch.preflight import Planned, plan_jobs
from streamtta.launch.run import default_out, error_for, has_columns
from streamtta.launch.sanity import refuse_permuted_labels
from streamtta.launch.slurm import Slurm
from streamtta.results.metrics.intervals import judge
from streamtta.results.metrics.stress import ALPHA, Outcome, Skip
from streamtta.results.outputs import is_figure
from streamtta.results.plots.figures import save_figure
from streamtta.results.plots.stress import draw_stress
from streamtta.results.report.stress import BreakRow, print_stress, stored_stress
from streamtta.scenario.document import ScenarioLike, files_of
from streamtta.scenario.load import load_points
from streamtta.store.folder import find_runs
from streamtta.store.tables import write_table
from streamtta.studies.stress.base import Stress
from streamtta.studies.stress.conditions import STRESSES
from streamtta.studies.stress.material import Material, NotApplicableError
from streamtta.studies.stress.search import Break, find_breaks, trial_at
from streamtta.studies.stress.subjects import subjects_of
from streamtta.studies.stress.trials import Forecast, Runner, together
from streamtta.studies.writing import check_scenario_output, write_scenario

log = logging.getLogger(__name__)

Cell = tuple[Stress, int, str]
"""A stress, a level and a learner."""

_FEWEST_SAMPLES = 16


def stress(
    scenario: ScenarioLike,
    out: PathLike | None = None,
    *,
    search: bool = False,
    samples: int | None = None,
    only: str | Iterable[str] = (),
    overrides: Mapping[str, Any] | None = None,
    device: str | None = None,
    plugins: Iterable[PathLike] = (),
    jobs: int | None = None,
    cluster: Slurm | None = None,
    overwrite: bool = False,
    redo: str | Iterable[str] = (),
    progress: bool = True,
) -> pa.Table:
    """Run a scenario's learners where adaptation is known to fail, and print where each hurts.

    It writes `stress.png`, and `stress.parquet`, which it also returns: a row for each learner,
    stress and level. If some runs fail, the rest is written, and `RunsFailedError` is raised.

    Args:
        scenario: The conditions are derived from its stream, which needs some labels.
        out: The folder for the results. By default `runs/<the scenario's name>-stress`.
        search: Whether to find where each learner starts to lose, and save that in `breaks/`.
        samples: About how many a condition plays. By default 2,560, or more for many domains.
        only: The stresses to run, such as `small-batches`. By default all are.
        overrides, device, plugins, jobs, cluster, overwrite, redo, progress: As for `run`.

    >>> table = streamtta.stress(
    ...     "quickstart", "out", samples=256, only="no-shift", overrides={"learners": "bn"}
    ... )  # doctest: +ELLIPSIS
    <BLANKLINE>
    ...
    >>> table.select(["level", "verdict"]).to_pylist()[-1]
    {'level': 100, 'verdict': 'hurts'}
    """
    folder = Path(f"{default_out(scenario)}-stress" if out is None else out)
    kinds, files = _chosen(only), tuple(Path(file).resolve() for file in plugins)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; results need a folder")
    if samples is not None and samples < _FEWEST_SAMPLES:
        raise InputError(f"--samples must be at least {_FEWEST_SAMPLES}")
    if cluster is None:
        log.info(f"Running on {device_name(choose_device(device))}")
    cache = ExperimentCache()
    own = plan_jobs(scenario, overrides, files, folder, cache)  # for its errors and warnings
    refuse_permuted_labels([plan.job for plan in own], cache, None if cluster else device)
    subjects = subjects_of(load_points(scenario, overrides), cache)
    materials = [Material(subject, samples) for subject in subjects]
    for line in dict.fromkeys(map(str, materials)):
        log.info(line)
    cells, skips = _cells(materials, kinds)
    inputs = files_of(scenario)
    runner = Runner(
        folder.absolute(), cache, files, device, jobs, cluster, overwrite, progress, inputs
    )
    pairs = list(dict.fromkeys((each, learner) for each, _, learner in cells))
    table_path, picture = folder / "stress.parquet", folder / "stress.png"
    check_output(table_path, has_columns("learner", "stress", "level", "verdict"))
    check_output(picture, is_figure)
    for pair in pairs if search else ():
        check_scenario_output(_break_path(folder, *pair), "stress", inputs)

    with _one_at_a_time(folder):
        _redo(runner.out, [redo] if isinstance(redo, str) else list(redo), own)
        forecast = Forecast(cache, jobs, on_cluster=bool(cluster))
        wanted = [(trial_at(each, level), who) for each, level, who in cells]
        todo = runner.plan(together(w for w in wanted if not runner.leaves_no_source_data(*w)))
        with withdrawn([table_path, picture] if todo else []):  # new runs outdate them
            if todo:
                then = ", before the search starts" * search
                log.info(f"The {forecast.worded(todo)}{then}. For less, lower --samples")
            runner.run(todo)
            outcomes = _outcomes(runner, cells, skips)
            write_table(table_path, table := stored_stress(outcomes, skips))
            if outcomes:
                save_figure(draw_stress(outcomes), picture)
        breaks = None
        if search:
            log.info("Searching for breaking points, in rounds that each depend on the last")
            graded = {(outcome.stress, outcome.learner) for outcome in outcomes}
            searched = [(each, who) for each, who in pairs if (each.name, who) in graded]
            found = find_breaks(runner, searched, forecast)
            # An earlier search may have found what this one has not.
            with withdrawn(_break_path(folder, *pair) for pair in pairs):
                breaks = _saved(found, runner, folder)
    learners = [learner for subject in subjects for learner in subject.entries]
    print_stress(Console(), folder, learners, outcomes, skips, breaks)
    if runner.failures:
        raise error_for(runner.failures, len(runner.planned))
    return table


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    """Wait for another `stress` in the folder, since they share inputs, runs and the table."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        log.info(f"Waiting for another `stress` to finish in {folder}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _chosen(only: str | Iterable[str]) -> list[type[Stress]]:
    names = [name.strip() for name in (only.split(",") if isinstance(only, str) else only)]
    known = [kind.name for kind in STRESSES]
    for name in names:
        if name not in known:
            raise InputError(f"--only: {unknown('stress', name, known)}")
    return [kind for kind in STRESSES if kind.name in (names or known)]


def _cells(materials: list[Material], kinds: list[type[Stress]]) -> tuple[list[Cell], list[Skip]]:
    cells: list[Cell] = []
    skips: list[Skip] = []
    for each in (kind(material) for material in materials for kind in kinds):
        for learner, rules in each.material.subject.rules.items():
            try:
                _ = each.ladder
                reasons = {level: each.exemption(rules, level) for level in each.levels}
            except NotApplicableError as error:
                reasons = {0: str(error)}
            cells += [(each, level, learner) for level, reason in reasons.items() if not reason]
            if all(reasons.values()):
                skips.append(Skip(learner, each.name, str(next(iter(reasons.values())))))
    return cells, skips


def _redo(out: Path, names: list[str], own: list[Planned]) -> None:
    """In every trial, so that a later search meets no run of the learner as it was."""
    labels = {plan.job.label: plan.job.learner.label for plan in own}
    for name in names:
        if name not in (known := ["source", *labels, *labels.values()]):
            raise InputError(f"--redo: {unknown('learner', name, dict.fromkeys(known))}")
    for path in (out / "runs").rglob("scenario.yaml") if names else ():
        for run in find_runs(path.parent):
            if {run.record.learner, labels.get(run.record.learner)} & set(names):
                mark_for_redoing(run)


def _outcomes(runner: Runner, cells: list[Cell], skips: list[Skip]) -> list[Outcome]:
    """A cell that has no gain joins `skips`."""
    outcomes = []
    for each, level, learner in cells:
        trial, condition = trial_at(each, level), each.describe(level)
        if gain := runner.gain(trial, learner, each.graded(level)):
            condition += runner.remark(trial, learner)
            outcomes.append(Outcome(learner, each.name, level, condition, judge(gain, ALPHA)))
        elif runner.leaves_no_source_data(trial, learner):
            reason = f"{condition} would be graded on its `source_data`; lower --samples"
            skips.append(Skip(learner, each.name, reason))
        elif runner.runs(trial, learner) and runner.runs(trial, "source"):
            skips.append(Skip(learner, each.name, f"no sample had a label with {condition}"))
        else:
            skips.append(Skip(learner, each.name, f"a run failed with {condition}", failed=True))
    return outcomes


def _break_path(folder: Path, each: Stress, learner: str) -> Path:
    return folder / "breaks" / f"{short_folder_name(learner)}-{each.name}.yaml"


def _saved(breaks: list[Break], runner: Runner, folder: Path) -> list[BreakRow]:
    rows = []
    for found in breaks:
        learner, condition, path = found.learner, found.stress.describe(found.level), None
        condition += runner.remark(found.fresh, learner)
        if trial := found.replay:
            path, (run,) = _break_path(folder, found.stress, learner), runner.runs(trial, learner)
            scenario = runner.scenario(trial, [learner], run.record.seed)
            # An unstable learner can magnify the rounding that the number of threads decides.
            scenario["threads"] = run.record.threads
            plugins = shlex.join(
                word for file in runner.plugins for word in ("--plugin", str(file))
            )
            advice = f" Give `run` this file and {plugins}" * bool(plugins)
            comment = f"{learner} loses to the source with {trial}.{advice}"
            write_scenario(path, "stress", scenario, comment)
        outcome = Outcome(learner, found.stress.name, found.level, condition, found.verdict)
        rows.append(BreakRow(outcome, path))
    return rows
