"""This module implements AaD, attracting and dispersing (Yang et al., NeurIPS 2022).

The paper's method is offline. The online form, on a bounded queue, is our extension.
"""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.optim import Optimizer

from streamtta.learners.base import Batch, Current, Diagnostics, Learner, Target
from streamtta.learners.parts.optimizer import decay_lr, make_optimizer, optimizer_step
from streamtta.learners.parts.options import FlipOptions, Length, ScheduleOptions
from streamtta.learners.parts.queues import FeatureBank
from streamtta.learners.parts.state import Stateful
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.vision.views import Views


class NeighbourhoodOptions(FlipOptions, ScheduleOptions):
    """The defaults are UCon-SFDA's for DomainNet-126."""

    lr: NonNegativeFloat = 1e-4
    """This is the learning rate."""
    head_lr_factor: NonNegativeFloat = 10
    """The learning rate of the bottleneck and the classifier is `lr` times this factor."""
    weight_decay: NonNegativeFloat = 1e-3
    """This is the weight of the L2 penalty on the trained parameters."""
    lr_decay: NonNegativeFloat = 0.3
    """The learning rate is divided by (1 + 10 progress) to this power, where progress goes from 0
    to 1 over the training."""
    neighbours: Length = 2
    """Each prediction is attracted to those of this many nearest samples (κ in UCon-SFDA)."""
    dispersion_weight: NonNegativeFloat = 1
    """This is the weight of the dispersion loss at the start (λ_CL in UCon-SFDA)."""
    dispersion_decay: NonNegativeFloat = 0.75
    """The weight of the dispersion loss is divided by (1 + 10 progress) to this power (β), where
    progress goes from 0 to 1 over the training."""
    queue_size: Length = 16384
    """Online, a queue of this many recent samples is used instead of the memory bank."""
    horizon: PositiveInt = 1000
    """Online, the progress in `lr_decay` and `dispersion_decay` reaches 1 after this many steps,
    and stays there."""


@register_learner("aad")
class Aad(Learner):
    """AaD makes each prediction agree with its neighbours' and differ from the rest of the batch.

    >>> streamtta.check_learner(streamtta.learners.Aad, steps=2, neighbours=5)
    """

    Options = NeighbourhoodOptions
    needs_features = True

    def __init__(self, model: Classifier, options: NeighbourhoodOptions) -> None:
        super().__init__(model, options)
        self.optimizer = make_optimizer(model, model.parameters(), options)
        self.views = Views(model.size, options.flip)
        self.neighbourhood = Neighbourhood(model, options, first_dispersion_step=0)

    @torch.no_grad()
    def predict(self, images: Tensor) -> Prediction:
        return self.model(images)

    def survey(self, batches: Target) -> None:
        if batches.epoch == 0:
            self.neighbourhood.start_offline(batches, self.model)

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        output = self.model(self.views.weak(batch.images), "train")
        loss = self.neighbourhood.loss(batch.ids, output, self.optimizer)
        optimizer_step(self.optimizer, loss)
        return {"loss": loss}


class Neighbourhood(Stateful):
    """A neighbourhood holds the memory bank and the two schedules of AaD and UCon-SFDA.

    The learning rate's schedule counts steps from 1. The dispersion weight's schedule counts from
    `first_dispersion_step`, which is 0 in AaD's code and 1 in UCon-SFDA's.
    """

    def __init__(
        self, model: Classifier, options: NeighbourhoodOptions, first_dispersion_step: int
    ) -> None:
        super().__init__()
        self.options = options
        self._first_dispersion_step = first_dispersion_step
        self.memory = FeatureBank(model, options.queue_size)
        self.step, self.steps = 0, options.horizon

    def start_offline(self, target: Target, model: Classifier) -> None:
        """Fill the bank from the whole target, and let the schedules span all epochs."""
        self.memory.fill(target, model)
        self.step, self.steps = 0, target.steps

    def loss(self, ids: Tensor, output: Prediction, optimizer: Optimizer) -> Tensor:
        """Store the batch, advance the schedules, and return attraction plus dispersion."""
        progress = min((self.step + self._first_dispersion_step) / self.steps, 1)
        self.step += 1
        decay_lr(optimizer, min(self.step / self.steps, 1), self.options.lr_decay)

        slots = self.memory.store(ids, output)
        kept = slice(-len(slots), None)  # This is all of the batch, unless the queue is shorter.
        neighbours = self.memory.nearest(output.features[kept], self.options.neighbours, slots)
        probabilities = output.logits.softmax(1)
        weight: float = (1 + 10 * progress) ** -self.options.dispersion_decay
        weight *= self.options.dispersion_weight
        return attraction(probabilities[kept], neighbours) + weight * dispersion(probabilities)


def attraction(probabilities: Tensor, neighbours: Tensor) -> Tensor:
    """Return the loss that pulls each prediction towards those of its neighbours.

    `neighbours` holds their probabilities, (batch, neighbours, classes).
    """
    return -(probabilities[:, None] * neighbours).sum((1, 2)).mean()


def dispersion(probabilities: Tensor) -> Tensor:
    """Return the loss that pushes each prediction away from the others in its batch."""
    agreement = probabilities @ probabilities.T
    return (agreement.sum() - agreement.trace()) / len(probabilities)
