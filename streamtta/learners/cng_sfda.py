"""CNG-SFDA (Cho et al., ACCV 2024). docs/method.md says where this departs from paper and code."""

import math
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.base import Batch, Current, Diagnostics, Learner, Target
from streamtta.learners.parts import losses
from streamtta.learners.parts.losses import instance_contrast, prototype_contrast
from streamtta.learners.parts.optimizer import make_optimizer, optimizer_step
from streamtta.learners.parts.options import Count, FixedOptions, VotingOptions
from streamtta.learners.parts.queues import FeatureBank, KeyQueue, similarities
from streamtta.learners.parts.state import Stateful
from streamtta.learners.parts.teacher import frozen_copy, update_ema
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.settings import Share
from streamtta.vision.views import Views, to_device

# MERGED mixture.py: A mixture of two Gaussians in one dimension, fitted by expectation-maximisa ...


_K_MEANS_ROUNDS = 10
_MAX_ROUNDS = 50
_TOLERANCE = 1e-3
_VARIANCE_FLOOR = 1e-6
_TINY = 1e-10


def fit_mixture(values: Tensor) -> Tensor:
    """Rows of shares, means and variances, (3, 2), for values from 0 to 1.

    The start from k-means, the stopping rule and the floor are scikit-learn's, which the
    authors of CNG-SFDA call. A log-density is linear in 1, x and x², so that each round takes
    only two products with those powers.
    """
    powers = _powers(values)
    totals = powers.sum(1)
    mixture = _m_step(totals, powers @ _upper_cluster(powers[1]))
    previous = powers.new_full((), -math.inf)
    settled = powers.new_zeros((), dtype=torch.bool)
    for _ in range(_MAX_ROUNDS):
        first, second = _log_densities(mixture)
        odds = (second - first) @ powers
        mixture = torch.where(settled, mixture, _m_step(totals, powers @ odds.sigmoid()))
        likelihood = (first @ totals + F.softplus(odds).sum()) / len(values)
        settled, previous = settled | ((likelihood - previous).abs() < _TOLERANCE), likelihood
        if settled.is_cpu and settled:  # elsewhere, asking would stall the device
            break
    return mixture.to(values.dtype).to(values.device)


def high_posterior(mixture: Tensor, values: Tensor) -> Tensor:
    """How likely each value is to come from the component with the higher mean."""
    powers = _powers(values)
    mixture = mixture.to(powers.device).to(powers.dtype)
    first, second = _log_densities(mixture) @ powers
    odds = torch.where(mixture[1, 1] >= mixture[1, 0], second - first, first - second)
    return odds.sigmoid().to(values.dtype).to(values.device)


def _powers(values: Tensor) -> Tensor:
    """In double precision, which variances near the floor need, and which MPS lacks."""
    values = (values.cpu() if values.is_mps else values).double()
    return torch.stack([torch.ones_like(values), values, values * values])


def _upper_cluster(values: Tensor) -> Tensor:
    threshold, total = values.mean(), values.sum()
    for _ in range(_K_MEANS_ROUNDS):
        high = (values >= threshold).double()
        count, high_total = high.sum(), high @ values
        low_mean = (total - high_total) / (len(values) - count + _TINY)
        threshold = (low_mean + high_total / (count + _TINY)) / 2
    return high


def _m_step(totals: Tensor, second: Tensor) -> Tensor:
    """From the sums of the powers over all values, and over the second component's share."""
    counts, sums, squares = torch.stack([totals - second, second], dim=1).clamp(min=0)
    counts = counts + _TINY
    means = sums / counts
    variances = (squares / counts - means**2).clamp(min=0) + _VARIANCE_FLOOR
    return torch.stack([counts / totals[0], means, variances])


def _log_densities(mixture: Tensor) -> Tensor:
    """Each component's coefficients of 1, x and x², with its share, (2, 3)."""
    shares, means, variances = mixture
    constant = shares.log() - 0.5 * ((2 * math.pi * variances).log() + means**2 / variances)
    return torch.stack([constant, means / variances, -0.5 / variances], dim=1)


# MERGED clean_probability.py: CNG-SFDA's clean probability: how far a pseudo-label can be trusted.


class MixtureCleanProbability(Stateful):
    """As in the authors' code: samples near their label's prototype form the high component."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self._temperature = temperature
        self.mixture = torch.empty(0)
        self.lowest = torch.empty(0)
        self.span = torch.empty(0)

    def forward(
        self, bank: FeatureBank, prototypes: Tensor, features: Tensor, labels: Tensor
    ) -> Tensor:
        scores = self._scores(prototypes @ features.T, labels)
        if not bank.per_sample:
            self._fit(torch.cat([self._bank_scores(bank, prototypes), scores]))
        return high_posterior(self.mixture, ((scores - self.lowest) / self.span).clamp(0, 1))

    def refit(self, bank: FeatureBank) -> None:
        """Fit once for a whole offline epoch."""
        self._fit(self._bank_scores(bank, bank.prototypes()))

    def _fit(self, scores: Tensor) -> None:
        self.lowest, highest = scores.aminmax()
        self.span = (highest - self.lowest).clamp(min=1e-12)
        self.mixture = fit_mixture((scores - self.lowest) / self.span)

    def _bank_scores(self, bank: FeatureBank, prototypes: Tensor) -> Tensor:
        affinity = similarities(prototypes, bank.directions) * bank.lengths.T
        return self._scores(affinity, bank.probabilities.argmax(1))

    def _scores(self, affinity: Tensor, labels: Tensor) -> Tensor:
        """From (classes, samples), in which a softmax is far quicker than over short rows."""
        return _at((affinity.contiguous() / self._temperature).softmax(0).T, labels)


def paper_clean_probability(
    bank: FeatureBank, prototypes: Tensor, features: Tensor, labels: Tensor
) -> Tensor:
    """Eq. 5 to 7 taken literally, on unit features."""
    squared_distances = 2 - 2 * bank.directions @ prototypes.T
    weights = bank.probabilities
    spreads = (weights * squared_distances).sum(0) / weights.sum(0).clamp(min=1e-12)
    affinity = F.normalize(features) @ prototypes.T
    return _at((affinity / spreads.clamp(min=1e-6)).softmax(1), labels)


def _at(table: Tensor, labels: Tensor) -> Tensor:
    return table.gather(1, labels[:, None])[:, 0]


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
            terms["prototype"] = prototype_contrast(
                output.features, pseudo.prototypes, pseudo.labels, options.temperature
            )
        if keys is not None:
            excluded = self.keys.excluded(pseudo.labels)
            terms["instance"] = instance_contrast(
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
