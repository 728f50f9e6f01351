"""The rules decide when a learner answers, learns, waits and is reset.

`Adapter` and the simulator each hold one `RuledLearner`, which is why they answer alike.
"""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from streamtta.adapt.answer import NO_ANSWER, Answer
from streamtta.adapt.safeguards import Budget, CollapseGuard, ContractWatch
from streamtta.adapt.statistics import (
    CHUNK,
    Statistics,
    few_classes_prevail,
    fixed_statistics,
    measure_statistics,
    recent_statistics,
)
from streamtta.devices import seeded
from streamtta.learners.base import Batch, Learner
from streamtta.learners.parts.state import Stateful
from streamtta.models.classifier import Prediction
from streamtta.scenario.schema import Guard, Rules

SMALL_BATCH = 8
"""Fewer images than this are too few for batch statistics, or to learn from."""
RECENT_IMAGES = 256
RECENT_BYTES = 64 << 20


class RuledLearner(Stateful):
    """A learner with its rules. Its state dict holds all that changes.

    Args:
        learner: The learner, after it has studied any source data.
        rules: The rules.
        resets: Whether to keep a copy of the learner's first state, which a reset needs.
        exports: Whether to keep the recent images, from which an export takes its statistics.
        live: Whether to gather small batches unasked. In a run, the batch size is literal.
    """

    def __init__(
        self, learner: Learner, rules: Rules, resets: bool, exports: bool, live: bool = False
    ) -> None:
        super().__init__()
        self.learner = learner
        self.guard = CollapseGuard(learner, rules.guard) if isinstance(rules.guard, Guard) else None
        self.budget = Budget(rules.budget) if rules.budget else None
        self._rules, self._exports, self._watch = rules, exports, ContractWatch(learner)
        gathers = live and not learner.takes_single_images
        self._gathers_below = min(SMALL_BATCH, rules.batch_size) if gathers else 0
        self._initial = copy.deepcopy(learner.state_dict()) if resets else {}
        self.steps = 0
        self.samples = 0
        self.updates = 0
        """The batches offered to the learner. When it gathers, they are fewer than the steps."""
        self.last_size = self.largest_size = 0
        self.recent: list[Tensor] = []
        self.recent_count = 0
        self.waiting: list[list[Tensor]] = []
        """The gathered images and ids that do not fill a batch yet."""
        self.statistics: Statistics = {}
        """These answer gathered images, and go into an export."""
        self.statistics_are_stale = True
        self.statistics_are_skewed = False

    @property
    def initial(self) -> dict[str, object]:
        """The learner's state before its first step."""
        return self._initial

    @property
    def rules(self) -> Rules:
        return self._rules

    @torch.no_grad()
    def predict(self, images: Tensor) -> Answer:
        if not self._rules.gather and len(images) >= self._gathers_below:
            return self._predict_as_a_batch(images)
        self._refresh_statistics()

        def with_fixed_statistics() -> Prediction:
            with fixed_statistics(self.learner, self.statistics):
                return self.learner.predict(images)

        return _answer(self._watch.watched(with_fixed_statistics))

    def step(self, batch: Batch) -> Answer:
        size = len(batch.ids)
        # One short batch after a full one is how a segment or a data loader ends.
        is_last = self.last_size == self.largest_size >= self._gathers_below
        if self._rules.gather or (size < self._gathers_below and not is_last):
            answer = self._gathering_step(batch)
        else:
            answer = self._update(batch)
            self.statistics_are_stale = True
        if self._exports:
            self._remember(batch.images)
        self.last_size, self.largest_size = size, max(size, self.largest_size)
        self.steps += 1
        self.samples += size
        return answer

    def skip(self) -> Answer:
        """Count a step that has no images, so that `reset_every` keeps its rhythm."""
        return replace(NO_ANSWER, reset=not self._rules.gather and self._count_update())

    def reset(self) -> None:
        self._reset_learner()
        self.waiting, self.statistics, self.statistics_are_stale = [], {}, False

    def get_extra_state(self) -> dict[str, Any]:
        self._watch.check_all_is_saved()
        return super().get_extra_state()

    def state_without_images(self) -> dict[str, Any]:
        """Return the state dict, with the recent images' statistics in place of the images."""
        self.prepare_export()
        state = self.state_dict()
        state["_extra_state"] |= {"recent": [], "recent_count": 0, "waiting": []}
        return state

    def prepare_export(self) -> None:
        """Bring `statistics` and `statistics_are_skewed` up to date."""
        self._refresh_statistics()
        if self._rules.gather or not self.statistics:
            self.statistics_are_skewed = False
        elif self.recent_count >= min(self.samples, CHUNK):
            with seeded(self.learner.model.device, 0):
                images = torch.cat(self.recent)[-CHUNK:]
                skewed = few_classes_prevail(self.learner, self.statistics, images)
            self.statistics_are_skewed = skewed

    def _refresh_statistics(self) -> None:
        """Measure them on the recent images. After a restart, the saved ones serve meanwhile."""
        enough = self.recent_count >= min(self.samples, CHUNK) or not self.statistics
        if self.statistics_are_stale and self.recent and enough and not self._rules.gather:
            with seeded(self.learner.model.device, 0):  # The step's own draws stay as they are.
                images = torch.cat(self.recent)[-RECENT_IMAGES:]
                self.statistics = recent_statistics(self.learner, images)
            self.statistics_are_stale = False

    def _gathering_step(self, batch: Batch) -> Answer:
        answer = self.predict(batch.images)
        self.statistics_are_stale = False  # They hold until the gathered batch is full.
        for full in self._full_batches(batch):
            update = self._update(full)
            self.statistics = measure_statistics(self.learner, [full.images])
            if self._rules.score == "after":
                answer = self.predict(batch.images)
            events = {
                name: getattr(answer, name) or getattr(update, name)
                for name in ("adapted", "reset", "alarm")
            }
            answer = replace(answer, diagnostics=update.diagnostics, **events)
        return answer

    def _update(self, batch: Batch) -> Answer:
        """Apply the rules in their order: the periodic reset, the budget, learning, the guard."""
        reset = self._count_update()
        if not self.budget:
            answer = self._learn(batch)
        elif self.budget.misses_batch():
            return replace(self._predict_as_a_batch(batch.images), reset=reset)
        else:
            answer = self.budget.charge(lambda: self._learn(batch), self.learner, batch.images)
            answer = replace(answer, diagnostics={**answer.diagnostics, "cost": self.budget.cost})
        if alarm := bool(self.guard and self.guard.sees_collapse(batch.images, answer.logits)):
            self._reset_learner()
        return replace(answer, reset=reset, alarm=alarm)

    def _learn(self, batch: Batch) -> Answer:
        current = cache(lambda: self._watch.watched(lambda: self.learner.predict(batch.images)))
        before = _answer(current()) if self._rules.score == "before" else None
        diagnostics = {
            # It is copied, since the learner may go on to change its tensor in place.
            name: value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)
            for name, value in (self.learner.adapt(batch, current) or {}).items()
        }
        needs_answer = self._rules.score == "after" or self.guard
        answer = before or (self._predict_as_a_batch(batch.images) if needs_answer else NO_ANSWER)
        return replace(answer, adapted=True, diagnostics=diagnostics)

    @torch.no_grad()
    def _predict_as_a_batch(self, images: Tensor) -> Answer:
        return _answer(self._watch.watched(lambda: self.learner.predict(images)))

    def _count_update(self) -> bool:
        """Reset the learner if `reset_every` says so, and tell whether it did."""
        period = self._rules.reset_every
        if due := bool(period and self.updates and self.updates % period == 0):
            self._reset_learner()
        self.updates += 1
        return due

    def _reset_learner(self) -> None:
        self._watch.check_all_is_saved()
        self.learner.load_state_dict(self._initial)
        if self.guard:
            self.guard.forget()

    def _remember(self, images: Tensor) -> None:
        limit = min(RECENT_IMAGES, max(RECENT_BYTES // images[0].numel(), CHUNK))
        self.recent.append(images[-limit:].clone())  # A view would keep its whole batch alive.
        self.recent_count += len(self.recent[-1])
        while self.recent_count - len(self.recent[0]) >= limit:
            self.recent_count -= len(self.recent.pop(0))

    def _full_batches(self, batch: Batch) -> Iterator[Batch]:
        size = self._rules.gather or self._rules.batch_size
        self.waiting.append([batch.images, batch.ids])
        while sum(ids.shape[0] for _, ids in self.waiting) >= size:
            images, ids = map(torch.cat, zip(*self.waiting, strict=True))
            self.waiting = [[images[size:].clone(), ids[size:].clone()]]
            yield Batch(images[:size].contiguous(memory_format=torch.channels_last), ids[:size])


def _answer(seen: Prediction) -> Answer:
    return Answer(seen.logits.detach().clone(), seen.features.detach())
