"""This module implements RMT, the robust mean teacher (Döbler et al., CVPR 2023).

Without source data there is no replay and no warm-up, and the weights of the source classifier take
the place of the prototypes of source features.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from streamtta.errors import InputError
from streamtta.learners.base import Batch, Current, Diagnostics, LabelledBatch, Learner
from streamtta.learners.parts.losses import symmetric_cross_entropy
from streamtta.learners.parts.optimizer import make_optimizer, optimizer_step, weights_and_biases
from streamtta.learners.parts.options import Length
from streamtta.learners.parts.prototypes import (
    ContrastOptions,
    class_means,
    nearest_prototypes,
    projection_head,
    view_contrast,
)
from streamtta.learners.parts.teacher import frozen_copy, update_ema
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.settings import Share
from streamtta.vision.views import Views

ReplayBuffer = list[tuple[Tensor, int]]
"""A replay buffer holds source images, each with its label."""


class RmtOptions(ContrastOptions):
    teacher_momentum: Share = 0.999
    """The teacher keeps this share of its weights at each update, and takes the rest from the
    student."""
    replay_weight: NonNegativeFloat = 1
    """This is the weight of the loss on replayed source images, which needs `source_data`."""
    replay_size: Length = 10_000
    """The learner keeps this many images of the `source_data`, for replay and warm-up."""
    warmup_samples: Annotated[int, Field(ge=0, le=100_000_000)] = 50_000
    """Before the stream, the mean teacher warms up on this many samples, drawn from the kept source
    images. The limit is ten times the number of kept images."""


@register_learner("rmt")
class Rmt(Learner):
    """RMT trains a mean teacher by symmetric cross-entropy and contrast with source prototypes.

    >>> streamtta.check_learner(streamtta.learners.Rmt, steps=2, contrast_weight=0.5)
    """

    Options = RmtOptions
    options: RmtOptions
    uses_source_data_by_default = True

    def __init__(self, model: Classifier, options: RmtOptions) -> None:
        super().__init__(model, options)
        if (weights := model.class_weights()) is None:
            raise InputError("it takes prototypes from a linear last layer, and the model has none")
        self._class_weights = F.normalize(weights.detach())
        self.teacher = frozen_copy(model)
        self.projection = projection_head(model, options.projection_width)
        trained = [*weights_and_biases(model), *self.projection.parameters()]
        self.optimizer = make_optimizer(model, trained, options)
        self.views = Views(model.size, options.flip)
        self.prototypes: Tensor | None = None
        self.replay: ReplayBuffer = []

    def study_labelled_source(self, batches: Iterable[LabelledBatch]) -> None:
        rest = iter(batches)
        first = next(rest)
        sampled = fill_reservoir(chain([first], rest), self.replay, self.options.replay_size)
        self.prototypes = class_means(self.model, sampled)
        self._warm_up(batch_size=len(first[1]))
        if not self.options.replay_weight:
            self.replay = []

    def predict(self, images: Tensor) -> Prediction:
        student, teacher = self.model(images, "batch"), self.teacher(images, "batch")
        # The authors add the logits. The mean gives the same classes, and is not overconfident.
        logits = (student.logits + teacher.logits) / 2
        return Prediction(logits, student.features, (student, teacher))

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        plain, teacher = current().passes
        warped = self.model(self.views.warped_noisy(batch.images), "batch")
        points = torch.stack(
            [self._nearest_prototypes(plain.features), plain.features, warped.features]
        )
        contrast = view_contrast(self.projection(points), self.options.temperature)
        consistency = symmetric_cross_entropy(
            torch.cat([plain.logits, warped.logits]), teacher.logits.repeat(2, 1)
        )
        loss = consistency.mean() + self.options.contrast_weight * contrast
        if self.replay:
            images, labels = _draw(self.replay, len(batch.images))
            replayed = F.cross_entropy(self.model(images, "batch").logits, labels)
            loss = loss + self.options.replay_weight * replayed
        self._update(loss)
        return {"loss": loss}

    def _nearest_prototypes(self, features: Tensor) -> Tensor:
        if self.prototypes is not None:
            return nearest_prototypes(features, self.prototypes)
        nearest = self._class_weights[(features @ self._class_weights.T).argmax(1)]
        if self.options.projection_width:  # The projection head needs the scale of the features.
            return nearest * features.detach().norm(dim=1, keepdim=True)
        return nearest

    def _update(self, loss: Tensor) -> None:
        optimizer_step(self.optimizer, loss)
        update_ema(self.teacher, self.model, self.options.teacher_momentum)

    def _warm_up(self, batch_size: int) -> None:
        """Train the student to match the teacher on source images, with a rising learning rate."""
        steps = min(self.options.warmup_samples, 10 * len(self.replay)) // batch_size
        for step in range(1, steps + 1):
            for group in self.optimizer.param_groups:
                group["lr"] = group["initial_lr"] * (step / steps)
            images, _ = _draw(self.replay, batch_size)
            student, teacher = self.model(images, "batch"), self.teacher(images, "batch")
            self._update(symmetric_cross_entropy(student.logits, teacher.logits).mean())


def fill_reservoir(
    batches: Iterable[LabelledBatch], buffer: ReplayBuffer, capacity: int
) -> Iterator[LabelledBatch]:
    """Yield the batches, and fill `buffer` with a uniform sample of them by reservoir sampling."""
    seen = 0
    for images, labels in batches:
        for image, label in zip(images, labels.tolist(), strict=True):
            seen += 1
            if seen <= capacity:
                buffer.append((image.clone(), label))
            elif (slot := int(torch.randint(seen, ()))) < capacity:
                buffer[slot] = image.clone(), label
        yield images, labels


def _draw(buffer: ReplayBuffer, count: int) -> LabelledBatch:
    """Return a random batch from the buffer, in which no image comes twice."""
    drawn = [buffer[slot] for slot in torch.randperm(len(buffer))[:count].tolist()]
    images = torch.stack([image for image, _ in drawn])
    return images, torch.tensor([label for _, label in drawn]).to(images.device)
