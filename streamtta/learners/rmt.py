"""RMT (Döbler et al., CVPR 2023).

Without source data it has no replay and no warm-up, and the source classifier's weights stand in
for the prototypes of source features.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from streamtta.errors import InputError
from streamtta.learners.base import Batch, Current, Diagnostics, Labelled, Learner
from streamtta.learners.parts.losses import symmetric_cross_entropy, view_contrast
from streamtta.learners.parts.optimizer import make_optimizer, optimizer_step, weights_and_biases
from streamtta.learners.parts.options import Length
from streamtta.learners.parts.prototypes import (
    ContrastOptions,
    class_means,
    nearest_prototypes,
    projection_head,
)
from streamtta.learners.parts.teacher import frozen_copy, update_ema
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.settings import Share
from streamtta.vision.views import Views

# MERGED replay.py: Labelled source images, kept so that a learner can go back to them.


Kept = list[tuple[Tensor, int]]


def keep_sample(batches: Iterable[Labelled], kept: Kept, capacity: int) -> Iterator[Labelled]:
    """Pass the batches on, and fill `kept` with a uniform sample of them: Vitter's reservoir."""
    seen = 0
    for images, labels in batches:
        for image, label in zip(images, labels.tolist(), strict=True):
            seen += 1
            if seen <= capacity:
                kept.append((image.clone(), label))
            elif (slot := int(torch.randint(seen, ()))) < capacity:
                kept[slot] = image.clone(), label
        yield images, labels


def draw(kept: Kept, count: int) -> Labelled:
    """At random, and none twice."""
    drawn = [kept[slot] for slot in torch.randperm(len(kept))[:count].tolist()]
    images = torch.stack([image for image, _ in drawn])
    return images, torch.tensor([label for _, label in drawn]).to(images.device)


class RmtOptions(ContrastOptions):
    teacher_momentum: Share = 0.999
    replay_weight: NonNegativeFloat = 1
    """Of the loss on source images. This and the next two take effect only with `source_data`."""
    replay_size: Length = 10_000
    """How many source images it keeps."""
    warmup_samples: Annotated[int, Field(ge=0, le=100_000_000)] = 50_000
    """How many draws from those train the mean teacher before the stream; at most ten each."""


@register_learner("rmt")
class Rmt(Learner):
    """A mean teacher with symmetric cross-entropy, and contrast towards source prototypes.

    Args:
        model: The classifier.
        options: `Rmt.Options`: the optimiser's, `teacher_momentum`, and those of the contrast and
            of the replay.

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
        self.replay: Kept = []

    def study_labelled_source(self, batches: Iterable[Labelled]) -> None:
        first = next(batches := iter(batches))
        kept = keep_sample(chain([first], batches), self.replay, self.options.replay_size)
        self.prototypes = class_means(self.model, kept)
        self._warm_up(batch_size=len(first[1]))
        if not self.options.replay_weight:
            self.replay = []

    def predict(self, images: Tensor) -> Prediction:
        student, teacher = self.model(images, "batch"), self.teacher(images, "batch")
        # The authors' sum gives the same classes as this mean, with too high a confidence.
        logits = (student.logits + teacher.logits) / 2
        return Prediction(logits, student.features, (student, teacher))

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        plain, teacher = current().passes
        warped = self.model(self.views.warped_noisy(batch.images), "batch")
        points = torch.stack([self._nearest(plain.features), plain.features, warped.features])
        contrast = view_contrast(self.projection(points), self.options.temperature)
        consistency = symmetric_cross_entropy(
            torch.cat([plain.logits, warped.logits]), teacher.logits.repeat(2, 1)
        )
        loss = consistency.mean() + self.options.contrast_weight * contrast
        if self.replay:
            images, labels = draw(self.replay, len(batch.images))
            replayed = F.cross_entropy(self.model(images, "batch").logits, labels)
            loss = loss + self.options.replay_weight * replayed
        self._update(loss)
        return {"loss": loss}

    def _nearest(self, features: Tensor) -> Tensor:
        if self.prototypes is not None:
            return nearest_prototypes(features, self.prototypes)
        nearest = self._class_weights[(features @ self._class_weights.T).argmax(1)]
        if self.options.projection_width:  # the head should see them at the features' scale
            return nearest * features.detach().norm(dim=1, keepdim=True)
        return nearest

    def _update(self, loss: Tensor) -> None:
        optimizer_step(self.optimizer, loss)
        update_ema(self.teacher, self.model, self.options.teacher_momentum)

    def _warm_up(self, batch_size: int) -> None:
        """The student follows the teacher on source images, while the rate rises to its own."""
        steps = min(self.options.warmup_samples, 10 * len(self.replay)) // batch_size
        for step in range(1, steps + 1):
            for group in self.optimizer.param_groups:
                group["lr"] = group["initial_lr"] * (step / steps)
            images, _ = draw(self.replay, batch_size)
            student, teacher = self.model(images, "batch"), self.teacher(images, "batch")
            self._update(symmetric_cross_entropy(student.logits, teacher.logits).mean())
