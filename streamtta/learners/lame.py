"""This module implements LAME (Boudiaf et al., CVPR 2022)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.base import Learner, LearnerOptions
from streamtta.learners.parts.options import Count, Length
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Prediction


class LameOptions(LearnerOptions):
    neighbours: Length = 5
    """The width of the affinity kernel is the mean distance to the k-th nearest neighbour, and this
    is k. A sample counts as its own first neighbour."""
    rounds: Count = 100
    """The class probabilities of a batch are refined for this many iterations."""


@register_learner("lame")
class Lame(Learner):
    """LAME changes no weight, and makes the predictions on similar samples of a batch agree.

    >>> streamtta.check_learner(streamtta.learners.Lame, steps=2, neighbours=3)
    """

    Options = LameOptions
    options: LameOptions
    needs_features = True

    def predict(self, images: Tensor) -> Prediction:
        output = self.model(images)
        units = F.normalize(output.features)
        distances = torch.cdist(units, units, compute_mode="donot_use_mm_for_euclid_dist")
        width = distances.kthvalue(min(self.options.neighbours, len(units))).values.mean()
        affinity = torch.exp(-0.5 * (distances / width.clamp(min=1e-12)) ** 2)

        evidence = logits = (output.logits.softmax(1) + 1e-10).log()
        for _ in range(self.options.rounds):
            logits = evidence + affinity @ logits.softmax(1)
        return Prediction(logits, output.features)
