"""`check` estimates the memory of every learner."""

import re

import pytest
from helpers import write
from learners.needs import scenario_for
from torch import nn

from streamtta import InputError, check

NEEDS_VALUES = """
import torch, streamtta

@streamtta.register_learner("needs-values")
class NeedsValues(streamtta.Learner):
    def __init__(self, model, options):
        super().__init__(model, options)
        rows = int(torch.tensor(5_000_000, device=model.device))
        self.bank = torch.zeros(rows, device=model.device)

    def predict(self, images):
        return self.model(images)
"""


@pytest.mark.parametrize("method", ["t3a", "tda", "foa", "dpcore"])
def test_a_learner_that_runs_the_model_as_it_is_built_has_an_estimate(scenario, capsys, method):
    check(scenario_for({"method": method}, scenario))
    assert re.search(rf"Memory: about 0\.0\d GB .*; {method} needs", capsys.readouterr().out)


def test_a_learner_that_cannot_be_built_without_values_has_an_estimate(scenario, capsys):
    check(scenario | {"learners": "needs-values"}, plugins=[write("plugin.py", NEEDS_VALUES)])
    assert "Memory: about 0.02 GB" in capsys.readouterr().out


def test_such_a_learners_absurd_state_is_refused_before_it_is_allocated(scenario):
    wide = nn.Sequential(nn.Flatten(), nn.Linear(432, 8192), nn.Linear(8192, 1000))
    scenario |= {"model": {"normalize": "none"}, "learners": {"method": "t3a", "supports": 100_000}}
    with pytest.raises(InputError, match=r"its state alone would take 3,27[78] GB"):
        check(scenario, model=wide)
