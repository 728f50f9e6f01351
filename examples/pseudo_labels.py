"""This plugin defines a new learner, which trains itself on its confident predictions."""

import torch
from torch.nn import functional as F

import streamtta


@streamtta.register_learner("pseudo-labels")
class PseudoLabels(streamtta.Learner):
    """This learner minimises cross-entropy against the model's own confident predictions."""

    class Options(streamtta.LearnerOptions):
        lr: float = 1e-4
        threshold: float = 0.8

    def __init__(self, model, options):
        super().__init__(model, options)
        model.requires_grad_()
        self.optimizer = torch.optim.SGD(model.parameters(), options.lr, momentum=0.9)

    def predict(self, images):
        return self.model(images, "batch")

    def adapt(self, batch, current):
        logits = current().logits
        confidence, labels = logits.detach().softmax(1).max(1)
        confident = confidence >= self.options.threshold
        loss = (F.cross_entropy(logits, labels, reduction="none") * confident).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss, "confident_share": confident.float().mean()}
