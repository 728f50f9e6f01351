"""This module implements Tent (Wang et al., ICLR 2021)."""

from torch import Tensor

from streamtta.learners.base import Batch, Current, Diagnostics, Learner
from streamtta.learners.parts.losses import entropy
from streamtta.learners.parts.optimizer import (
    OptimizerOptions,
    make_optimizer,
    norm_parameters,
    optimizer_step,
)
from streamtta.learners.parts.options import Count
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction


class TentOptions(OptimizerOptions):
    steps: Count = 1
    """The learner makes this many updates on each batch."""


@register_learner("tent")
class Tent(Learner):
    """Tent minimises the entropy of its predictions by training the normalisation layers.

    >>> streamtta.check_learner(streamtta.learners.Tent, steps=2, optimizer="adam")
    """

    Options = TentOptions
    options: TentOptions

    def __init__(self, model: Classifier, options: TentOptions) -> None:
        super().__init__(model, options)
        self.optimizer = make_optimizer(model, norm_parameters(model).values(), options)

    def predict(self, images: Tensor) -> Prediction:
        return self.model(images, "batch")

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        for step in range(self.options.steps):
            output = current() if step == 0 else self.predict(batch.images)
            loss = self.loss(output.logits)
            optimizer_step(self.optimizer, loss)
        return {"loss": loss}

    def loss(self, logits: Tensor) -> Tensor:
        """Return the loss that a step minimises. A subclass may override this method."""
        return entropy(logits).mean()
