"""CNG-SFDA (Cho et al., ACCV 2024). docs/method.md says where this departs from paper and code."""

from typing import Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.base import Batch, Current, Diagnostics, Learner, Target
from streamtta.learners.parts import contrast, losses
from streamtta.learners.parts.clean_probability import (
    MixtureCleanProbability,
    paper_clean_probability,
)
from streamtta.learners.parts.feature_bank import FeatureBank
from streamtta.learners.parts.key_queue import KeyQueue
from streamtta.learners.parts.optimizer import make_optimizer, optimizer_step
from streamtta.learners.parts.options import Count, FixedOptions, VotingOptions
from streamtta.learners.parts.teacher import frozen_copy, update_ema
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.settings import Share
from streamtta.vision.draws import to_device
from streamtta.vision.views import Views

LOSSES = ("clean", "compactness", "diversity", "prototype", "instance")


class CngOptions(FixedOptions, VotingOptions):
    """The defaults are the paper's, and where it is silent, those of its authors' code."""

    fixed: ClassVar[dict[str, Any]] = {"refresh": "epoch"}

    clean_probability: Literal["mixture", "paper", "none"] = "mixture"
    """`paper` is Eq. 5 to 7 taken literally; with `none`, every sample is clean."""
    clean_threshold: Share = 0.5
    clean_temperature: PositiveFloat = 0.25
    """Of the prototype scores that the mixture is fitted to."""
    key_neighbours: Count = 10
    """A key is no negative if one of this many nearest keys has the sample's pseudo-label."""
    mixup_alpha: PositiveFloat = 1
    mixup_weighting: Literal["exponential", "linear", "none"] = "exponential"
    clean_weight: NonNegativeFloat = 1
    """This and the next four weigh the losses; 0 switches one off."""
    compactness_weight: NonNegativeFloat = 1
    diversity_weight: NonNegativeFloat = 1
    prototype_weight: NonNegativeFloat = 1
    instance_weight: NonNegativeFloat = 1


class PseudoLabels(NamedTuple):
    """A batch's labels, and how far to trust them. There are no prototypes during warm-up."""

    labels: Tensor
    clean_probability: Tensor
    prototypes: Tensor | None = None


@register_learner("cng-sfda")
class CngSfda(Learner):
    """Soft-voted pseudo-labels, split into clean and noisy regions that are trained differently.

    Args:
        model: The classifier.
        options: `CngSfda.Options`: those of `AdaContrast`, the weights of the five losses, and how
            clean samples are found.

    >>> streamtta.check_learner(streamtta.learners.CngSfda, steps=2, warmup=8, queue_size=16)
    """

    Options = CngOptions
    options: CngOptions
    needs_features = True
    sample_outputs = ("pseudo_labels", "clean", "clean_probability")

    def __init__(self, model: Classifier, options: CngOptions) -> None:
        super().__init__(model, options)
        self.teacher = frozen_copy(model)
        self.optimizer = make_optimizer(model, model.parameters(), options)
        self.views = Views(model.size, options.flip)
        self.votes = FeatureBank(model, options.queue_size)
        self.keys = KeyQueue(
            options.queue_size, model.width, model.classes, options.key_neighbours, model.device
        )
        self.mixture = MixtureCleanProbability(options.clean_temperature)
        self.epoch_clean_probability: Tensor | None = None

    @torch.no_grad()
    def predict(self, images: Tensor) -> Prediction:
        return self.model(images, self.options.prediction_mode)

    def survey(self, batches: Target) -> None:
        """Rebuild the bank with a frozen pass, and fix each clean probability for the epoch."""
        bank = self.votes
        bank.fill(batches, self.predict)
        self.mixture.refit(bank)
        self.epoch_clean_probability = self._clean_probability(
            bank.prototypes(), bank.directions * bank.lengths, bank.probabilities.argmax(1)
        )

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        options = self.options
        voting = self.votes.per_sample or self.votes.size >= options.warmup
        weak = self.views.weak(batch.images)
        strong = options.strong(self.views, batch.images)
        pseudo = self._pseudo_label(weak, batch.ids, voting)
        clean = pseudo.clean_probability >= options.clean_threshold
        keys = self._keys_of(batch.images) if options.instance_weight else None

        # Each pass is followed by its backward, so only one graph is in memory at a time.
        terms = self._strong_losses(self.model(strong, "train"), pseudo, clean, keys)
        self._backward(terms)
        if options.compactness_weight:
            for view in (weak, strong) if voting else (weak,):
                loss = self._compactness(view, pseudo, weighted=voting)
                self._backward({"compactness": loss})
                terms["compactness"] = terms.get("compactness", 0) + loss.detach()
        optimizer_step(self.optimizer)

        update_ema(self.teacher, self.model, options.teacher_momentum)
        self.votes.store(batch.ids, self.teacher(weak, "train"))
        if keys is not None:
            self.keys.push(keys, pseudo.labels)
        return {
            **{f"loss_{name}": terms.get(name, 0.0) for name in LOSSES},
            "voting": voting,
            "clean_share": clean.float().mean(),
            "pseudo_labels": pseudo.labels,
            "clean": clean,
            "clean_probability": pseudo.clean_probability,
        }

    @torch.no_grad()
    def _pseudo_label(self, weak: Tensor, ids: Tensor, voting: bool) -> PseudoLabels:
        output = self.model(weak, "train")
        if not voting:
            return PseudoLabels(output.logits.argmax(1), torch.ones_like(output.logits[:, 0]))
        labels = self.votes.vote(output.features, self.options.neighbours)
        prototypes = self.votes.prototypes()
        if self.epoch_clean_probability is not None:
            return PseudoLabels(labels, self.epoch_clean_probability[ids], prototypes)
        clean_probability = self._clean_probability(prototypes, output.features, labels)
        return PseudoLabels(labels, clean_probability, prototypes)

    def _clean_probability(self, prototypes: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        if self.options.clean_probability == "mixture":
            return self.mixture(self.votes, prototypes, features, labels)
        if self.options.clean_probability == "paper":
            return paper_clean_probability(self.votes, prototypes, features, labels)
        return torch.ones_like(features[:, 0])

    def _keys_of(self, images: Tensor) -> Tensor:
        second_view = self.options.strong(self.views, images)
        return F.normalize(self.teacher(second_view, "train").features)

    def _strong_losses(
        self, output: Prediction, pseudo: PseudoLabels, clean: Tensor, keys: Tensor | None
    ) -> dict[str, Tensor]:
        options, terms = self.options, {}
        if options.clean_weight:
            terms["clean"] = losses.clean_region(
                output.logits, pseudo.labels, pseudo.clean_probability, clean
            )
        if options.diversity_weight:
            terms["diversity"] = losses.diversity(output.logits)
        if options.prototype_weight and pseudo.prototypes is not None:
            terms["prototype"] = contrast.prototype_contrast(
                output.features, pseudo.prototypes, pseudo.labels, options.temperature
            )
        if keys is not None:
            excluded = self.keys.excluded(pseudo.labels)
            terms["instance"] = contrast.instance_contrast(
                output.features, keys, self.keys.keys, excluded, options.temperature
            )
        return terms

    def _compactness(self, view: Tensor, pseudo: PseudoLabels, weighted: bool) -> Tensor:
        """Mix-up (Eq. 10 to 12): images, labels and weights share one ratio and pairing."""
        alpha = torch.tensor(self.options.mixup_alpha, dtype=torch.float32)
        ratio = float(torch.distributions.Beta(alpha, alpha).sample())
        partners = to_device(torch.randperm(len(view)), view.device)
        one_hot = torch.zeros(len(view), self.model.classes, device=view.device)
        one_hot.scatter_(1, pseudo.labels[:, None], 1.0)
        images, labels, weights = (
            values[partners].lerp_(values, ratio)
            for values in (view, one_hot, pseudo.clean_probability)
        )
        if not weighted or self.options.mixup_weighting == "none":
            weights = torch.ones_like(weights)
        elif self.options.mixup_weighting == "exponential":
            weights = weights.exp()
        return losses.compactness(self.model(images, "train").logits, labels, weights)

    def _backward(self, terms: dict[str, Tensor]) -> None:
        weighted = [getattr(self.options, f"{name}_weight") * loss for name, loss in terms.items()]
        if weighted:
            torch.stack(weighted).sum().backward()
