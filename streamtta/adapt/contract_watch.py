"""This module holds a plugin to the contract while it runs, on the stream's own images."""

from collections.abc import Callable

import torch

from streamtta.errors import InputError, some
from streamtta.learners.base import Learner
from streamtta.learners.parts.state import differing, saved_checksums, unsaved_checksums
from streamtta.models.classifier import Prediction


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
