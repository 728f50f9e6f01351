"""This module finds out whether classes come in runs, and which class the present run has."""

from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.steady.neighbours import Neighbours
from streamtta.learners.steady.recent_rows import RecentRows

RUN_LENGTH = 16
"""In a run of one class, the neighbours among this many previous images give the prior."""
RUN_SHARE = 0.9
"""Those neighbours make up this share of the prior, and the rest is even."""
WEAK_RUN_SHARE = 0.5
"""The test for runs compares `RUN_SHARE` with this share, which fits runs of two or three images.
In such short runs the prior does harm."""
RUN_TEST_LENGTH, RUN_TEST_THRESHOLD = 64, 3
"""Classes are taken to come in runs if `RUN_SHARE` beat `WEAK_RUN_SHARE` by this log-likelihood
ratio, over this many previous images."""


def find_runs(
    neighbours: Neighbours, memory: RecentRows, rows: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the classes' prior if they come in runs, and whether they do, for each image.

    They do if the last few answers predict the next one much better than the average answer for
    that style does. So neither a common class nor a model's bias counts as a run.
    """
    own = rows["probabilities"]
    usual = memory.weighted_sum("probabilities", own, neighbours.weights)
    earlier = neighbours.chosen * (neighbours.ages > 0)
    just_before = earlier * (neighbours.ages <= RUN_LENGTH)
    latest = F.normalize(memory.weighted_sum("probabilities", own, just_before) + usual, p=1)
    # This is how much likelier the image is under the latest classes than under the usual ones.
    ratio = (own * latest / usual.clamp(min=1e-12)).sum(1)
    strong, weak = (1 - share + share * ratio for share in (RUN_SHARE, WEAK_RUN_SHARE))
    rows["run_evidence"] = (strong / weak).log()
    tested = earlier * (neighbours.ages <= RUN_TEST_LENGTH)
    evidence, latest_evidence = (
        memory.weighted_sum("run_evidence", rows["run_evidence"], each)
        for each in (tested, just_before)
    )
    # The second condition notices sooner that the runs have ended.
    in_run = (evidence > RUN_TEST_THRESHOLD) & (latest_evidence > 0)
    return (1 - RUN_SHARE) / latest.shape[1] + RUN_SHARE * latest, in_run
