"""AaD (Yang et al., NeurIPS 2022). The online form, on a bounded queue, is our extension."""

import torch
from torch import Tensor

from streamtta.learners.base import Batch, Current, Diagnostics, Learner, Target
from streamtta.learners.parts.neighbourhood import Neighbourhood, NeighbourhoodOptions
from streamtta.learners.parts.optimizer import make_optimizer, optimizer_step
from streamtta.learners.registry import register_learner
from streamtta.models.classifier import Classifier, Prediction
from streamtta.vision.views import Views


@register_learner("aad")
class Aad(Learner):
    """Agree with the nearest samples, and disagree with the rest of the batch.

    Args:
        model: The classifier.
        options: `Aad.Options`: the optimiser's, `neighbours` and the schedules.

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
