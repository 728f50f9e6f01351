"""This module holds the losses that several methods share. Logits are (batch, classes)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.parts.queues import similarities

_EXCLUDED_LOGIT = -1e30
"""This logit gives a probability of 0. Unlike minus infinity, it can be multiplied by 0."""


def entropy(logits: Tensor) -> Tensor:
    """Return the entropy of each sample's prediction, in nats.

    Args:
        logits: (batch, classes).

    >>> import torch
    >>> streamtta.learners.entropy(torch.zeros(1, 2))
    tensor([0.6931])
    """
    return soft_cross_entropy(logits, logits)


def soft_cross_entropy(logits: Tensor, target_logits: Tensor) -> Tensor:
    """Return each sample's cross-entropy against another prediction. Gradients reach both.

    Args:
        logits: (batch, classes).
        target_logits: Logits of the same shape, such as a teacher's.

    >>> import torch
    >>> streamtta.learners.soft_cross_entropy(torch.zeros(1, 2), torch.tensor([[3.0, 0]]))
    tensor([0.6931])
    """
    return -(target_logits.softmax(1) * logits.log_softmax(1)).sum(1)


def symmetric_cross_entropy(logits: Tensor, other: Tensor) -> Tensor:
    """Return each sample's `soft_cross_entropy`, averaged over both directions.

    Args:
        logits: (batch, classes).
        other: Logits of the same shape.

    >>> import torch
    >>> streamtta.learners.symmetric_cross_entropy(torch.zeros(1, 2), torch.tensor([[3.0, 0]]))
    tensor([1.1209])
    """
    return (soft_cross_entropy(logits, other) + soft_cross_entropy(other, logits)) / 2


def diversity(logits: Tensor) -> Tensor:
    """Return minus the entropy of the mean prediction, which is lowest for balanced classes.

    Args:
        logits: (batch, classes).

    >>> import torch
    >>> streamtta.learners.diversity(torch.tensor([[9.0, 0], [0, 9]]))
    tensor(-0.6931)
    """
    mean = logits.softmax(1).mean(0)
    return (mean * (mean + 1e-8).log()).sum()


def mean_where(values: Tensor, chosen: Tensor) -> Tensor:
    """Return the mean of the chosen values, or 0 if none is chosen."""
    return torch.where(chosen, values, 0).sum() / chosen.sum().clamp(min=1)


def instance_contrast(
    features: Tensor, keys: Tensor, queued: Tensor, excluded: Tensor, temperature: float
) -> Tensor:
    """Return the InfoNCE loss of AdaContrast, which is CNG-SFDA's Eq. 15.

    A sample's positive is its own key. Its negatives are the `queued` keys, except those marked in
    `excluded`, which is a mask of (batch, queued). All keys have unit length.
    """
    queries = F.normalize(features) / temperature
    positive = (queries * keys).sum(1)
    # `negatives` is (queued, batch), since that is the product's layout in memory. Adding a large
    # negative number is far quicker than `masked_fill`.
    negatives = similarities(queries, queued).T + excluded.T.contiguous() * _EXCLUDED_LOGIT
    return -torch.cat([positive[None], negatives]).log_softmax(0)[0].mean()
