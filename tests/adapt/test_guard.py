"""A run records a learner's collapse, the guard resets it, and an `Adapter` recovers from it."""

import pytest
import torch
from helpers import random_images, rows
from torch import nn

import streamtta


@streamtta.register_learner("rotting")
class Rotting(streamtta.Learner):
    """From its third step on, this learner adds `poison` to the first class."""

    class Options(streamtta.LearnerOptions):
        poison: str

    def __init__(self, model, options):
        super().__init__(model, options)
        self.steps = 0

    def predict(self, images):
        seen = self.model(images, "batch")
        seen.logits[:, 0] += float(self.options.poison) if self.steps >= 2 else 0
        return seen

    def adapt(self, batch, current):
        self.steps += 1
        return {}


def test_non_finite_outputs_are_recorded_and_graded_as_errors(scenario):
    results = streamtta.run(scenario | {"learners": [{"method": "rotting", "poison": "nan"}]})
    assert results.steps()["nonfinite"].to_pylist() == [0, 0, 8, 8, 8, 8, 8, 8, 1]
    assert set(results.predictions()["prediction"].to_pylist()[16:]) == {-1}
    assert results.domains()["error_rate"][1].as_py() == 1


@pytest.mark.parametrize("poison", ["nan", "100"])
def test_the_guard_resets_a_learner_that_collapses(scenario, poison):
    learner = {"method": "rotting", "poison": poison, "guard": {"window": 4}}
    steps = streamtta.run(scenario | {"learners": [learner]}).steps()
    assert [step for step, alarm in rows(steps, "step", "alarm") if alarm][:2] == [2, 5]


def test_a_stream_of_one_class_is_no_collapse(scenario):
    network = nn.Sequential(nn.Flatten(), nn.Linear(432, 4))
    network[1].bias.data = 100 * torch.eye(4)[1]
    results = streamtta.run(scenario | {"guard": {"window": 4}}, model=network)
    assert set(results.predictions()["prediction"].to_pylist()) == {1}
    assert not any(results.steps()["alarm"].to_pylist())


def test_an_adapter_recovers_from_non_finite_outputs_unasked(world):
    adapter = streamtta.Adapter(world / "model.pt", {"method": "rotting", "poison": "nan"})
    answers = [adapter.step(random_images(8)) for _ in range(6)]
    assert [answer.alarm for answer in answers] == [False, False, True] * 2
    assert all(torch.equal(answer.logits, answers[0].logits) for answer in answers)


@pytest.mark.parametrize("size", [1, 8])
def test_an_adapter_whose_weights_overflow_still_answers_every_image(world, size):
    learner = {"method": "tent", "lr": 1e38, "momentum": 0, "batch_size": 8}
    adapter, images = streamtta.Adapter(world / "model.pt", learner), random_images(40)
    answers = [
        call(part) for part in images.split(size) for call in (adapter.step, adapter.predict)
    ]
    assert any(answer.alarm for answer in answers)
    assert all(answer.classes.min() >= 0 for answer in answers)
