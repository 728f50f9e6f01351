"""This module implements test-time batch normalisation.

It follows Nado et al. (2020) and Schneider et al. (2020).
"""

from torch import Tensor

from streamtta.errors import InputError
from streamtta.learners.base import Learner, LearnerOptions
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import BatchNorm, Classifier, Prediction


@register_learner("bn")
class BatchStatistics(Learner):
    """This baseline keeps the source weights, and normalises each batch by its own statistics.

    >>> streamtta.check_learner(streamtta.learners.BatchStatistics, steps=2)
    """

    def __init__(self, model: Classifier, options: LearnerOptions) -> None:
        super().__init__(model, options)
        if not any(isinstance(layer, BatchNorm) for layer in model.modules()):
            raise InputError("it changes only BatchNorm statistics, and the model has no BatchNorm")

    def predict(self, images: Tensor) -> Prediction:
        return self.model(images, "batch")
