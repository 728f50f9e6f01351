"""This module implements FOA, forward-optimisation adaptation (Niu et al., ICML 2024)."""

import math
from collections.abc import Iterable
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from streamtta.errors import InputError
from streamtta.learners.base import Batch, Current, Diagnostics, Learner, LearnerOptions
from streamtta.learners.parts.losses import entropy
from streamtta.learners.parts.options import Count
from streamtta.learners.parts.prompts import PromptedVit, mean_and_std, source_statistics
from streamtta.learners.parts.state import Stateful
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.vision.views import to_device


class FoaOptions(LearnerOptions):
    prompts: Count = 3
    """The ViT gets this many prompt tokens."""
    population: Annotated[int, Field(ge=4, le=100_000)] = 27
    """Each step tries this many new candidate prompts, and the best one from the previous step."""
    discrepancy_weight: NonNegativeFloat = 0.4
    """This is the weight of the activation discrepancy in the fitness, for batches of 64. It is
    scaled with the batch size. The authors use 0.2 on ImageNet-R."""
    shift_weight: NonNegativeFloat = 1
    """Before the head, features are shifted by this share of the gap from their running mean to the
    source's mean."""


@register_learner("foa")
class Foa(Learner):
    """FOA searches for a ViT's prompts by an evolution strategy, with forward passes only.

    >>> streamtta.check_learner(streamtta.learners.Foa, norm="vit", steps=2, population=4)
    """

    Options = FoaOptions
    options: FoaOptions
    needs_source_data = True

    def __init__(self, model: Classifier, options: FoaOptions) -> None:
        super().__init__(model, options)
        self._vit = PromptedVit(model, options.prompts)
        head: Any = model.head
        if model.class_weights() is None or getattr(head, "bias", None) is None:
            raise InputError("it shifts the input of one linear last layer, and the model has none")
        self._head = [head]  # The list keeps torch from registering the layer a second time.
        self._bias = head.bias.detach().clone()
        self.search = CmaEs(self._vit.prompts.numel(), options.population, model.device)
        self.source_tokens, self.source_features = torch.empty(0), torch.empty(0)
        self.mean_features: Tensor | None = None

    @torch.no_grad()
    def study_source(self, batches: Iterable[Batch]) -> None:
        """Measure the statistics of the source's class tokens and features, without prompts."""
        tokens, features, no_prompts = [], [], self._vit.prompts[:0]
        for batch in batches:
            output, layers = self._vit.run(batch.images, no_prompts)
            tokens.append(torch.cat(layers, 1))
            features.append(output.features)
        self.source_tokens = source_statistics(torch.cat(tokens))
        self.source_features = torch.cat(features).mean(0)

    @torch.no_grad()
    def predict(self, images: Tensor) -> Prediction:
        return self.model(images)

    @torch.no_grad()
    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        if len(batch.images) == 1:  # A single image has no variance to learn from.
            return {"chosen_share": 0.0}
        prompts, head = self._vit.prompts, self._head[0]
        candidates = torch.cat([self.search.ask(), prompts.view(1, -1)])
        head.bias.copy_(self._bias)  # Candidates are evaluated without the shift.
        trials = (self._evaluate(batch.images, each.view_as(prompts)) for each in candidates)
        losses, means = map(torch.stack, zip(*trials, strict=True))
        self.search.tell(candidates, losses)
        prompts.copy_(candidates[losses.argmin()].view_as(prompts))

        # The shift goes into the head's bias, so that an exported model has it too.
        mean, earlier = means.mean(0), self.mean_features
        if earlier is not None:
            shift = self.options.shift_weight * (self.source_features - earlier)
            head.bias += head.weight.flatten(1) @ shift
        self.mean_features = mean if earlier is None else earlier.lerp(mean, 0.1)
        return {"chosen_share": 1.0, "loss": losses.min(), "step_size": self.search.step_size}

    def _evaluate(self, images: Tensor, prompts: Tensor) -> tuple[Tensor, Tensor]:
        """Return a candidate's loss, and the mean of the features that it gives."""
        output, layers = self._vit.run(images, prompts)
        discrepancy = (mean_and_std(torch.cat(layers, 1)) - self.source_tokens).square().sum()
        weight = self.options.discrepancy_weight * len(images) / 64
        return weight * discrepancy + entropy(output.logits).sum(), output.features.mean(0)


class CmaEs(Stateful):
    """CMA-ES minimises a function of `size` numbers, starting from a standard normal distribution.

    The constants are those of Hansen's tutorial (arXiv:1604.00772), with positive weights only. The
    step size follows two-point adaptation, as in the `cma` package for 300 or more dimensions. The
    covariance is kept as its Cholesky factor, which is far quicker to compute than its
    eigenvectors.
    """

    def __init__(self, size: int, population: int, device: torch.device) -> None:
        super().__init__()
        self._population = population
        weights = [math.log((population + 1) / 2 / rank) for rank in range(1, population // 2 + 1)]
        self._weights = (torch.tensor(weights) / sum(weights)).to(device)
        parents = self._effective_parents = sum(weights) ** 2 / sum(weight**2 for weight in weights)
        self._damping = 0.7 + 2 * math.log(size * max(population - size, 1))
        self._path_rate = (4 + parents / size) / (size + 4 + 2 * parents / size)
        self._rank_one = 2 / ((size + 1.3) ** 2 + parents)
        rank_mu = 2 * (parents - 1.75 + 1 / parents) / ((size + 2) ** 2 + parents)
        self._rank_mu = min(rank_mu, 1 - self._rank_one)

        self.mean, self.path = torch.zeros(size, device=device), torch.zeros(size, device=device)
        self.factor = torch.eye(size, device=device)
        """This is the Cholesky factor of the covariance."""
        self.last_step: Tensor | None = None
        self.step_size = 1.0
        self.growth = 0.0
        """This is above 0 while continuing the last step has been better than reversing it."""

    def ask(self) -> Tensor:
        """Sample candidates, (population, size).

        The first candidate continues the last step, and the second reverses it.
        """
        draws = torch.randn(self._population, len(self.mean), dtype=torch.float32)
        draws = to_device(draws, self.mean.device).to(self.mean.dtype)
        if self.last_step is not None:
            onward = draws[0].norm() * F.normalize(self._whitened(self.last_step[None]))
            draws[:2] = torch.cat([onward, -onward])
        return self.mean + self.step_size * draws @ self.factor.T

    def tell(self, candidates: Tensor, losses: Tensor) -> None:
        """Update the distribution from the candidates' losses.

        `candidates` must start with those that `ask` returned, in order. Others may follow.
        """
        size = len(self.mean)
        best = candidates[losses.argsort(stable=True)[: len(self._weights)]]
        steps = (best - self.mean) / self.step_size
        # A candidate that `ask` did not draw may be far away, so steps are clipped (Hansen, 2011).
        longest = math.sqrt(size) + 2 * size / (size + 2)
        steps *= (longest / self._whitened(steps).norm(dim=1, keepdim=True)).clamp(max=1)
        step = self._weights @ steps
        self.mean = self.mean + self.step_size * step
        if self.last_step is not None:
            self._adapt_step_size(losses)
        self.last_step = step
        self._adapt_covariance(steps, step)

    def _adapt_step_size(self, losses: Tensor) -> None:
        """Adapt the step size from the ranks of the first two candidates (two-point adaptation)."""
        lead = float((losses < losses[1]).sum() - (losses < losses[0]).sum()) / (len(losses) - 1)
        self.growth = 0.7 * self.growth + 0.3 * math.copysign(math.sqrt(abs(lead)), lead)
        self.step_size *= math.exp(self.growth / self._damping)

    def _adapt_covariance(self, steps: Tensor, step: Tensor) -> None:
        rate = self._path_rate
        self.path = (1 - rate) * self.path + math.sqrt(
            rate * (2 - rate) * self._effective_parents
        ) * step
        covariance = (1 - self._rank_one - self._rank_mu) * self.factor @ self.factor.T
        covariance += self._rank_one * self.path.outer(self.path)
        covariance += self._rank_mu * (self._weights * steps.T) @ steps
        factor, failed = torch.linalg.cholesky_ex(covariance)
        # Rounding may make the covariance singular, and the old factor is then kept.
        self.factor = torch.where(failed == 0, factor, self.factor)

    def _whitened(self, steps: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor, steps.T, upper=False).T
