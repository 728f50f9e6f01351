"""`steady`'s committee favours the right member, and its BatchNorm hooks are exact."""

import pytest
import torch
from torch import nn

from streamtta import Prediction
from streamtta.learners.steady import (
    Committee,
    blend_instance_statistics,
    hook_batch_norms,
    track_statistics,
)

BALANCED, ONE_CLASS = torch.arange(64) % 4, torch.zeros(64, dtype=torch.long)


def member(classes, alignment, length=1):
    """Return a prediction whose alignments alternate 0.1 above and below `alignment`."""
    leads = alignment + 0.1 * (-1) ** torch.arange(64)
    logits = nn.functional.one_hot(classes, 4) * leads[:, None] * 4 / 3
    return Prediction(length * logits, length * torch.ones(64, 1))


def answers(*passes):
    committee = Committee((0, 0), 4, caution=2, device=torch.device("cpu"))
    for _ in range(20):
        logits, committee.record = committee.vote(passes)
    return logits.argmax(1).tolist()


def test_a_balanced_rival_wins_by_a_small_lead():
    assert answers(member(ONE_CLASS, 1), member(BALANCED, 1.05)) == BALANCED.tolist()


@pytest.mark.parametrize(("alignment", "winner"), [(1.15, 0), (1.25, 1)])
def test_a_rival_that_sees_one_class_must_lead_by_two_standard_deviations(alignment, winner):
    assert answers(member(ONE_CLASS, 1), member(ONE_CLASS + 1, alignment)) == [winner] * 64


def test_confidence_from_longer_features_wins_nothing():
    assert answers(member(BALANCED, 1), member(3 - BALANCED, 0.9, length=5)) == BALANCED.tolist()


def test_images_that_come_singly_drift_to_the_statistics_of_their_batch():
    images = torch.randn(8, 3, 4, 4) + torch.arange(8).view(8, 1, 1, 1)
    (layer,) = hook_batch_norms(nn.BatchNorm2d(3).eval())
    for count, image in enumerate(images.split(1), 1):
        with track_statistics([layer], 1 / count):
            layer(image)
    layer(images + 9)  # Outside `track_statistics`, nothing moves.
    variance, mean = torch.var_mean(images, (0, 2, 3), correction=0)
    torch.testing.assert_close((layer.running_mean, layer.running_var), (mean, variance))


@pytest.mark.parametrize("shape", [(5, 3, 8), (5, 3, 4, 4)])
def test_a_blend_of_only_the_images_own_statistics_is_instance_normalisation(shape):
    images, kind = 3 * torch.randn(shape) + 2, {3: nn.BatchNorm1d, 4: nn.BatchNorm2d}[len(shape)]
    (layer,) = hook_batch_norms(kind(3).eval())
    layer.running_mean += 1
    layer.running_var *= 4
    with blend_instance_statistics([layer], 1):
        torch.testing.assert_close(layer(images), nn.functional.instance_norm(images))
