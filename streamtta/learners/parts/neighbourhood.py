"""Attraction to neighbours and dispersion from the batch: all of AaD, and the core of UCon-SFDA."""

from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.optim import Optimizer

from streamtta.learners.base import Target
from streamtta.learners.parts.losses import attraction, dispersion
from streamtta.learners.parts.optimizer import decay_lr
from streamtta.learners.parts.options import FlipOptions, Length, ScheduleOptions
from streamtta.learners.parts.queues import FeatureBank
from streamtta.learners.parts.state import Stateful
from streamtta.models.classifier import Classifier, Prediction


class NeighbourhoodOptions(FlipOptions, ScheduleOptions):
    """The defaults are UCon-SFDA's for DomainNet-126."""

    lr: NonNegativeFloat = 1e-4
    head_lr_factor: NonNegativeFloat = 10
    weight_decay: NonNegativeFloat = 1e-3
    lr_decay: NonNegativeFloat = 0.3
    """The rate falls as (1 + 10 progress) to minus this power."""
    neighbours: Length = 2
    """κ."""
    dispersion_weight: NonNegativeFloat = 1
    """λ_CL: the dispersion's weight at the start."""
    dispersion_decay: NonNegativeFloat = 0.75
    """β: the dispersion falls as (1 + 10 progress) to minus this power."""
    queue_size: Length = 16384
    """Online, this many recent samples stand in for the bank."""
    horizon: PositiveInt = 1000
    """Online, progress reaches 1 after this many steps, and stays there."""


class Neighbourhood(Stateful):
    """This keeps the bank and both schedules.

    The rate's schedule counts steps from 1. The dispersion's counts from `first_dispersion_step`,
    which is 0 in AaD's code and 1 in UCon-SFDA's.
    """

    def __init__(
        self, model: Classifier, options: NeighbourhoodOptions, first_dispersion_step: int
    ) -> None:
        super().__init__()
        self.options = options
        self._first_steps = 1, first_dispersion_step
        self.memory = FeatureBank(model, options.queue_size)
        self.step, self.steps = 0, options.horizon

    def start_offline(self, target: Target, model: Classifier) -> None:
        self.memory.fill(target, model)
        self.step, self.steps = 0, target.steps

    def loss(self, ids: Tensor, output: Prediction, optimizer: Optimizer) -> Tensor:
        """Remember the batch, move the schedules on by a step, and return both terms."""
        lr_progress, progress = (min((self.step + n) / self.steps, 1) for n in self._first_steps)
        self.step += 1
        decay_lr(optimizer, lr_progress, self.options.lr_decay)

        slots = self.memory.store(ids, output)
        kept = slice(-len(slots), None)  # all of the batch, unless the queue is shorter
        neighbours = self.memory.nearest(output.features[kept], self.options.neighbours, slots)
        probabilities = output.logits.softmax(1)
        weight: float = (1 + 10 * progress) ** -self.options.dispersion_decay
        weight *= self.options.dispersion_weight
        return attraction(probabilities[kept], neighbours) + weight * dispersion(probabilities)
