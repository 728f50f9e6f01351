"""CNG-SFDA warms up, weighs its losses and mixes its samples as its paper says."""

import copy
from math import exp

import pytest
import torch
from helpers import CLASSES, random_images, tiny_classifier

from streamtta import Batch
from streamtta.learners.cng_sfda import LOSSES, CngOptions, CngSfda, PseudoLabels


def learner_with(**options):
    return CngSfda(tiny_classifier(), CngOptions(**options))


def step(learner, size=8, seed=0):
    return learner.adapt(Batch(random_images(size, seed), torch.arange(size)), current=None)


def is_finite(learner):
    return all(parameter.isfinite().all() for parameter in learner.parameters())


def test_voting_starts_at_exactly_1024_entries():
    learner = learner_with()
    assert [step(learner, size)["voting"] for size in (1023, 1, 1, 1)] == [False, False, True, True]
    assert (learner.votes.capacity, learner.keys.capacity) == (16384, 16384)


def test_during_warm_up_all_is_clean_and_there_is_no_prototype_loss():
    learner = learner_with(warmup=8)
    warm, voting = step(learner), step(learner, seed=8)
    assert (warm["clean_share"], warm["loss_prototype"]) == (1, 0)
    assert voting["loss_prototype"] > 0


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_can_be_switched_off_and_trains_on_its_own(name):
    learner = learner_with(
        warmup=8,
        weight_decay=0,
        key_neighbours=1,
        clean_probability="none",
        **{f"{other}_weight": 0 for other in LOSSES if other != name},
    )
    step(learner)
    before = copy.deepcopy(learner.model)
    logged = step(learner, seed=8)
    assert [other for other in LOSSES if logged[f"loss_{other}"] != 0] == [name]
    assert not torch.equal(next(before.parameters()), next(learner.model.parameters()))


def test_a_batch_of_one_and_a_batch_with_no_clean_sample_stay_finite():
    learner = learner_with(warmup=8, clean_probability="paper", clean_threshold=1)
    step(learner, 32)
    logged = step(learner, seed=50)
    assert (logged["clean_share"], logged["loss_clean"]) == (0, 0)
    step(learner, 1)
    assert is_finite(learner)


def test_the_teacher_follows_with_its_momentum():
    learner = learner_with(lr=0.1)
    start = next(learner.teacher.parameters()).clone()
    step(learner)
    expected = 0.999 * start + 0.001 * next(learner.model.parameters())
    torch.testing.assert_close(next(learner.teacher.parameters()), expected, atol=1e-7, rtol=0)


def test_mix_up_pairs_images_labels_and_cleanliness_alike():
    learner, views = learner_with(), torch.rand(5, 3, 12, 12)
    labels, clean_probability = torch.randint(CLASSES, (5,)), torch.rand(5)
    torch.manual_seed(1)
    loss = learner._compactness(views, PseudoLabels(labels, clean_probability), weighted=True)

    torch.manual_seed(1)
    ratio, partners = torch.distributions.Beta(1.0, 1.0).sample().item(), torch.randperm(5)
    logs = learner.model(ratio * views + (1 - ratio) * views[partners], "train").logits.log_softmax(
        1
    )
    terms = [
        exp(ratio * clean_probability[i] + (1 - ratio) * clean_probability[j])
        * -(ratio * logs[i, labels[i]] + (1 - ratio) * logs[i, labels[j]])
        for i, j in enumerate(partners)
    ]
    torch.testing.assert_close(loss, sum(terms) / 5, atol=1e-4, rtol=1e-4)
