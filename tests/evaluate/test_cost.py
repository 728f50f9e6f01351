"""A run is charged for its learner's own work."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from streamtta import Prediction
from streamtta.evaluate.cost import Meter
from streamtta.evaluate.loading import load_tasks


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)

    def forward(self, images):
        features = self.encoder(images)
        return Prediction(self.head(features), features)


@pytest.mark.parametrize("used", [["features"], ["logits"], ["features", "logits"]])
def test_a_loss_on_features_or_logits_is_one_backward_pass(used):
    meter, model = Meter(), Model()
    meter.watch(model)
    with meter.counting(8):
        seen = model(torch.ones(8, 3))
        sum(getattr(seen, name).sum() for name in used).backward()
    assert (meter.counts["forward"], meter.counts["backward"]) == (8, 8)


class Loader:
    """It cannot load task 13."""

    def cache_for(self, data, seed):
        return None

    def load(self, segment, picks, cache, renderer):
        if picks == 13:
            raise OSError("unreadable")
        return SimpleNamespace(images=np.zeros((1, 2, 2, 3), np.uint8))


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_taking_turns_nothing_is_loaded_while_a_learner_works(workers):
    segment, loader, played = SimpleNamespace(data=None, seed=0), Loader(), []
    tasks = [SimpleNamespace(segment=segment, picks=lambda n=n: n) for n in range(20)]
    threads = set(threading.enumerate())

    def play():
        for task, _, _ in load_tasks(tasks, loader, torch.device("cpu"), workers, take_turns=True):
            assert set(threading.enumerate()) <= threads
            played.append(task.picks())

    with pytest.raises(OSError, match="unreadable"):
        play()
    assert played == list(range(13))
