"""This module implements SANTA (Chakrabarty et al., TMLR 2023)."""

from collections.abc import Iterable

import torch
from torch import Tensor

from streamtta.learners.base import Batch, Current, Diagnostics, LabelledBatch, Learner
from streamtta.learners.parts.losses import soft_cross_entropy
from streamtta.learners.parts.optimizer import make_optimizer, norm_parameters, optimizer_step
from streamtta.learners.parts.prototypes import (
    ContrastOptions,
    class_means,
    nearest_prototypes,
    projection_head,
    view_contrast,
)
from streamtta.learners.parts.teacher import frozen_copy
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.vision.views import Views


@register_learner("santa")
class Santa(Learner):
    """SANTA anchors its predictions to the source model's, and contrasts with source prototypes.

    >>> streamtta.check_learner(streamtta.learners.Santa, steps=2, projection_width=8)
    """

    Options = ContrastOptions
    options: ContrastOptions
    needs_features = True
    needs_source_data = True

    def __init__(self, model: Classifier, options: ContrastOptions) -> None:
        super().__init__(model, options)
        self.anchor = frozen_copy(model)
        self.projection = projection_head(model, options.projection_width)
        trained = [*norm_parameters(model).values(), *self.projection.parameters()]
        self.optimizer = make_optimizer(model, trained, options)
        self.views = Views(model.size, options.flip)
        self.prototypes = torch.empty(0, model.width)

    def study_labelled_source(self, batches: Iterable[LabelledBatch]) -> None:
        self.prototypes = class_means(self.anchor, batches)

    def predict(self, images: Tensor) -> Prediction:
        return self.model(images, "batch")

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        plain, anchor = current(), self.anchor(batch.images, "batch")
        warped = self.model(self.views.warped_noisy(batch.images), "batch")
        nearest = nearest_prototypes(plain.features, self.prototypes)
        points = self.projection(torch.stack([nearest, plain.features, warped.features]))
        contrast = view_contrast(points, self.options.temperature)
        # Unlike in distillation, the log is taken of the anchor's probabilities, not the student's.
        anchoring = soft_cross_entropy(
            anchor.logits.repeat(2, 1), torch.cat([plain.logits, warped.logits])
        )
        loss = anchoring.mean() + self.options.contrast_weight * contrast
        optimizer_step(self.optimizer, loss)
        return {"loss": loss}
