"""This module implements DPCore, the dynamic prompt coreset (Zhang et al., ICML 2025)."""

from __future__ import annotations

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
from streamtta.learners.parts.prompts import PromptedVit, mean_and_std, source_statistics
from streamtta.learners.parts.queues import RingBuffer
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.settings import Share


class DpCoreOptions(LearnerOptions):
    prompts: Count = 8
    """The ViT gets this many prompt tokens."""
    lr: NonNegativeFloat = 0.1
    """This is AdamW's learning rate for the prompts."""
    new_steps: Count = 50
    """The prompts of a new domain are trained for this many steps, and those of a known domain for
    one."""
    known_ratio: PositiveFloat = 0.8
    """A batch is from a known domain if the stored prompts reduce the distance between its
    statistics and the source's to less than this share."""
    temperature: PositiveFloat = 3
    """This is the temperature of the weights by which the coreset's prompts are mixed."""
    update_rate: Share = 0.999
    """After a batch from a known domain, each coreset entry moves towards that batch's statistics
    and prompts, at this rate times the entry's mixing weight."""
    coreset_size: Count = 256
    """The coreset stores prompts for this many domains. When it is full, the oldest is replaced."""
    entropy_margin: PositiveFloat = 0.355
    """A source image counts in the source statistics if its entropy is below this share of the
    highest possible entropy."""


@register_learner("dpcore")
class DpCore(Learner):
    """DPCore keeps a ViT's prompts for each domain, and mixes those that fit a batch.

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
        """These are the statistics of the batch that the model's own prompts were learnt on."""

    @torch.no_grad()
    def study_source(self, batches: Iterable[Batch]) -> None:
        """Measure the statistics of the confidently classified source images, without prompts."""
        unprompted, entropies = [], []
        for batch in batches:
            _, layers = self._vit.run(batch.images, self.first_prompts[:0])
            unprompted.append(layers[-1])
            # The authors measure the entropy with the untrained prompts.
            entropies.append(entropy(self.model(batch.images).logits))
        margin = self.options.entropy_margin * math.log(self.model.classes)
        tokens = torch.cat(unprompted)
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
        """Answer with the coreset's mixed prompts, if they reduce the discrepancy."""
        if len(images) == 1:
            return self.model(images)
        answer, statistics = self._run(images, self.first_prompts[:0])
        weights = self.coreset.weights(statistics, self.options.temperature)
        known = False
        if self.coreset.size:
            mixed, prompted_statistics = self._run(images, self.coreset.mixed(weights))
            remaining = _discrepancy(prompted_statistics, self.source)
            ratio = remaining / _discrepancy(statistics, self.source)
            if ratio < 1:
                answer = mixed
            known = bool(ratio < self.options.known_ratio)
            if (statistics == self.latest).all():  # `adapt` has just learnt from this batch.
                answer = self.model(images)
        return Lookup(
            answer.logits, answer.features, statistics=statistics, weights=weights, known=known
        )

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        if len(batch.images) == 1:  # A single image has no variance to learn from.
            return {"chosen_share": 0.0}
        lookup = current()
        assert isinstance(lookup, Lookup)
        start = self.coreset.mixed(lookup.weights) if lookup.known else self.first_prompts
        prompts = start.clone().requires_grad_()
        optimizer = torch.optim.AdamW([prompts], self.options.lr)
        for _ in range(1 if lookup.known else self.options.new_steps):
            # The authors predict with the last forward pass, so the model keeps the prompts from
            # before the last update.
            self._vit.prompts.data.copy_(prompts.detach())
            output, prompted_statistics = self._run(batch.images, prompts)
            loss = _discrepancy(prompted_statistics, self.source)
            # The zero term makes the run count this backward pass in its cost, since only passes
            # through the logits are counted.
            optimizer_step(optimizer, loss + 0 * output.logits.sum())

        if lookup.known:  # As in the authors' code, entries move towards the prompted statistics.
            rates = self.options.update_rate * lookup.weights
            self.coreset.move(prompted_statistics.detach(), prompts.detach(), rates)
        else:
            self.coreset.add(lookup.statistics, prompts.detach())
        self.latest = lookup.statistics
        domains = self.coreset.size
        return {"chosen_share": 1.0, "loss": loss, "known": lookup.known, "domains": domains}

    def _run(self, images: Tensor, prompts: Tensor) -> tuple[Prediction, Tensor]:
        """Return the prediction under these prompts, and the statistics of the last class token."""
        output, layers = self._vit.run(images, prompts)
        return output, mean_and_std(layers[-1])


@dataclass(frozen=True, kw_only=True)
class Lookup(Prediction):
    """This prediction also holds the result of the coreset search, which `adapt` needs."""

    statistics: Tensor
    weights: Tensor
    known: bool


class Coreset(RingBuffer):
    """The coreset holds the feature statistics and the prompts of each domain met so far."""

    def __init__(self, capacity: int, prompts: Tensor) -> None:
        super().__init__(capacity)
        self.statistics = prompts.new_zeros(capacity, 2, prompts.shape[1])
        self.prompts = prompts.new_zeros(capacity, *prompts.shape)

    def add(self, statistics: Tensor, prompts: Tensor) -> None:
        slots, *entry = self.allocate(statistics[None], prompts[None])
        self.statistics[slots], self.prompts[slots] = entry

    def weights(self, statistics: Tensor, temperature: float) -> Tensor:
        """Return each entry's weight, which is higher the nearer its statistics are to these."""
        return (-_discrepancy(self.statistics[: self.size], statistics) / temperature).softmax(0)

    def mixed(self, weights: Tensor) -> Tensor:
        """Return the weighted sum of the entries' prompts."""
        return torch.tensordot(weights, self.prompts[: self.size], 1)

    def move(self, statistics: Tensor, prompts: Tensor, rates: Tensor) -> None:
        """Move each entry towards these statistics and prompts, at its own rate."""
        gaps = statistics - self.statistics[: self.size]
        gaps[:, 1].clamp_(min=0)  # In the authors' code, a standard deviation only grows.
        self.statistics[: self.size] += rates[:, None, None] * gaps
        self.prompts[: self.size].lerp_(prompts, rates[:, None, None])


def _discrepancy(statistics: Tensor, other: Tensor) -> Tensor:
    """Return the distance between the means plus that between the standard deviations."""
    return (statistics - other).norm(dim=-1).sum(-1)
