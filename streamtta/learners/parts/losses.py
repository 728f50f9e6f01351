"""Losses on class probabilities. Logits are (batch, classes)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.parts.queues import similarities


def entropy(logits: Tensor) -> Tensor:
    """The entropy of each sample's prediction, in nats.

    Args:
        logits: (batch, classes).

    >>> import torch
    >>> streamtta.learners.entropy(torch.zeros(1, 2))
    tensor([0.6931])
    """
    return soft_cross_entropy(logits, logits)


def soft_cross_entropy(logits: Tensor, target_logits: Tensor) -> Tensor:
    """Each sample's cross-entropy against another prediction. Gradients reach both sides.

    Args:
        logits: (batch, classes).
        target_logits: The same shape; a teacher's, say.

    >>> import torch
    >>> streamtta.learners.soft_cross_entropy(torch.zeros(1, 2), torch.tensor([[3.0, 0]]))
    tensor([0.6931])
    """
    return -(target_logits.softmax(1) * logits.log_softmax(1)).sum(1)


def symmetric_cross_entropy(logits: Tensor, other: Tensor) -> Tensor:
    """Each sample's `soft_cross_entropy`, averaged over both directions.

    Args:
        logits: (batch, classes).
        other: Logits of the same shape.

    >>> import torch
    >>> streamtta.learners.symmetric_cross_entropy(torch.zeros(1, 2), torch.tensor([[3.0, 0]]))
    tensor([1.1209])
    """
    return (soft_cross_entropy(logits, other) + soft_cross_entropy(other, logits)) / 2


def soft_likelihood_ratio(logits: Tensor) -> Tensor:
    """Per sample. Unlike entropy, it keeps a gradient on confident samples."""
    probabilities = logits.softmax(1).clamp(max=0.99)
    return -(probabilities * (probabilities / (1 - probabilities) + 1e-5).log()).sum(1)


def diversity(logits: Tensor) -> Tensor:
    """Minus the entropy of the mean prediction: lowest when the batch uses all classes alike.

    Args:
        logits: (batch, classes).

    >>> import torch
    >>> streamtta.learners.diversity(torch.tensor([[9.0, 0], [0, 9]]))
    tensor(-0.6931)
    """
    mean = logits.softmax(1).mean(0)
    return (mean * (mean + 1e-8).log()).sum()


def mean_where(values: Tensor, chosen: Tensor) -> Tensor:
    """The mean of the chosen values, and 0 when there is none."""
    return torch.where(chosen, values, 0).sum() / chosen.sum().clamp(min=1)


def clean_region(
    logits: Tensor, labels: Tensor, clean_probability: Tensor, clean: Tensor
) -> Tensor:
    """CNG-SFDA's Eq. 9, weighted by the clean probability as in its authors' code."""
    return mean_where(clean_probability * F.cross_entropy(logits, labels, reduction="none"), clean)


def compactness(logits: Tensor, mixed_labels: Tensor, weights: Tensor) -> Tensor:
    """CNG-SFDA's Eq. 12, on the logits of mixed images."""
    return (weights * F.cross_entropy(logits, mixed_labels, reduction="none")).mean()


def attraction(probabilities: Tensor, neighbours: Tensor) -> Tensor:
    """AaD's pull towards the neighbours' probabilities, (batch, neighbours, classes)."""
    return -(probabilities[:, None] * neighbours).sum((1, 2)).mean()


def dispersion(probabilities: Tensor) -> Tensor:
    """AaD's push away from the rest of the batch."""
    agreement = probabilities @ probabilities.T
    return (agreement.sum() - agreement.trace()) / len(probabilities)


def partial_labels(logits: Tensor, candidates: Tensor, smoothing: float) -> Tensor:
    """Per sample: UCon-SFDA's cross-entropy against a set of classes, (batch, classes) of bool."""
    target = (1 - smoothing) * candidates + smoothing / candidates.shape[1]
    return F.cross_entropy(logits, target / target.sum(1, keepdim=True), reduction="none")


# MERGED contrast.py: InfoNCE losses. Features are (batch, width), and keys and prototypes have  ...


_NEVER = -1e30
"""A logit with no probability. Unlike minus infinity, it can be multiplied by 0."""


def prototype_contrast(
    features: Tensor, prototypes: Tensor, labels: Tensor, temperature: float
) -> Tensor:
    """CNG-SFDA's Eq. 14: towards the pseudo-label's prototype, and away from the others."""
    return F.cross_entropy(F.normalize(features) @ prototypes.T / temperature, labels)


def instance_contrast(
    features: Tensor, keys: Tensor, queued: Tensor, excluded: Tensor, temperature: float
) -> Tensor:
    """CNG-SFDA's Eq. 15: towards a sample's own key, and away from queued keys not excluded."""
    queries = F.normalize(features) / temperature
    positive = (queries * keys).sum(1)
    # One row for each key, as the product lies in memory. Adding is far quicker than `masked_fill`.
    negatives = similarities(queries, queued).T + excluded.T.contiguous() * _NEVER
    return -torch.cat([positive[None], negatives]).log_softmax(0)[0].mean()


def view_contrast(views: Tensor, temperature: float) -> Tensor:
    """RMT's loss on (views, batch, width): each view towards the other views of its sample."""
    count, batch = views.shape[:2]
    units = F.normalize(views.flatten(0, 1))
    rows = torch.arange(count * batch, device=views.device)
    itself = rows[:, None] == rows
    related = (rows[:, None] % batch == rows % batch) & ~itself
    similarity = (units @ units.T / temperature).masked_fill(itself, -torch.inf)
    return -torch.where(related, similarity.log_softmax(1), 0).sum(1).mean() / (count - 1)
