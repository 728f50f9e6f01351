"""This module scores each member of `steady`, in log-odds against the frozen model.

Matrices of scores and of measures have a row for each image and a column for each member. The
frozen model is the first member.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.steady.finite import centre_logits, is_masked
from streamtta.learners.steady.neighbours import Neighbours
from streamtta.learners.steady.recent_rows import RecentRows
from streamtta.models.classifier import Prediction

# These turn each signal into log-odds. docs/steady.md says how they were chosen.
ALIGNMENT_WEIGHT = 10
PEAK_WEIGHT = 30
CONFIDENCE_WEIGHT = 75
DIVERSITY_WEIGHT = 8
MAX_CONFIDENCE_GAIN = 0.1
"""Confidence counts only this far, since a shift can make the frozen model sure and wrong."""
OWN_ALIGNMENT_SHARE = 0.25
"""This share of an image's alignment is its own, and the rest is its neighbours'."""
MARGIN, NOISE_MARGIN = 2.25, 25
"""With n neighbours, a member must lead by `caution` times (MARGIN + NOISE_MARGIN / sqrt(n))."""
FEW_CLASS_MARGIN = 12
"""With c classes, the margin also has this divided by (c - 1)². See `few_class_margin`."""

LABEL_WEIGHT = 2.5
"""Each label that a member got right adds this to its log-odds."""
MAX_LABEL_LEAD = 12
"""Labels come late, so they raise a member only this far above the frozen model. Clear
signals of harm in the latest images can then still overrule them."""


def measure_fit(passes: Sequence[Prediction]) -> dict[str, Tensor]:
    """Return each member's class for each image, and three measures of how well the image fits it.

    The *lead* is the top logit minus the mean logit. The *alignment* is the lead divided by the
    length of the features, and the *peak* is the lead divided by the logits' standard deviation.
    Unlike the confidence, neither changes if a shift merely scales the features.
    """
    logits = torch.stack([output.logits for output in passes], 1)
    lengths = torch.stack([output.features.norm(dim=1) for output in passes], 1)
    # An image that is normalised by itself alone can lose all its features. The floor keeps its
    # alignment from outweighing those of all other images.
    lengths = lengths.maximum(0.01 * lengths[:, :1])
    centred = centre_logits(logits, is_masked(logits[:, :1]))
    leads = centred.amax(2)
    return {
        "classes": logits.argmax(2),
        "confidences": logits.softmax(2).amax(2),
        "alignments": leads / lengths.clamp(min=1e-12),
        "peaks": leads / centred.std(2, correction=0).clamp(min=1e-12),
    }


def score_by_signals(
    neighbours: Neighbours,
    memory: RecentRows,
    rows: dict[str, Tensor],
    prospect: Tensor,
    caution: float,
) -> Tensor:
    """Return the log-odds that each member gets without labels."""
    weights = neighbours.weights
    confidence, alignment, peak = (
        memory.weighted_sum(name, rows[name], weights)
        for name in ("confidences", "alignments", "peaks")
    )
    alignment = alignment.lerp(rows["alignments"], OWN_ALIGNMENT_SHARE)
    fit = ALIGNMENT_WEIGHT * _gain(_log(alignment)) + PEAK_WEIGHT * _gain(_log(peak))
    # Confidence speaks for or against all adapted members alike. It cannot rank them, since new
    # statistics in the last layers change the scale of the logits.
    confidence_gain = _gain(confidence).clamp(-MAX_CONFIDENCE_GAIN, MAX_CONFIDENCE_GAIN).mean(1)
    # Neighbours of one class, such as the frames of one clip, cannot speak for adapting.
    classes = memory.followed_by("classes", rows["classes"])[:, 1]
    count = memory["probabilities"].shape[1]
    diversity = (1 - neighbours.chance_of_same_class(classes, count)) / (1 - 1 / max(count, 2))
    # The squares of the weights sum to 1 / n, for n equal neighbours.
    evidence = memory.weighted_sum("worth", rows["worth"], weights) / weights.square().sum(1)
    margin = caution * (MARGIN + NOISE_MARGIN / evidence.sqrt() + few_class_margin(count))
    shared = (
        prospect + CONFIDENCE_WEIGHT * confidence_gain + DIVERSITY_WEIGHT * (diversity + 0.01).log()
    )
    return F.pad(fit + (shared - margin)[:, None], (1, 0))


def score_by_labels(
    neighbours: Neighbours, labelled: RecentRows, classes: int, caution: float
) -> Tensor:
    """Return the log-odds that each member gets for its answers to the labelled neighbours."""
    # With few classes the margin is large, so labels may raise a member by that much more.
    max_lead = MAX_LABEL_LEAD + caution * few_class_margin(classes)
    scores = LABEL_WEIGHT * _gain(neighbours.labelled @ labelled["correct"])
    excess = (scores.amax(1, keepdim=True) - max_lead).clamp(min=0)
    return F.pad(scores - excess, (1, 0))


def few_class_margin(classes: int) -> float:
    """Return the extra margin for a model with few classes.

    A model of two classes may give mostly one answer because a shift misleads it, or because that
    class really is far more common. The signals cannot tell which. Adapting evens out the answers,
    which does great harm in the second case.
    """
    return FEW_CLASS_MARGIN / max(classes - 1, 1) ** 2


def _gain(values: Tensor) -> Tensor:
    """Return each adapted member's value minus that of the frozen model."""
    return values[:, 1:] - values[:, :1]


def _log(values: Tensor) -> Tensor:
    return values.clamp(min=1e-12).log()
