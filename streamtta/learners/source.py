"""This module holds the baseline that every other learner is compared with."""

from torch import Tensor

from streamtta.learners.base import Learner
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Prediction


@register_learner("source")
class Source(Learner):
    """This baseline predicts with the frozen source model, and never adapts.

    >>> streamtta.check_learner(streamtta.learners.Source, steps=2)
    """

    def predict(self, images: Tensor) -> Prediction:
        return self.model(images)
