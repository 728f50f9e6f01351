"""What a stress test finds: a learner's gain over the source, condition by condition."""

from typing import NamedTuple

import numpy as np

from streamtta.results.metrics.comparison import Comparison
from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.intervals import Design, Gain, Verdict
from streamtta.store.folder import Run, graded

ALPHA = 0.01
"""With some 20 conditions, 95% intervals would too often find harm in a harmless learner."""


class Outcome(NamedTuple):
    learner: str
    stress: str
    level: int
    condition: str
    """The stress and its level, in words."""
    verdict: Verdict


class Skip(NamedTuple):
    learner: str
    stress: str
    reason: str
    failed: bool = False


def in_order(outcomes: list[Outcome]) -> list[Outcome]:
    """Those of one stress together, though they come from several cases."""
    stresses = list(dict.fromkeys(each.stress for each in outcomes))
    return sorted(outcomes, key=lambda each: stresses.index(each.stress))


def gain_over(ours: list[Run], theirs: list[Run], positions: range | None) -> Gain | None:
    """Both have a run for each seed. None if no sample at `positions` has a label."""
    learner, source = Group("learner", ours), Group("source", theirs)
    comparison = Comparison([learner, source])
    if not (seeds := comparison.shared_seeds(learner, source)):
        return None
    wrong = comparison.wrong
    saved = np.concatenate([wrong[source][n].astype(np.int8) - wrong[learner][n] for n in seeds])
    rows = np.arange(len(saved))
    if positions:
        at = np.concatenate([graded(comparison.runs[n], ["position"])["position"] for n in seeds])
        rows = rows[(at >= positions.start) & (at < positions.stop)]
    return Design(comparison.samples_of(seeds).take(rows)).gain(saved[rows]) if len(rows) else None
