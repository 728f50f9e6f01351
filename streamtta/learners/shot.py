"""This module implements SHOT (Liang et al., ICML 2020).

The paper's method is offline. Our online form clusters each batch on its own.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.base import Batch, Current, Diagnostics, Learner, Target
from streamtta.learners.parts.losses import diversity, entropy
from streamtta.learners.parts.optimizer import decay_lr, make_optimizer, optimizer_step
from streamtta.learners.parts.options import FlipOptions, ScheduleOptions
from streamtta.learners.parts.queues import FeatureBank
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.vision.views import Views


class ShotOptions(FlipOptions, ScheduleOptions):
    """The defaults are those that the paper gives for the Office data set."""

    lr: NonNegativeFloat = 1e-3
    """This is the learning rate."""
    head_lr_factor: NonNegativeFloat = 10
    """The learning rate of the bottleneck is `lr` times this factor."""
    weight_decay: NonNegativeFloat = 1e-3
    """This is the weight of the L2 penalty on the trained parameters."""
    lr_decay: NonNegativeFloat = 0.75
    """Offline, the learning rate is divided by (1 + 10 progress) to this power, where progress goes
    from 0 to 1 over all epochs."""
    pseudo_label_weight: NonNegativeFloat = 0.3
    """This is the weight of the cross-entropy against the clustered pseudo-labels."""


@register_learner("shot")
class Shot(Learner):
    """SHOT freezes the classifier, and trains by information maximisation and pseudo-labels.

    >>> streamtta.check_learner(streamtta.learners.Shot, steps=2, pseudo_label_weight=0.1)
    """

    Options = ShotOptions
    options: ShotOptions
    needs_features = True
    sample_outputs = ("pseudo_labels",)

    def __init__(self, model: Classifier, options: ShotOptions) -> None:
        super().__init__(model, options)
        frozen = set(model.head.parameters() if model.head else ())
        trained = [parameter for parameter in model.parameters() if parameter not in frozen]
        self.optimizer = make_optimizer(model, trained, options)
        self.views = Views(model.size, options.flip)
        self.labels: Tensor | None = None
        self.step, self.steps = 0, 0

    @torch.no_grad()
    def predict(self, images: Tensor) -> Prediction:
        return self.model(images)

    def survey(self, batches: Target) -> None:
        if batches.epoch == 0:
            self.step, self.steps = 0, batches.steps
        bank = FeatureBank(self.model, batches.size)
        bank.fill(batches, self.predict)
        self.labels = _cluster(bank.directions, bank.probabilities)

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        output = self.model(self.views.weak(batch.images), "train")
        if self.labels is None:
            labels = _cluster(F.normalize(output.features), output.logits.softmax(1))
        else:
            labels = self.labels[batch.ids]
            self.step += 1
            decay_lr(self.optimizer, self.step / self.steps, self.options.lr_decay)
        loss = entropy(output.logits).mean() + diversity(output.logits)
        loss = loss + self.options.pseudo_label_weight * F.cross_entropy(output.logits, labels)
        optimizer_step(self.optimizer, loss)
        return {"loss": loss, "pseudo_labels": labels}


@torch.no_grad()
def _cluster(directions: Tensor, probabilities: Tensor) -> Tensor:
    """Return pseudo-labels from the nearest soft centroids, refined once with hard centroids."""
    classes = torch.arange(probabilities.shape[1], device=directions.device)
    labels, membership = probabilities.argmax(1), probabilities
    for _ in range(2):
        empty = (labels[:, None] != classes).all(0)
        similarity = directions @ F.normalize(membership.T @ directions).T
        labels = similarity.masked_fill(empty, -torch.inf).argmax(1)
        membership = (labels[:, None] == classes).to(directions.dtype)
    return labels
