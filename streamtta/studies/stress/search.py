"""`--search`: the mildest level of a stress at which a learner loses to the source.

Bisection on the ladder finds a suspect. It is a break only if it also loses clearly on a seed that
had no part in choosing it, so looking at many levels does not turn noise into a break.
"""

import logging
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeVar

from streamtta.results.metrics.intervals import Gain, Verdict, judge
from streamtta.results.metrics.stress import ALPHA
from streamtta.studies.stress.base import Stress
from streamtta.studies.stress.trials import Forecast, Runner, Trial, together

log = logging.getLogger(__name__)

T = TypeVar("T")
Steps = Generator[Trial, None, T]
"""It yields each trial that it needs, and goes on when that has been run."""

_SUSPICION = 0.3
"""A loss is worth a closer look if an interval that misses with this chance lies below 0."""
_LONGEST = 16
"""A horizon is lengthened to at most so many times that at which the losses start."""


@dataclass(frozen=True)
class Break:
    learner: str
    stress: Stress
    level: int
    verdict: Verdict
    """On the fresh seed. `unclear` if it seemed to lose there too, and it is then no break."""
    fresh: Trial
    """The one that gave the verdict."""
    replay: Trial | None
    """One that the learner loses as a whole. None if early gains still outweigh the late losses."""


def trial_at(stress: Stress, level: int) -> Trial:
    return Trial(stress, stress.played(level), stress.material.subject.scenario.seeds)


def find_breaks(runner: Runner, pairs: list[tuple[Stress, str]], forecast: Forecast) -> list[Break]:
    """The searches go side by side, a trial of each to a round."""
    going = {pair: _Search(runner, *pair).steps() for pair in pairs}
    found: dict[tuple[Stress, str], Break | None] = {}
    while going:
        wanted = []
        for pair, steps in list(going.items()):
            try:
                wanted.append((next(steps), pair[1]))
            except StopIteration as end:
                found[pair] = end.value
                del going[pair]
        if todo := runner.plan(together(wanted)):
            log.info(f"This round's {forecast.worded(todo)}")
            runner.run(todo)
    return [each for pair in pairs if (each := found[pair])]


class _Search:
    def __init__(self, runner: Runner, stress: Stress, learner: str) -> None:
        self._runner, self._stress, self._learner = runner, stress, learner
        rules = stress.material.subject.rules[learner]
        self._ladder = [level for level in stress.ladder if not stress.exemption(rules, level)]

    def steps(self) -> Steps[Break | None]:
        last, levels = len(self._ladder) - 1, self._stress.levels
        known = [rung for rung, level in enumerate(self._ladder) if level in levels]
        if (first := (yield from _mildest(self._is_suspect, [*known, last], -1))) is None:
            return None
        # The mildest suspect may lose too little to show it, where a harsher level would.
        tries = [first, min(first + 1, last), last]
        if (rung := (yield from _mildest(self._is_confirmed, tries, first - 1))) is None:
            return (yield from self._doubt(last))
        level, trial = self._ladder[rung], self._fresh(rung)
        gain = yield from self._gain(trial, self._stress.graded(level))
        assert gain is not None
        replay = yield from self._lost_as_a_whole(trial, gain)
        return Break(self._learner, self._stress, level, judge(gain, ALPHA), trial, replay)

    def _doubt(self, rung: int) -> Steps[Break | None]:
        """Silence about a loss that two seeds hint at would be read as safety."""
        level, trial = self._ladder[rung], self._fresh(rung)
        gain = yield from self._gain(trial, self._stress.graded(level))
        if gain is None or not _hurts(gain, _SUSPICION):
            return None
        return Break(self._learner, self._stress, level, judge(gain, ALPHA), trial, None)

    def _is_suspect(self, rung: int) -> Steps[bool]:
        level = self._ladder[rung]
        gain = yield from self._gain(trial_at(self._stress, level), self._stress.graded(level))
        return _hurts(gain, _SUSPICION)

    def _is_confirmed(self, rung: int) -> Steps[bool]:
        gain = yield from self._gain(self._fresh(rung), self._stress.graded(self._ladder[rung]))
        return _hurts(gain, ALPHA)

    def _fresh(self, rung: int) -> Trial:
        """With a new seed and more samples: most at the harshest level, which is the last word."""
        level, used = self._ladder[rung], self._stress.material.subject.scenario.seeds
        seed = next(seed for seed in count() if seed not in used)
        scale = 4 if level == self._ladder[-1] else 2
        return Trial(self._stress, level, (seed,), 1 if self._stress.graded(level) else scale)

    def _lost_as_a_whole(self, trial: Trial, late: Gain) -> Steps[Trial | None]:
        """Only a horizon is graded on its end, and it may have to go on for the losses to tell."""
        longest = _LONGEST * trial.level
        while whole := (yield from self._gain(trial, None)):
            if judge(whole).verdict == "hurts":
                return trial
            owed = max(whole.value + whole.margin(), 0) / -late.value
            longer = trial.level * (2 + int(1.5 * owed))
            if longer > longest or not self._stress.graded(longer):
                break
            trial = replace(trial, level=longer)
        return None

    def _gain(self, trial: Trial, positions: range | None) -> Steps[Gain | None]:
        if not self._runner.has_planned(trial, self._learner):
            yield trial
        return self._runner.gain(trial, self._learner, positions)


def _mildest(loses: Callable[[int], Steps[bool]], tries: list[int], safe: int) -> Steps[int | None]:
    """The first of `tries` that loses, moved by bisection towards the last that did not."""
    for lost in tries:
        if (yield from loses(lost)):
            break
        safe = lost
    else:
        return None
    while lost - safe > 1:
        middle = (safe + lost) // 2
        safe, lost = (safe, middle) if (yield from loses(middle)) else (middle, lost)
    return lost


def _hurts(gain: Gain | None, alpha: float) -> bool:
    return gain is not None and judge(gain, alpha).verdict == "hurts"
