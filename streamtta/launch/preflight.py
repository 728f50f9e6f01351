"""From a scenario to its jobs, finding all that can be found wrong before any adapting starts."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from streamtta.adapt.recipe import Recipe, options_of, with_needed_source_data
from streamtta.errors import InputError, unknown
from streamtta.evaluate.experiment import Experiment, ExperimentCache
from streamtta.evaluate.leakage import without_graded_source_images
from streamtta.files import PathLike
from streamtta.learners.base import Learner, studies_labels
from streamtta.learners.registry import method_named
from streamtta.models.classifier import Classifier
from streamtta.plugins import load_plugins
from streamtta.runs.identity import record_for
from streamtta.runs.job import MODEL_OUTPUTS, Job
from streamtta.scenario.document import ScenarioLike
from streamtta.scenario.load import Point, load_points
from streamtta.scenario.schema import LearnerEntry
from streamtta.scenario.tree import located
from streamtta.store.folder import read_run
from streamtta.store.record import Record
from streamtta.store.tables import PROBES
from streamtta.stream.definition import Stream

# MERGED memory.py: This module estimates the memory that a run needs.


def machine_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def refuse_absurd_state(recipe: Recipe, size: tuple[int, int]) -> None:
    """Stop before a state is allocated that this machine cannot hold. The caller then builds it."""
    learner = _on_meta(recipe, size)
    if learner is not None and (needed := _state_bytes(learner)) > machine_memory():
        raise InputError(
            f"its state alone would take {needed / 1e9:,.0f} GB, and this machine has "
            f"{machine_memory() / 1e9:,.0f}; lower the size of its queue or bank"
        )


def estimate_memory(recipe: Recipe, size: tuple[int, int], batch_size: int) -> int:
    """Return rough bytes for the state, its copies, the optimiser's and one pass's activations."""
    if (learner := _on_meta(recipe, size)) is None:
        learner = recipe.build_learner(recipe.classifier(size))
    copies = 1 + recipe.rules.may_reset + bool(recipe.rules.guard)
    trained = sum(each.nbytes for each in learner.parameters() if each.requires_grad)
    layers = _activation_bytes(recipe.classifier(size))
    # Without gradients, only a layer's input and output are held at once.
    activations = sum(layers) if trained else 2 * max(layers, default=0)
    return copies * _state_bytes(learner) + 2 * trained + batch_size * activations


def _activation_bytes(model: Classifier) -> list[int]:
    """Of each tensor that a backward pass needs, for one image."""
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:  # the weights are frozen
            kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model(torch.zeros(2, 3, *model.size, requires_grad=True), "batch")
    return [tensor.nbytes // 2 for tensor in kept.values()]


def _on_meta(recipe: Recipe, size: tuple[int, int]) -> Learner | None:
    """Build the learner on torch's `meta` device, whose tensors take no memory and hold no values.

    A learner that needs values cannot be built there. It is then built on the CPU, which raises
    any fault that is real.
    """
    recipe = replace(recipe, device=torch.device("meta"))
    try:
        return recipe.build_learner(recipe.classifier(size))
    except Exception:
        return None


def _state_bytes(learner: Learner) -> int:
    leaves = tree_leaves(dict(learner.state_dict()))
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))


@dataclass(frozen=True)
class Planned:
    job: Job
    record: Record


def plan_jobs(
    scenario: ScenarioLike,
    overrides: Mapping[str, Any] | None,
    plugins: Iterable[PathLike],
    out: Path,
    cache: ExperimentCache,
) -> list[Planned]:
    files = tuple(Path(file).resolve() for file in plugins)
    load_plugins(files)
    points = load_points(scenario, overrides)
    for point in points:  # these take no time, so they come before the shards are indexed
        _check_names(point)
    if any(domain.ccc for point in points for domain in point.scenario.stream.domains.values()):
        _recall_calibrations(out, cache)

    planned: list[Planned] = []
    places: dict[str, int] = {}
    for point in points:
        with located(point.tree):
            experiment = cache.open(point.scenario)
        # With its calibrations, so that every process and node plays the same stream.
        settings = point.scenario.model_copy(update={"stream": experiment.data.stream})
        for number, learner in enumerate(point.scenario.learners):
            label, swept = point.label_for(learner), point.swept_for(learner)
            if label in places:
                continue
            places[label] = len(places)
            learner = _given_source_data(learner, point)
            first = Job(settings, learner, 0, label, places[label], swept, out, plugins=files)
            with located(point.tree, "learners", number):
                _try_building(first, experiment)
                _check_source_labels(learner, experiment)
            for job in (replace(first, seed=seed) for seed in point.scenario.seeds):
                if learner.source_data:
                    with located(point.tree, "source_data"):  # it raises if too few are left
                        without_graded_source_images(experiment, job.seed)
                planned.append(Planned(job, record_for(job, experiment)))
    return planned


def _recall_calibrations(out: Path, cache: ExperimentCache) -> None:
    """Another machine could calibrate CCC a little otherwise than the runs in `out` have it."""
    for path in out.glob("*/seed-*/run.json"):
        with suppress(InputError):  # a damaged run is reported with the conflicts
            if (run := read_run(path.parent)) and run.record.data:
                for domain in Stream.model_validate(run.record.data).domains.values():
                    if (ccc := domain.ccc) and ccc.paths and ccc.calibrated_for:
                        cache.calibrations[ccc.calibrated_for] = ccc.paths


def _check_names(point: Point) -> None:
    outputs = list(MODEL_OUTPUTS)
    for number, learner in enumerate(point.scenario.learners):
        with located(point.tree, "learners", number):
            options_of(_given_source_data(learner, point))
        outputs += method_named(learner.method).sample_outputs
    with located(point.tree, "record"):
        for name in point.scenario.record:
            if name in PROBES.names:
                raise InputError(f"the tables have a column {name!r} already")
            if name not in outputs:
                raise InputError(unknown("output", name, dict.fromkeys(outputs)))


def _given_source_data(learner: LearnerEntry, point: Point) -> LearnerEntry:
    remedy = "add `source_data: {domain: NAME}` to the scenario"
    return with_needed_source_data(learner, None if point.scenario.source_data else remedy)


def _check_source_labels(learner: LearnerEntry, experiment: Experiment) -> None:
    source = experiment.source_data
    if source and learner.source_data and studies_labels(method_named(learner.method)):
        for name, samples in source.samples.items():
            if not samples.is_remote and (samples.labels < 0).all():
                raise InputError(
                    f"{learner.method} needs the labels of `source_data`, and {name!r} has none"
                )


def _try_building(job: Job, experiment: Experiment) -> None:
    recipe = job.recipe(experiment, torch.device("cpu"))
    with recipe.seeded("start"):
        refuse_absurd_state(recipe, experiment.loader.size)
        recipe.build_learner(recipe.classifier(experiment.loader.size))
