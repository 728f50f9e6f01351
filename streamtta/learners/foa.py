"""FOA (Niu et al., ICML 2024)."""

from collections.abc import Iterable
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from streamtta.errors import InputError
from streamtta.learners.base import Batch, Current, Diagnostics, Learner, LearnerOptions
from streamtta.learners.parts.cma import CmaEs
from streamtta.learners.parts.losses import entropy
from streamtta.learners.parts.options import Count
from streamtta.learners.parts.prompts import PromptedVit
from streamtta.learners.parts.spread import mean_and_spread, source_statistics
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction


class FoaOptions(LearnerOptions):
    prompts: Count = 3
    population: Annotated[int, Field(ge=4, le=100_000)] = 27
    """New candidates in each step. The best of the last step is tried too."""
    discrepancy_weight: NonNegativeFloat = 0.4
    """At a batch of 64. The authors use 0.2 on ImageNet-R."""
    shift_weight: NonNegativeFloat = 1
    """How far the features are shifted back to the source's mean before the head."""


@register_learner("foa")
class Foa(Learner):
    """Searches a ViT's prompts by an evolution strategy, with forward passes only.

    Args:
        model: The classifier.
        options: `Foa.Options`: `prompts`, `population`, `discrepancy_weight` and `shift_weight`.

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
        self._head, self._bias = [head], head.bias.detach().clone()
        self.search = CmaEs(self._vit.prompts.numel(), options.population, model.device)
        self.source_tokens, self.source_features = torch.empty(0), torch.empty(0)
        self.mean_features: Tensor | None = None

    @torch.no_grad()
    def study_source(self, batches: Iterable[Batch]) -> None:
        tokens, features = [], []
        for batch in batches:
            output, layers = self._vit.run(batch.images, self._vit.prompts[:0])
            tokens.append(torch.cat(layers, 1))
            features.append(output.features)
        self.source_tokens = source_statistics(torch.cat(tokens))
        self.source_features = torch.cat(features).mean(0)

    @torch.no_grad()
    def predict(self, images: Tensor) -> Prediction:
        return self.model(images)

    @torch.no_grad()
    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        if len(batch.images) == 1:  # A single image has no spread to learn from.
            return {"chosen_share": 0.0}
        prompts, head = self._vit.prompts, self._head[0]
        candidates = torch.cat([self.search.ask(), prompts.view(1, -1)])
        head.bias.copy_(self._bias)  # candidates are judged without the shift
        trials = (self._try(batch.images, each.view_as(prompts)) for each in candidates)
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

    def _try(self, images: Tensor, prompts: Tensor) -> tuple[Tensor, Tensor]:
        """A candidate's loss, and the mean of the features that it gives."""
        output, layers = self._vit.run(images, prompts)
        discrepancy = (mean_and_spread(torch.cat(layers, 1)) - self.source_tokens).square().sum()
        weight = self.options.discrepancy_weight * len(images) / 64
        return weight * discrepancy + entropy(output.logits).sum(), output.features.mean(0)
