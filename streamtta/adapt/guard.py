"""The guard tells without labels that a learner has collapsed."""

import copy

import torch
from torch import Tensor

from streamtta.learners.base import Learner
from streamtta.learners.parts.state import Stateful
from streamtta.scenario.schema import Guard


class CollapseGuard(Stateful):
    """Compares the classes that a learner predicts with those that it would predict unadapted.

    Few classes alone prove nothing, since a stream's classes may come in runs.
    """

    def __init__(self, learner: Learner, settings: Guard) -> None:
        super().__init__()
        self._settings = settings
        self._unadapted = [copy.deepcopy(learner)]  # in a list, to stay out of checkpoints
        self.counts = torch.zeros(2, learner.model.classes, device=learner.model.device)
        self.seen = 0

    @torch.no_grad()
    def sees_collapse(self, images: Tensor, logits: Tensor) -> bool:
        both = torch.stack([logits, self._unadapted[0].predict(images).logits])
        self.counts *= (1 - 1 / self._settings.window) ** len(images)
        self.counts.scatter_add_(1, both.argmax(2), torch.ones_like(both[:, :, 0]))
        self.seen += len(images)
        adapted, unadapted = torch.special.entr(self.counts / self.counts.sum(1, True)).sum(1).exp()
        collapsed = (adapted < self._settings.diversity * unadapted) & (
            self.seen >= self._settings.window / 4
        )
        return bool(collapsed | logits.softmax(1).isnan().any())

    def forget(self) -> None:
        self.counts.zero_()
        self.seen = 0
