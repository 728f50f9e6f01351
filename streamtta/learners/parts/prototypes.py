"""This module holds the contrastive loss with source prototypes, which RMT and SANTA share."""

from collections.abc import Iterable

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from streamtta.learners.base import LabelledBatch
from streamtta.learners.parts.optimizer import OptimizerOptions
from streamtta.learners.parts.options import Count, FlipOptions
from streamtta.models.classifier import Classifier


class ContrastOptions(FlipOptions, OptimizerOptions):
    lr: NonNegativeFloat = 0.01
    """This is the learning rate."""
    temperature: PositiveFloat = 0.1
    """This is the temperature of the contrastive loss."""
    contrast_weight: NonNegativeFloat = 1
    """This is the weight of the contrastive loss."""
    projection_width: Count | None = None
    """If this is set, the features pass through a two-layer projection head of this width before
    the contrastive loss. The authors use 128, except on DomainNet-126."""


def projection_head(model: Classifier, width: int | None) -> nn.Module:
    if not width:
        return nn.Identity()
    layers = nn.Linear(model.width, width), nn.ReLU(), nn.Linear(width, width)
    return nn.Sequential(*layers).to(model.device)


@torch.no_grad()
def class_means(model: Classifier, batches: Iterable[LabelledBatch]) -> Tensor:
    """Return the mean features of each class that has a sample. BatchNorm uses batch statistics."""
    sums = torch.zeros(model.classes, model.width, device=model.device)
    counts = torch.zeros(model.classes, 1, device=model.device)
    for images, labels in batches:
        members = F.one_hot(labels, model.classes).T.to(sums.dtype)
        sums += members @ model(images, "batch").features
        counts += members.sum(1, keepdim=True)
    return (sums / counts)[counts[:, 0] > 0]


def nearest_prototypes(features: Tensor, prototypes: Tensor) -> Tensor:
    """Return the prototype that is nearest to each sample, by cosine similarity."""
    return prototypes[(features @ F.normalize(prototypes).T).argmax(1)]


def view_contrast(views: Tensor, temperature: float) -> Tensor:
    """Return the contrastive loss in which the other views of a sample are its positives.

    `views` holds features, (views, batch, width).
    """
    count, batch = views.shape[:2]
    units = F.normalize(views.flatten(0, 1))
    rows = torch.arange(count * batch, device=views.device)
    itself = rows[:, None] == rows
    related = (rows[:, None] % batch == rows % batch) & ~itself
    similarity = (units @ units.T / temperature).masked_fill(itself, -torch.inf)
    return -torch.where(related, similarity.log_softmax(1), 0).sum(1).mean() / (count - 1)
