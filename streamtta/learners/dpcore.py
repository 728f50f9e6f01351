"""DPCore (Zhang et al., ICML 2025)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from streamtta.errors import InputError
from streamtta.learners.base import Batch, Current, Diagnostics, Learner, LearnerOptions
from streamtta.learners.parts.losses import entropy
from streamtta.learners.parts.optimizer import optimizer_step
from streamtta.learners.parts.options import Count
from streamtta.learners.parts.prompts import PromptedVit, mean_and_spread, source_statistics
from streamtta.learners.parts.queues import RingBuffer
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.settings import Share


class DpCoreOptions(LearnerOptions):
    prompts: Count = 8
    lr: NonNegativeFloat = 0.1
    new_steps: Count = 50
    """Of AdamW, to learn the prompts of a new domain. A known domain gets one."""
    known_ratio: PositiveFloat = 0.8
    """A domain is known if the coreset's prompts leave less than this share of its discrepancy."""
    temperature: PositiveFloat = 3
    """Of the weights by which the coreset's prompts are mixed."""
    update_rate: Share = 0.999
    """An entry moves towards a known batch by this times its weight."""
    coreset_size: Count = 256
    """Beyond this many domains, a new one takes the place of the oldest."""
    entropy_margin: PositiveFloat = 0.355
    """Source images count below this share of the highest possible entropy."""


@dataclass(frozen=True, kw_only=True)
class Lookup(Prediction):
    """An answer, with what the coreset said of its batch."""

    statistics: Tensor
    weights: Tensor
    known: bool


class Coreset(RingBuffer):
    """For each domain met: the statistics of its features, and its prompts."""

    def __init__(self, capacity: int, like: Tensor) -> None:
        super().__init__(capacity)
        self.statistics = like.new_zeros(capacity, 2, like.shape[1])
        self.prompts = like.new_zeros(capacity, *like.shape)

    def add(self, statistics: Tensor, prompts: Tensor) -> None:
        slots, *entry = self.allocate(statistics[None], prompts[None])
        self.statistics[slots], self.prompts[slots] = entry

    def weights(self, statistics: Tensor, temperature: float) -> Tensor:
        return (-_discrepancy(self.statistics[: self.size], statistics) / temperature).softmax(0)

    def mixed(self, weights: Tensor) -> Tensor:
        return torch.tensordot(weights, self.prompts[: self.size], 1)

    def move(self, statistics: Tensor, prompts: Tensor, rates: Tensor) -> None:
        gaps = statistics - self.statistics[: self.size]
        gaps[:, 1].clamp_(min=0)  # in the authors' code, a spread only grows
        self.statistics[: self.size] += rates[:, None, None] * gaps
        self.prompts[: self.size].lerp_(prompts, rates[:, None, None])


@register_learner("dpcore")
class DpCore(Learner):
    """Keeps a ViT's prompts for each domain that it has met, and mixes those that fit a batch.

    Args:
        model: The classifier.
        options: `DpCore.Options`: `prompts`, `lr`, `new_steps`, and those of the coreset.

    >>> streamtta.check_learner(streamtta.learners.DpCore, norm="vit", steps=2, new_steps=2)
    """

    Options = DpCoreOptions
    options: DpCoreOptions
    needs_source_data = True
    exportable = False

    def __init__(self, model: Classifier, options: DpCoreOptions) -> None:
        super().__init__(model, options)
        self._vit = PromptedVit(model, options.prompts)
        self.first_prompts = self._vit.prompts.detach().clone()
        self.coreset = Coreset(options.coreset_size, self.first_prompts)
        self.source = torch.empty(0)
        self.latest = torch.zeros_like(self.coreset.statistics[0])
        """The statistics of the batch that the model's own prompts were learnt on."""

    @torch.no_grad()
    def study_source(self, batches: Iterable[Batch]) -> None:
        plain, entropies = [], []
        for batch in batches:
            plain.append(self._vit.run(batch.images, self.first_prompts[:0])[1][-1])
            # The authors judge an image under the untrained prompts.
            entropies.append(entropy(self.model(batch.images).logits))
        margin = self.options.entropy_margin * math.log(self.model.classes)
        tokens = torch.cat(plain)
        sure = tokens[torch.cat(entropies) < margin]
        if len(sure) < 2 <= len(tokens):
            raise InputError(
                "dpcore needs two source images within its `entropy_margin`, and the model is "
                f"that sure of {len(sure)} of the {len(tokens)}; give it more `source_data`, "
                "or raise `entropy_margin`, which at 1 takes them all"
            )
        self.source = source_statistics(sure)

    @torch.no_grad()
    def predict(self, images: Tensor) -> Prediction:
        if len(images) == 1:
            return self.model(images)
        answer, statistics = self._run(images, self.first_prompts[:0])
        weights, known = self.coreset.weights(statistics, self.options.temperature), False
        if self.coreset.size:
            mixed, reached = self._run(images, self.coreset.mixed(weights))
            ratio = _discrepancy(reached, self.source) / _discrepancy(statistics, self.source)
            answer, known = mixed if ratio < 1 else answer, bool(ratio < self.options.known_ratio)
            if (statistics == self.latest).all():  # the batch that it has just learnt from
                answer = self.model(images)
        return Lookup(
            answer.logits, answer.features, statistics=statistics, weights=weights, known=known
        )

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        if len(batch.images) == 1:  # A single image has no spread to learn from.
            return {"chosen_share": 0.0}
        found = current()
        assert isinstance(found, Lookup)
        start = self.coreset.mixed(found.weights) if found.known else self.first_prompts
        prompts = start.clone().requires_grad_()
        optimizer = torch.optim.AdamW([prompts], self.options.lr)
        for _ in range(1 if found.known else self.options.new_steps):
            self._vit.prompts.data.copy_(prompts.detach())  # the authors answer with the last pass
            output, reached = self._run(batch.images, prompts)
            loss = _discrepancy(reached, self.source)
            # A backward pass is counted in a run's cost when it goes through the logits.
            optimizer_step(optimizer, loss + 0 * output.logits.sum())

        if found.known:  # towards the statistics under the prompts, as in the authors' code
            rates = self.options.update_rate * found.weights
            self.coreset.move(reached.detach(), prompts.detach(), rates)
        else:
            self.coreset.add(found.statistics, prompts.detach())
        self.latest = found.statistics
        domains = self.coreset.size
        return {"chosen_share": 1.0, "loss": loss, "known": found.known, "domains": domains}

    def _run(self, images: Tensor, prompts: Tensor) -> tuple[Prediction, Tensor]:
        output, layers = self._vit.run(images, prompts)
        return output, mean_and_spread(layers[-1])


def _discrepancy(statistics: Tensor, other: Tensor) -> Tensor:
    return (statistics - other).norm(dim=-1).sum(-1)
