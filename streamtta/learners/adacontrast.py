"""This module implements AdaContrast (Chen et al., CVPR 2022)."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.base import Batch, Current, Diagnostics, Learner, Target
from streamtta.learners.parts.losses import diversity, instance_contrast
from streamtta.learners.parts.optimizer import make_optimizer, optimizer_step
from streamtta.learners.parts.options import VotingOptions
from streamtta.learners.parts.queues import FeatureBank, KeyQueue
from streamtta.learners.parts.teacher import frozen_copy, update_ema
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.vision.views import Views


class AdaContrastOptions(VotingOptions):
    head_lr_factor: NonNegativeFloat = 10
    """The learning rate of the bottleneck and the classifier is `lr` times this factor."""


@register_learner("adacontrast")
class AdaContrast(Learner):
    """AdaContrast trains on soft-voted pseudo-labels, and contrasts with keys of other labels.

    >>> streamtta.check_learner(streamtta.learners.AdaContrast, steps=2, warmup=8)
    """

    Options = AdaContrastOptions
    options: AdaContrastOptions
    needs_features = True
    sample_outputs = ("pseudo_labels",)

    def __init__(self, model: Classifier, options: AdaContrastOptions) -> None:
        super().__init__(model, options)
        self.teacher = frozen_copy(model)
        self.optimizer = make_optimizer(model, model.parameters(), options)
        self.views = Views(model.size, options.flip)
        self.votes = FeatureBank(model, options.queue_size)
        self.keys = KeyQueue(
            options.queue_size, model.width, model.classes, neighbours=1, device=model.device
        )

    @torch.no_grad()
    def predict(self, images: Tensor) -> Prediction:
        return self.model(images, self.options.prediction_mode)

    def survey(self, batches: Target) -> None:
        if batches.epoch == 0:
            self.votes.fill(batches, self.predict)

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        options = self.options
        voting = self.votes.per_sample or self.votes.size >= options.warmup
        weak = self.views.weak(batch.images)
        query_view, key_view = (options.strong(self.views, batch.images) for _ in range(2))
        with torch.no_grad():
            on_weak = self.model(weak, "train")
        if voting:
            labels = self.votes.vote(on_weak.features, options.neighbours)
        else:
            labels = on_weak.logits.argmax(1)
        keys = F.normalize(self.teacher(key_view, "train").features)

        output = self.model(query_view, "train")
        contrast = instance_contrast(
            output.features, keys, self.keys.keys, self.keys.excluded(labels), options.temperature
        )
        loss = F.cross_entropy(output.logits, labels) + contrast + diversity(output.logits)
        optimizer_step(self.optimizer, loss)

        update_ema(self.teacher, self.model, options.teacher_momentum)
        self.votes.store(batch.ids, self.teacher(weak, "train"))
        self.keys.push(keys, labels)
        return {"loss": loss, "voting": voting, "pseudo_labels": labels}
