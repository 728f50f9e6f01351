"""`check`: validate a scenario, show its stream and try its source model, adapting nothing."""

import logging
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.text import Text
from torch import nn

from streamtta.devices import choose_device
from streamtta.errors import some
from streamtta.evaluate.experiment import Experiment, ExperimentCache
from streamtta.files import PathLike
from streamtta.launch.memory import estimate_memory, machine_memory
from streamtta.launch.preflight import plan_jobs
from streamtta.launch.run import default_out
from streamtta.launch.sanity import SEGMENTS, try_source
from streamtta.launch.statistics import warn_of_batch_statistics
from streamtta.results.outputs import check_figure_path
from streamtta.results.plots.figures import save_figure
from streamtta.results.plots.timeline import draw_timeline
from streamtta.results.report.formats import print_table
from streamtta.results.report.table import Cell, Table
from streamtta.runs.job import Job
from streamtta.scenario.document import ScenarioLike
from streamtta.stream import plan

log = logging.getLogger(__name__)


def check(
    scenario: ScenarioLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    plugins: Iterable[PathLike] = (),
    draw: PathLike | None = None,
    model: nn.Module | None = None,
    device: str | None = None,
) -> None:
    """Raise `InputError` for whatever `run` would refuse. Otherwise describe the scenario.

    It prints the stream's timeline, the source's error on a few hundred samples and the memory
    needed, and logs a warning for each likely cause of a nonsensical result. The timeline and
    the error are those of the first seed, and of a sweep's first point.

    Args:
        scenario: A path, the name of a bundled scenario, or a mapping of what such a file holds.
        overrides: Dotted keys and their values, as for `--set`.
        plugins: Files that register learners or architectures.
        draw: A .png, .pdf or .svg file for a picture of the stream.
        model: A live network, as for `run`.
        device: Where to try the source, as for `run`.

    >>> streamtta.check("quickstart")  # doctest: +ELLIPSIS
    <BLANKLINE>
    Timeline, seed 0
    ...
    """
    if draw is not None:
        check_figure_path(Path(draw))
    cache, where = ExperimentCache(model, device), choose_device(device)
    jobs = [
        each.job for each in plan_jobs(scenario, overrides, plugins, default_out(scenario), cache)
    ]
    first, experiment, console = jobs[0], cache.open(jobs[0].scenario), Console()
    print_table(console, _timeline(experiment, first.seed))
    learners = list({job.label: job for job in jobs}.values())
    (height, width), size = experiment.loader.size, experiment.data.size
    lines = [
        f"Stream: {f'{size:,}' if size else 'remote'} samples of {width} x {height} px",
        f"Model: {experiment.model.arch or 'live'}, {experiment.loader.classes} classes",
        f"Source: {try_source(first.recipe(experiment, where), experiment)}",
        f"Runs: {len(jobs)}, of {some([job.label for job in learners], 20)}",
        f"Memory: {_memory(learners, cache)}",
    ]
    warn_of_batch_statistics(learners, cache)
    console.print(Text("\n".join(["", *lines, "The scenario can run."])))
    if draw is not None:
        save_figure(draw_timeline(experiment.data, experiment.loader, first.seed), Path(draw))


def _timeline(experiment: Experiment, seed: int) -> Table:
    data, rows = experiment.data, []
    for segment in islice(plan.segments(data, seed), SEGMENTS):
        entry, size = segment.entry, data.size_of(segment.entry)
        order = data.order_of(entry)
        classes = order if isinstance(order, str) else order.name
        if imbalance := entry.imbalance or data.stream.imbalance:
            classes += f", imbalance {imbalance.ratio:g}"
        figures = [f"{segment.start:,}", f"{size:,}" if size else "all"]
        rows.append(list(map(Cell, [str(segment.number), entry.name, classes, *figures])))
        if size is None:  # only downloading it all would tell where the next one starts
            break
    more = sum(times for _, _, times in data.stream.segments()) - len(rows)
    header = ["segment", "domains", "order", "starts at", "samples"]
    return Table(f"Timeline, seed {seed}", header, rows, 3, f"and {more:,} more" * bool(more))


def _memory(jobs: list[Job], cache: ExperimentCache) -> str:
    estimates = {}
    for job in jobs:
        experiment, rules = cache.open(job.scenario), job.rules
        batch_size = max(min(rules.batch_size, experiment.data.size or 10**6), rules.gather or 1)
        recipe = job.recipe(experiment, torch.device("cpu"))
        with recipe.seeded("check"):
            estimates[job.label] = estimate_memory(recipe, experiment.loader.size, batch_size)
    most = max(estimates, key=estimates.__getitem__)
    if estimates[most] > machine_memory():
        log.warning(f"{most} needs more memory than this machine has; lower its `batch_size`")
    return f"about {estimates[most] / 1e9:,.2f} GB beside torch's own; {most} needs the most"
