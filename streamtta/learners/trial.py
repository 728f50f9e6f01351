"""A `Trial` drives a learner on made-up images as a run would. `check_learner` judges it."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from streamtta.learners.base import Batch, Learner, LearnerOptions, Target, studies_labels
from streamtta.models.source import SourceModel
from streamtta.vision.geometry import Size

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
