"""This module implements ROID (Marsden et al., WACV 2024)."""

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.base import Batch, Current, Diagnostics, Learner
from streamtta.learners.parts.losses import entropy, symmetric_cross_entropy
from streamtta.learners.parts.optimizer import (
    OptimizerOptions,
    make_optimizer,
    norm_parameters,
    optimizer_step,
)
from streamtta.learners.parts.options import FlipOptions
from streamtta.learners.parts.teacher import move_towards, snapshot
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.settings import Share
from streamtta.vision.views import Views


class RoidOptions(FlipOptions, OptimizerOptions):
    source_momentum: Share = 0.99
    """Each step keeps this share of the adapted weights, and takes the rest from the source's
    (weight ensembling)."""
    class_momentum: Share = 0.9
    """This is the momentum of the running mean prediction, against which a sample's diversity is
    measured."""
    temperature: PositiveFloat = 1 / 3
    """This is the temperature of the sample weights. A lower one makes them more unequal."""
    consistency: bool = True
    """This adds a loss that makes the prediction on an augmented view agree with that on the
    image."""
    prior_correction: bool = True
    """This rescales the logits by the class prior that is estimated from their batch."""


@register_learner("roid")
class Roid(Learner):
    """ROID self-trains on certain and diverse samples, and averages its weights with the source's.

    >>> streamtta.check_learner(streamtta.learners.Roid, steps=2, prior_correction=False)
    """

    Options = RoidOptions
    options: RoidOptions

    def __init__(self, model: Classifier, options: RoidOptions) -> None:
        super().__init__(model, options)
        self._trained = list(norm_parameters(model).values())
        self._source = snapshot(self._trained)
        self.optimizer = make_optimizer(model, self._trained, options)
        self.views = Views(model.size, options.flip)
        self.mean_probabilities = torch.ones(model.classes, device=model.device) / model.classes

    def predict(self, images: Tensor) -> Prediction:
        output = self.model(images, "batch")
        logits = output.logits.detach()
        if self.options.prior_correction:
            prior = logits.softmax(1).mean(0)
            smoothing = 1 / min(logits.shape) / prior.max()
            # The authors scale the logits, not the probabilities.
            logits = logits * (prior + smoothing) / (1 + smoothing * len(prior))
            # The correction shrinks the logits by about the number of classes, which would make
            # every prediction look unsure. Multiplying by that number restores their scale.
            logits = logits * len(prior)
        return Prediction(logits, output.features, (output,))

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        logits = current().passes[0].logits
        weights, chosen = self._sample_weights(logits.detach())
        rows = chosen.nonzero()[:, 0]  # Only this line makes the CPU wait for a GPU.
        losses = soft_likelihood_ratio(logits[rows])
        if self.options.consistency and len(losses):
            warped = self.model(self.views.warped(batch.images[rows]), "batch")
            losses = losses + symmetric_cross_entropy(warped.logits, logits[rows])
        loss = (weights[rows] * losses).sum() / len(logits)
        optimizer_step(self.optimizer, loss)
        self._ensemble_weights()
        return {"loss": loss, "chosen_share": chosen.float().mean()}

    def _ensemble_weights(self) -> None:
        """Move the trained weights a little of the way back to the source's."""
        move_towards(self._trained, self._source, self.options.source_momentum)

    def _sample_weights(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return each sample's weight, and whether it is diverse enough to learn from.

        This also updates the running mean prediction.
        """
        probabilities = logits.softmax(1)
        diversity = _min_max_scaled(
            -F.cosine_similarity(self.mean_probabilities[None], probabilities)
        )
        certainty = _min_max_scaled(-entropy(logits))
        self.mean_probabilities.lerp_(probabilities.mean(0), 1 - self.options.class_momentum)
        weights = (diversity * certainty / self.options.temperature).exp()
        return weights, diversity >= diversity.mean()


def soft_likelihood_ratio(logits: Tensor) -> Tensor:
    """Return each sample's loss. Unlike entropy, it keeps a gradient on confident samples."""
    probabilities = logits.softmax(1).clamp(max=0.99)
    return -(probabilities * (probabilities / (1 - probabilities) + 1e-5).log()).sum(1)


def _min_max_scaled(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)
