"""A run is charged for its learner's own work."""

import pytest
import torch

from streamtta import Prediction
from streamtta.evaluate.cost import CostMeter


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)

    def forward(self, images):
        features = self.encoder(images)
        return Prediction(self.head(features), features)


@pytest.mark.parametrize("used", [["features"], ["logits"], ["features", "logits"]])
def test_a_loss_on_features_or_logits_is_one_backward_pass(used):
    meter, model = CostMeter(), Model()
    meter.attach(model)
    with meter.counting(8):
        seen = model(torch.ones(8, 3))
        sum(getattr(seen, name).sum() for name in used).backward()
    assert (meter.counts["forward"], meter.counts["backward"]) == (8, 8)
