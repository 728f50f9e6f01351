"""TDA's answers for a batch equal those of a slow reference that takes one image at a time."""

import math
from functools import cache, partial

import pytest
import torch
from learners.plain import entropy
from torch import nn

import streamtta
from streamtta import Batch, InputError
from streamtta.learners import Tda
from streamtta.learners.contract import random_batch, tiny_network
from streamtta.models.classifier import Classifier
from streamtta.vision.preprocessing import Preprocessing


class OneByOne:
    def __init__(self):
        self.sure, self.unsure = [], []

    def kept(self, seen, shots):
        seen = sorted(seen, key=lambda entry: entropy(entry[0]).item())
        return [e for n in range(4) for e in [e for e in seen if e[0].argmax() == n][:shots]]

    def answer(self, logits, feature):
        p, logits = logits.softmax(0), logits.clone()
        self.sure = self.kept([*self.sure, (p, feature)], 3)
        if 0.2 < entropy(p) / math.log2(4) < 0.5:
            self.unsure = self.kept([*self.unsure, (p, feature)], 2)
        for q, key in self.sure:
            logits[q.argmax()] += 2 * math.exp(-5 * (1 - feature @ key))
        for q, key in self.unsure:
            logits[q > 0.03] -= 0.117 * math.exp(-(1 - feature @ key))
        return logits


def learner():
    network = tiny_network("zero-shot")
    network[1] = nn.BatchNorm1d(16, momentum=1)  # so that every class is predicted
    network(random_batch(0, (16, 16), 64).images / 255)
    network[-1].weight.data *= 3
    return Tda(Classifier(network, Preprocessing(), (16, 16)), Tda.Options())


def test_whole_batches_are_answered_as_if_their_images_came_one_by_one():
    ours, reference = learner(), OneByOne()
    for step, count in enumerate([1, 20, 7, 20, 1]):
        images = random_batch(step, (16, 16), count).images
        current = cache(partial(ours.predict, images))
        plain = ours.model(images)
        expected = torch.stack(list(map(reference.answer, plain.logits, plain.features)))
        torch.testing.assert_close(current().logits, expected)
        ours.adapt(Batch(images, torch.arange(count)), current)
    assert len(reference.sure) == 12  # The cache is full, so it has evicted samples.
    assert len(reference.unsure) >= 6


def test_a_model_that_is_not_zero_shot_is_refused_before_any_run(scenario, tmp_path):
    with pytest.raises(InputError, match=r"tda cannot run .* give a CLIP or SigLIP model"):
        streamtta.run(scenario | {"learners": ["source", "tda"]}, "out")
    assert not list(tmp_path.glob("out/*/seed-*"))
