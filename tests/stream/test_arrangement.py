from collections import Counter
from itertools import groupby

import numpy as np
import pytest

from streamtta.stream import arrangement


def test_apportion_gives_what_is_left_over_to_the_largest_remainders():
    assert arrangement.apportion(10, [1, 2, 4]).tolist() == [1, 3, 6]


def test_rank_in_class_counts_the_earlier_samples_with_the_same_label():
    assert arrangement.rank_in_class(np.array([5, 2, 5, 5, 2])).tolist() == [0, 0, 1, 2, 1]


def test_a_ramp_rises_linearly():
    shares = arrangement.ramp(1000).reshape(10, 100).mean(1)
    assert shares == pytest.approx(np.linspace(0.05, 0.95, 10), abs=0.011)


def test_a_walk_stays_as_often_as_asked():
    walk = arrangement.markov_walk(100_000, 3, 0.9, 5, np.random.default_rng(0)).reshape(-1, 5)
    assert (walk == walk[:, :1]).all()
    assert (np.diff(walk[:, 0]) == 0).mean() == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(
    ("delta", "low", "high"), [(1e-320, 10, 10), (1e-9, 10, 10), (0.1, 15, 60), (1e300, 90, 100)]
)
def test_a_lower_dirichlet_delta_gives_fewer_runs_of_one_class(delta, low, high):
    labels = np.arange(2000) % 10
    keys = arrangement.dirichlet_sort_keys(labels, delta, np.random.default_rng(0))
    assert low <= len(list(groupby(labels[keys.argsort()]))) <= high


def test_uniform_visits_take_any_number_of_the_blocks_that_are_left():
    rng = np.random.default_rng(0)
    drawn = Counter(tuple(arrangement.uniform_visits([3, 2], 2, rng).tolist()) for _ in range(800))
    expected = {(0, 0, 0, 1, 1): 300, (0, 0, 1, 1, 0): 100, (1, 1, 0, 0, 0): 400}
    assert dict(drawn) == pytest.approx(expected, abs=35)
