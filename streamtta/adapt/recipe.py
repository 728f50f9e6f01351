"""A `Recipe` holds all that decides a learner's answers: a model, a method, rules and a seed."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from streamtta import devices
from streamtta.errors import InputError, unknown
from streamtta.learners.base import Batch, Learner, LearnerOptions, studies_labels, studies_source
from streamtta.learners.registry import method_named
from streamtta.models.classifier import Classifier
from streamtta.models.source import SourceModel
from streamtta.scenario.schema import Arithmetic, LearnerEntry, Rules
from streamtta.seeding import derive_seed


@dataclass(frozen=True)
class Recipe:
    model: SourceModel
    learner: LearnerEntry
    rules: Rules
    arithmetic: Arithmetic
    seed: int
    device: torch.device

    @contextmanager
    def seeded(self, *purpose: int | str) -> Iterator[None]:
        """Each step has a seed of its own, so no checkpoint needs a generator's state."""
        precision, deterministic = self.arithmetic.precision, self.arithmetic.deterministic
        with (
            devices.seeded(self.device, derive_seed(self.seed, *purpose)),
            devices.arithmetic(self.device, precision, deterministic),
            devices.compiling() if self.arithmetic.compile else nullcontext(),
        ):
            yield

    @property
    def source_batch_size(self) -> int:
        """Labelled source data is trained on, so it comes in batches as the learner's do."""
        gathered = studies_labels(method_named(self.learner.method)) and self.rules.gather
        return gathered or self.rules.batch_size

    def classifier(self, image_size: tuple[int, int]) -> Classifier:
        model = self.model.classifier(image_size).to(self.device)
        model.bf16 = self.arithmetic.precision == "bf16"
        return model

    def batch(self, images: Tensor, ids: Tensor) -> Batch:
        """Copy the images, since the caller may reuse them, or have made them in inference mode."""
        return Batch(images.to(self.device, memory_format=torch.channels_last, copy=True), ids)

    def compile_networks(self, learner: Learner) -> None:
        """Compile them if that is asked for. Call it last, since a copy is not compiled."""
        for module in learner.modules() if self.arithmetic.compile else ():
            if isinstance(module, Classifier):
                module.network.compile()

    def build_learner(self, model: Classifier) -> Learner:
        name = self.learner.method
        try:
            return method_named(name)(model, options_of(self.learner))
        except InputError as error:
            raise InputError(f"{name} cannot run on this model: {error}") from None


def options_of(learner: LearnerEntry) -> LearnerOptions:
    """Return the entry's options. An unknown name is an error, and so is unusable source data."""
    options = method_named(learner.method).Options
    for key in learner.options:
        if key not in options.model_fields and key not in getattr(options, "fixed", ()):
            known = [*options.model_fields, *LearnerEntry.model_fields]
            raise InputError(unknown(f"{learner.method} option", key, known), at=(key,))
    if learner.source_data and not can_use_source_data(learner):
        raise InputError(f"{learner.method} has no use for source data", at=("source_data",))
    return options.model_validate(learner.options)


def can_use_source_data(learner: LearnerEntry) -> bool:
    return studies_source(method_named(learner.method))


def with_needed_source_data(learner: LearnerEntry, remedy: str | None) -> LearnerEntry:
    """Switch `source_data` on for a method that needs it, or that uses it by default.

    Args:
        learner: The learner's entry.
        remedy: None if source data is declared. Otherwise it tells the user how to declare some.
    """
    method = method_named(learner.method)
    if "source_data" in learner.model_fields_set:
        if method.needs_source_data and not learner.source_data:
            problem = f"{learner.method} cannot run without source data"
            raise InputError(problem, at=("source_data",))
        return learner
    if method.needs_source_data and remedy:
        raise InputError(f"{learner.method} needs images of the source domain; {remedy}")
    if not remedy and (method.needs_source_data or method.uses_source_data_by_default):
        return learner.model_copy(update={"source_data": True})
    return learner
