"""This loop feeds a stream to a learner, and keeps the labels from it."""

import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamtta.adapt.answer import NO_ANSWER, Answer
from streamtta.adapt.export import export
from streamtta.adapt.inputs import SourceBatch, study
from streamtta.adapt.recipe import Recipe
from streamtta.adapt.rules import RuledLearner
from streamtta.devices import reuse_freed_memory
from streamtta.evaluate.cost import Meter
from streamtta.evaluate.experiment import Experiment
from streamtta.evaluate.grading import Outcome
from streamtta.evaluate.loading import LoadedTask, load_tasks, watched
from streamtta.evaluate.schedule import Survey, Task, plain_tasks
from streamtta.learners.base import Batch, Learner, Target
from streamtta.seeding import derive_seed
from streamtta.stream.arrangement import Numbers
from streamtta.vision.views import to_device


class Simulation:
    """Drives a learner as an `Adapter` does, and adds boundaries, probes and epochs."""

    def __init__(self, recipe: Recipe, experiment: Experiment, workers: int, exports: bool) -> None:
        self._recipe, self._loader, self._workers = recipe, experiment.loader, workers
        self.meter = Meter()
        reuse_freed_memory()
        with recipe.seeded("start"):
            model = recipe.classifier(experiment.loader.size)
            self.meter.watch(model)  # This comes before the learner copies it as a teacher.
            learner = recipe.build_learner(model)
            if recipe.learner.source_data and experiment.source_data:
                seed = derive_seed(recipe.seed, "source data")
                tasks = plain_tasks(experiment.source_data, seed, recipe.source_batch_size)
                study(learner, self._labelled_batches(tasks))
            self._ruled = RuledLearner(learner, recipe.rules, recipe.rules.may_reset, exports)
        recipe.compile_networks(learner)

    @property
    def learner(self) -> Learner:
        return self._ruled.learner

    def state_dict(self) -> dict[str, Any]:
        return self._ruled.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._recipe.seeded("load"):
            self._ruled.load_state_dict(state)

    def export(self, path: Path) -> None:
        """Write what `Adapter.export` would, or raise `InputError`."""
        with self._recipe.seeded("export"):
            export(self._ruled, self._recipe.model, self._loader.size, path)

    def play(self, tasks: Iterable[Task]) -> Generator[Outcome, None, None]:
        clock = asked = time.perf_counter()
        with closing(self._load(tasks)) as arrivals:
            for task, loaded, images in arrivals:
                if task.is_step:
                    self.meter.waited(time.perf_counter() - asked)
                self._ruled.steps = task.step  # graded passes and empty batches count too
                with self.meter.counting(len(images) if task.learns else None):
                    answer = self._do(task, images, task.ids[loaded.kept])
                earlier, clock = clock, time.perf_counter()
                yield Outcome(task, loaded, answer, clock - earlier)
                asked = time.perf_counter()

    def _do(self, task: Task, images: Tensor, ids: Numbers) -> Answer:
        if not task.is_step:
            with self._recipe.seeded(task.step, "probe", int(task.rows[0])):
                return self._ruled.predict(images) if len(images) else NO_ANSWER
        with self._recipe.seeded(task.step, "step"):
            self._prepare(task)
            if not len(images):  # No image of this batch was readable.
                return self._ruled.skip() if task.learns else NO_ANSWER
            batch = self._recipe.batch(images, _on_device(ids, images))
            return self._ruled.step(batch) if task.learns else self._ruled.predict(batch.images)

    def _prepare(self, task: Task) -> None:
        """Do what comes before a segment or an epoch, with the seed of its first step."""
        if task.reset:
            self._ruled.reset()
        if task.survey:
            self._ruled.learner.survey(self._target(task, task.survey))

    def _target(self, task: Task, survey: Survey) -> Target:
        size, batch_size = len(survey.rows), self._recipe.rules.batch_size
        parts = np.split(np.arange(size), range(batch_size, size, batch_size))
        tasks = [Task(task.segment, survey.rows[ids], offline_ids=ids) for ids in parts]
        return Target(size, survey.epoch, survey.steps, lambda: self._batches(tasks))

    def _load(self, tasks: Iterable[Task]) -> Generator[LoadedTask, None, None]:
        device = self._recipe.device
        take_turns = device.type == "cpu"  # There, loading would take cores from the learner.
        arrivals = load_tasks(tasks, self._loader, device, self._workers, take_turns)
        return watched(arrivals, self._workers)

    def _batches(self, tasks: Iterable[Task]) -> Iterator[Batch]:
        """Yield a survey's batches. The wait for them is no cost of the learner's."""
        asked = time.perf_counter()
        for batch, _ in self._labelled_batches(tasks):
            self.meter.waited(time.perf_counter() - asked)
            yield batch
            asked = time.perf_counter()

    def _labelled_batches(self, tasks: Iterable[Task]) -> Iterator[SourceBatch]:
        for task, loaded, images in self._load(tasks):
            if len(images):
                yield Batch(images, _on_device(task.ids[loaded.kept], images)), loaded.labels


def _on_device(ids: Numbers, images: Tensor) -> Tensor:
    return to_device(torch.from_numpy(ids), images.device)
