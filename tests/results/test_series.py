import numpy as np
import pytest

from streamtta.results.metrics import series


def wrong_mask(*stretches):
    """Join stretches, each given as its number of samples and its errors in every ten."""
    return np.concatenate([np.arange(samples) % 10 < errors for samples, errors in stretches])


def test_error_by_class_leaves_out_absent_classes():
    labels, wrong = np.array([0, 0, 0, 3]), np.array([1, 0, 0, 1], bool)
    assert series.error_by(labels, wrong) == {0: 1 / 3, 3: 1}


def test_calibration_error_is_the_mean_gap_between_confidence_and_accuracy():
    confidence = np.repeat([0.9, 0.3, np.nan], [100, 50, 50])
    wrong = wrong_mask((100, 3), (50, 5), (50, 10))
    expected = (100 * 0.2 + 50 * 0.2) / 200
    assert series.calibration_error(confidence, wrong) == pytest.approx(expected)


def test_the_worst_window_may_start_at_any_sample():
    assert series.worst_window(wrong_mask((130, 1), (100, 7), (300, 2)), 100) == pytest.approx(0.7)


def test_the_hurt_share_counts_only_windows_that_are_worse_than_the_baselines():
    wrong, baseline_wrong = wrong_mask((600, 1), (150, 5), (250, 6)), wrong_mask((1000, 5))
    assert series.hurt_share(wrong, baseline_wrong, 50) == 0.25


def test_recovery_is_the_mean_delay_after_shifts():
    wrong = wrong_mask((1000, 9), (200, 10), (800, 0), (1000, 3))
    segments, positions = np.repeat([0, 1, 2], 1000), np.arange(3000)
    assert series.recovery(wrong, segments, positions) == (195 + 0) / 2
    assert series.recovery(wrong, segments, 2 * positions) == 195  # Half have no label.
    assert series.recovery(wrong, np.zeros(3000), positions) is None


@pytest.mark.parametrize(
    ("stretches", "onset"),
    [
        ([(600, 1), (400, 9)], 605),
        ([(700, 5), (300, 9)], 705),
        ([(1000, 9)], 5),
        ([(1000, 1)], None),
        ([(200, 1), (700, 9), (100, 1)], None),
        ([(950, 1), (50, 9)], None),
    ],
)
def test_a_collapse_starts_where_the_learner_falls_behind_for_good(stretches, onset):
    assert series.collapse_onset(wrong_mask(*stretches), wrong_mask((1000, 5)), 50) == onset


def test_a_last_domain_on_which_the_source_fails_hides_no_collapse():
    wrong, source_wrong = wrong_mask((200, 0), (800, 8)), wrong_mask((900, 1), (100, 9))
    assert series.collapse_onset(wrong, source_wrong, 50) == 201


def test_a_collapse_is_not_placed_in_the_noise_that_comes_before_it():
    rng = np.random.default_rng(0)
    for _ in range(20):
        source_wrong = rng.random(4000) < 0.3
        wrong = (source_wrong ^ (rng.random(4000) < 0.02)) | (np.arange(4000) >= 3000)
        assert series.collapse_onset(wrong, source_wrong, 200) == pytest.approx(3000, abs=50)
