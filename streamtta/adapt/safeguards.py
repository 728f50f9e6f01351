"""This module holds a plugin to the contract while it runs, on the stream's own images."""

import copy
import time
from collections.abc import Callable
from typing import Literal, TypeVar

import torch
from torch import Tensor

from streamtta.devices import seeded, synchronize
from streamtta.errors import InputError, some
from streamtta.learners.base import Learner
from streamtta.learners.parts.state import Stateful, differing, saved_checksums, unsaved_checksums
from streamtta.models.classifier import Prediction
from streamtta.scenario.schema import Guard

# MERGED budget.py: A compute budget: the stream does not wait for a slow learner (Alfarra et al., ICML 2024).


T = TypeVar("T")


class Budget(Stateful):
    """A batch arrives with every frozen pass. A step that costs k of them misses the next k - 1."""

    def __init__(self, cost: float | Literal["measured"]) -> None:
        super().__init__()
        self._measured = cost == "measured"
        self._frozen_seconds: dict[int, float] = {}
        self.cost = 1.0 if cost == "measured" else cost
        self.backlog = 0.0

    def misses_batch(self) -> bool:
        missed = self.backlog >= 1
        self.backlog -= missed
        return missed

    def charge(self, update: Callable[[], T], learner: Learner, images: Tensor) -> T:
        """Do the update, and add what it cost to the backlog."""
        if self._measured and len(images) not in self._frozen_seconds:
            _warm_up(update, learner)
            self._frozen_seconds[len(images)] = min(_time_pass(learner, images) for _ in range(3))
        start = _now(learner) if self._measured else 0
        result = update()
        if self._measured:
            self.cost = max((_now(learner) - start) / self._frozen_seconds[len(images)], 1)
        self.backlog += self.cost - 1
        return result


def _warm_up(update: Callable[[], object], learner: Learner) -> None:
    """The first update at a batch size is many times slower, so do it once and undo it."""
    state = copy.deepcopy(learner.state_dict())
    with seeded(learner.model.device, 0):
        update()
    learner.load_state_dict(state)


@torch.no_grad()
def _time_pass(learner: Learner, images: Tensor) -> float:
    start = _now(learner)
    learner.model(images)
    return _now(learner) - start


def _now(learner: Learner) -> float:
    synchronize(learner.model.device)
    return time.perf_counter()


# MERGED guard.py: The guard tells without labels that a learner has collapsed.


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


class ContractWatch:
    """Stops a plugin whose `predict` learns, or whose state would not be saved and reset.

    The tests hold the built-in learners to the contract, so those are not watched.
    """

    def __init__(self, learner: Learner) -> None:
        self._learner, self._name = learner, type(learner).__name__
        self._is_plugin = not type(learner).__module__.startswith("streamtta.")
        self._unsaved = unsaved_checksums(learner) if self._is_plugin else {}
        self._calls = 0

    def watched(self, predict: Callable[[], Prediction]) -> Prediction:
        """Call `predict`. A check reads the whole state, so only calls 1, 2, 4, ... get one."""
        if not self._is_plugin:
            return predict()
        self._calls += 1
        try:
            return self._checked(predict) if self._calls.bit_count() == 1 else predict()
        except RuntimeError:
            if not torch.is_grad_enabled():  # A `predict` that learns fails without gradients.
                with torch.enable_grad():
                    self._checked(predict)
            raise

    def check_all_is_saved(self) -> None:
        """Stop if something has changed that a reset or a resume would not restore."""
        if not self._is_plugin:
            return
        if changed := differing(self._unsaved, unsaved_checksums(self._learner)):
            raise InputError(
                f"{self._name} has changed {some(changed)}, which is neither saved nor reset. Keep "
                "what changes in an attribute without a leading `_`, and not in a function or an "
                "iterator; or give its class `state_dict` and `load_state_dict`"
            )

    def _checked(self, predict: Callable[[], Prediction]) -> Prediction:
        before = saved_checksums(self._learner)
        prediction = predict()
        if changed := differing(before, saved_checksums(self._learner)):
            raise InputError(
                f"the `predict` of {self._name} changed {some(changed, 3)}, so it would learn from "
                "probes, and from batches that a budget withholds. `predict` must change nothing, "
                'nor use the mode "train"; learn in `adapt`'
            )
        self.check_all_is_saved()
        return prediction
