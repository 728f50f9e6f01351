"""`check_learner` makes the checks that every learner must pass, ours and yours."""

import copy
import io
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from streamtta import bundled
from streamtta.errors import InputError, some
from streamtta.files import PathLike
from streamtta.learners.base import (
    Batch,
    Learner,
    LearnerOptions,
    Target,
    studies_labels,
    studies_source,
)
from streamtta.learners.parts.state import differing, saved_checksums, unsaved_checksums
from streamtta.learners.registry import method_named
from streamtta.models.config import Model
from streamtta.models.source import SourceModel, open_model
from streamtta.vision.preprocessing import pair
from streamtta.vision.views import Size

# MERGED trial.py: A `Trial` drives a learner on made-up images as a run would. `check_learner`  ...


BATCH, TINY_SIDE = 8, 16
EPOCH = 2
"""The steps in an offline epoch."""

_GRADED_OUTPUTS = ("pseudo_labels", "clean")
"""A run grades these two, whether or not they are listed in `sample_outputs`."""


@dataclass(frozen=True)
class Trial:
    method: type[Learner]
    options: LearnerOptions
    source: SourceModel
    size: Size
    studies_source: bool = False
    offline_steps: int = 0
    returned: set[str] = field(default_factory=set)
    """The names of all that `adapt` has returned."""

    def new_learner(self) -> Learner:
        torch.default_generator.manual_seed(0)
        learner = self.method(self.source.classifier(self.size), self.options)
        source = (random_batch(step, self.size) for step in (-2, -3))
        if self.studies_source and studies_labels(self.method):
            classes = learner.model.classes
            learner.study_labelled_source((batch.images, batch.ids % classes) for batch in source)
        elif self.studies_source:
            learner.study_source(source)
        return learner

    def feed(self, learner: Learner, steps: Iterable[int], count: int = BATCH) -> list[Tensor]:
        """Take those steps, and return the logits from before each update."""
        logits = []
        for step in steps:
            torch.default_generator.manual_seed(step)
            if self.offline_steps and step % EPOCH == 0:
                learner.survey(self._target(step // EPOCH, count))
            batch = random_batch(step % EPOCH if self.offline_steps else step, self.size, count)
            current = cache(partial(learner.predict, batch.images))
            logits.append(current().logits.detach().clone())
            shape = count, learner.model.classes
            require(logits[-1].shape == shape, "logits must be (batch, classes)")
            self._check_outputs(learner.adapt(batch, current), count)
        return logits

    def _target(self, epoch: int, count: int) -> Target:
        batches = [random_batch(step, self.size, count) for step in range(EPOCH)]
        return Target(EPOCH * count, epoch, self.offline_steps, lambda: iter(batches))

    def _check_outputs(self, outputs: Any, count: int) -> None:
        require(isinstance(outputs, Mapping | None), "`adapt` must return a dict, or nothing")
        per_sample = {*self.method.sample_outputs}
        if "pseudo_labels" in (outputs or {}):
            per_sample.update(_GRADED_OUTPUTS)
        for name, value in (outputs or {}).items():
            self.returned.add(name)
            if name in per_sample:
                shape = torch.as_tensor(value).shape
                if name in _GRADED_OUTPUTS:
                    require(shape == (count,), f"`{name}` must have one value for each sample")
                require(shape[:1] == (count,), f"`{name}` must have a value or row for each sample")
            else:
                advice = "or be listed in `sample_outputs`, if it has a value for each sample"
                require(_is_number(value), f"the diagnostic `{name}` must be one number, {advice}")


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def random_batch(step: int, size: Size, count: int = BATCH) -> Batch:
    generator = torch.Generator().manual_seed(step)
    images = torch.randint(256, (count, 3, *size), generator=generator, dtype=torch.uint8)
    return Batch(images, torch.arange(count) + step * count)


def tiny_network(norm: str) -> nn.Module:
    if norm == "vit":
        return _tiny_vit()
    if norm == "zero-shot":
        *encoder, head = tiny_network("layer").children()
        return nn.Sequential(*encoder, _UnitLength(), head)
    normalisation = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}[norm](16)
    on_maps = [nn.BatchNorm2d(4)] if norm == "batch" else []
    stem = nn.Sequential(
        nn.Conv2d(3, 4, 4, 4), *on_maps, nn.ReLU(), nn.Flatten(), nn.Linear(64, 16)
    )
    head = nn.Linear(16, 4)
    nn.init.normal_(head.weight)  # confident enough for methods that pass over uncertain samples
    network = nn.Sequential(OrderedDict(stem=stem, middle=normalisation, head=head))
    for step in range(100):  # with statistics that fit the images, it predicts every class
        network(random_batch(step, (TINY_SIDE, TINY_SIDE)).images / 255)
    return network


class _UnitLength(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.normalize(features)


def _tiny_vit() -> nn.Module:
    from torchvision.models import VisionTransformer

    network = VisionTransformer(TINY_SIDE, 8, 2, 2, 8, 8, num_classes=4)
    nn.init.normal_(network.heads.head.weight)  # torchvision starts it at zero
    return network


def _is_number(value: Any) -> bool:
    try:
        float(value.detach() if isinstance(value, Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        return False
    return True


def check_learner(
    method: str | type[Learner],
    *,
    norm: str = "batch",
    steps: int = 12,
    model: nn.Module | PathLike | Mapping[str, Any] | None = None,
    image_size: int = 32,
    **options: Any,
) -> None:
    """Raise `AssertionError` if a learner breaks the contract that the engine relies on.

    It feeds the learner random images, 8 at a time, on the CPU. It does so again after it
    has studied source data, and in epochs with `survey`, if the learner does those.

    Args:
        method: A registered name, or a `Learner` subclass.
        norm: `batch` or `layer`: the normalisation of the tiny network that is the default model.
            `vit` makes it a vision transformer, and `zero-shot` gives its features unit length.
        steps: After this many steps, the learner's state must have stopped growing.
        model: An `nn.Module`, which is copied, a checkpoint's path, or a mapping like a
            scenario's `model`.
        image_size: The side of the images, for a `model` that declares none.
        **options: The learner's own. Choose them so that any queue fills within `steps` steps.

    >>> streamtta.check_learner("tent", norm="layer", lr=0.01)
    """
    kind = method_named(method) if isinstance(method, str) else method
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        source = _open(tiny_network(norm) if model is None else model)
        side, declared = TINY_SIDE if model is None else image_size, source.preprocessing
        size = declared.size or pair(declared.crop) or (side, side)
        settings = kind.Options.model_validate(options)
        trial = Trial(kind, settings, source, size, kind.needs_source_data)

        _check(trial, steps, "")
        if studies_source(kind) and not trial.studies_source:
            _check(replace(trial, studies_source=True), steps, "after `study_source`, ")
        if kind.survey is not Learner.survey:
            _check(replace(trial, offline_steps=2 * steps), steps, "offline, with `survey`, ")
    for name in kind.sample_outputs:
        require(name in trial.returned, f"`adapt` never returned `{name}`, of its `sample_outputs`")


def _open(model: nn.Module | PathLike | Mapping[str, Any]) -> SourceModel:
    if isinstance(model, nn.Module):
        return open_model(Model(resize=None, normalize="none"), copy.deepcopy(model))
    given = dict(model) if isinstance(model, Mapping) else {"checkpoint": model}
    if isinstance(path := given.get("checkpoint"), str):
        inside = path.removeprefix(bundled.DATA_PREFIX)
        given["checkpoint"] = Path(path).expanduser() if inside == path else bundled.DATA / inside
    try:
        settings = Model.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(first["msg"], at=("model", *first["loc"])) from None
    return open_model(settings)


def _check(trial: Trial, steps: int, when: str) -> None:
    learner, first, later = trial.new_learner(), range(steps), range(steps, 2 * steps)
    initial, unsaved = copy.deepcopy(learner.state_dict()), unsaved_checksums(learner)
    early = trial.feed(learner, first)
    saved = _through_a_file(learner.state_dict())

    for gradients in True, False:
        before = saved_checksums(learner)
        with torch.set_grad_enabled(gradients):
            learner.predict(random_batch(-1, trial.size).images)
        changed = some(differing(before, saved_checksums(learner)), 3)
        require(not changed, f"{when}`predict` changed the learner's state: {changed}")
    expected = trial.feed(learner, later)
    grown = _size(learner.state_dict()) - _size(saved)
    require(
        grown <= 0, f"{when}the state grew by {grown} values in {steps} steps; it must be bounded"
    )

    hidden = some(differing(unsaved, unsaved_checksums(learner)))
    lost = f"{hidden or 'some of what it learns'} is not in its state dict"
    for subject, state, span, answers, event in (
        (trial.new_learner(), saved, later, expected, "resumed"),
        (learner, initial, first, early, "reset"),
    ):
        try:
            subject.load_state_dict(state)
        except InputError as error:
            raise AssertionError(f"{when}{error}") from None
        same = all(map(torch.equal, answers, trial.feed(subject, span)))
        require(same, f"{when}it predicts otherwise once {event}: {lost}")
    require(not hidden, f"{when}{hidden} changed, and is neither saved nor reset")

    for subject in learner, trial.new_learner():
        singles = torch.cat(trial.feed(subject, range(3), count=1))
        require(bool(singles.isfinite().all()), f"{when}a batch of one gave non-finite logits")


def _through_a_file(state: dict[str, Any]) -> Any:
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def _size(state: Any) -> int:
    return sum(leaf.numel() if isinstance(leaf, Tensor) else 1 for leaf in _leaves(state))
