"""The data frame holds every score of made-up runs whose errors are known."""

import subprocess
import sys
from pathlib import Path

import pytest
from made_up import csv_report, make_up, markdown_report

from streamtta.results.metrics.definitions import Key
from streamtta.results.metrics.frame import all_scores
from streamtta.results.metrics.groups import group_by_task
from streamtta.store.folder import find_runs


def scores_of(folder):
    (groups,) = group_by_task(find_runs(Path(folder)))
    return all_scores(groups)


def values(metric):
    """Return the domain, item and value of each score that the learner `mine` has for a metric."""
    own = scores_of("out").frame.filter(learner="mine", metric=metric)
    return [(row["domain"], row["item"], round(row["value"], 9)) for row in own.to_dicts()]


def test_the_frame_has_a_row_for_each_learner_seed_and_domain():
    make_up("out", "mine", [1, 7], domain="y")
    make_up("out", "mine", [2, 4], seed=3, domain="y")
    frame = scores_of("out").frame
    assert frame.columns == ["learner", "seed", "metric", "domain", "item", "value"]
    assert frame.filter(metric="domain_error").rows() == [
        ("mine", 0, "domain_error", "x", None, 0.1),
        ("mine", 0, "domain_error", "y", None, 0.7),
        ("mine", 3, "domain_error", "x", None, 0.2),
        ("mine", 3, "domain_error", "y", None, 0.4),
    ]


def test_the_summary_is_exactly_rounded():
    for seed, errors in enumerate([1, 2, 3]):
        make_up("out", "mine", [errors, errors], seed)
    summary = scores_of("out").summary.filter(metric="domain_error", domain="x")
    assert summary.select("mean", "deviation", "seeds").rows() == [
        (0.19999999999999998, 0.09999999999999999, 3)
    ]


def test_a_pivot_has_a_row_for_each_learner_with_any_of_the_scores():
    make_up("out", "guarded", [1, 1], guard=True)
    make_up("out", "plain", [1, 1])
    table = scores_of("out").pivot([Key("peak_gb"), Key("alarms")])
    assert {group.name: row for group, row in table.items()} == {"guarded": [None, (0, None, 1)]}


def test_the_frame_is_computed_without_torch():
    make_up("out", "mine", [1, 1])
    code = """if True:
        import pathlib, sys
        from streamtta.results.metrics import frame, groups
        from streamtta.store.folder import find_runs
        frame.all_scores(groups.group_by_task(find_runs(pathlib.Path("out")))[0])
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("metric", "value"),
    [
        ("mean_domain_error", 0.4),
        ("mean_sample_error", 0.2),
        ("mean_class_error", 0.4),
        ("calibration_error", 0.2),
        ("worst_window_error", 0.7),
        ("hurt_share", 0.15),
        ("collapse_position", 1005),
        ("ms_per_sample", 5),
    ],
)
def test_each_metric_of_a_learner_that_fails_on_the_short_second_domain(metric, value):
    make_up("out", "source", [5, 5])
    make_up("out", "mine", [1, 7])
    assert values(metric) == [(None, None, value)]


def test_segments_have_an_error_and_classes_an_accuracy():
    make_up("out", "mine", [1, 7], record={"class_names": ["cat", "dog"]})
    assert values("segment_error") == [(None, "0", 0.1), (None, "1", 0.7)]
    assert values("class_accuracy") == [(None, "cat", 0.9), (None, "dog", 0.3)]


def test_forgetting_is_the_last_probe_error_minus_the_first():
    probes = [
        {"position": position, "step": position // 100, "domain": "clean", "label": 0}
        | {"prediction": int(sample < errors)}
        for position, errors in {0: 1, 1000: 5, 1200: 3}.items()
        for sample in range(10)
    ]
    make_up("out", "mine", [1, 7], probes=probes)
    found = csv_report("out")
    assert found["mine", "probe:clean", "1,000"] == "0.5"
    assert float(found["mine", "probe:clean", "forgetting"]) == pytest.approx(0.2)
    assert "| mine | 10.0 | 50.0 | 30.0 | 20.0 |" in markdown_report("out")


def test_pseudo_labels_are_graded_after_the_warm_up():
    steps = {
        "voting": [0] * 2 + [1] * 10,
        "clean_samples": [100] * 2 + [60] * 10,
        "clean_correct": [0] * 2 + [54] * 10,
        "noisy_correct": [10] * 12,
    }
    make_up("out", "mine", [1, 7], steps=steps)
    assert values("clean_share") == [(None, None, 0.6)]
    assert values("clean_label_accuracy") == [(None, None, 0.9)]
    assert values("noisy_label_accuracy") == [(None, None, 0.25)]


def test_pseudo_labels_are_graded_only_in_steps_that_have_labels():
    right = [50] * 10 + [0] * 2
    steps = {"voting": [1] * 12, "clean_samples": [50] * 12}
    steps |= {"clean_correct": right, "noisy_correct": right}
    make_up("out", "mine", [1, 1], steps=steps, unlabelled=range(1000, 1200))
    assert values("clean_share") == [(None, None, 0.5)]
    assert values("clean_label_accuracy") == values("noisy_label_accuracy") == [(None, None, 1)]


def test_two_classes_of_one_name_each_have_their_own_accuracy():
    make_up("out", "mine", [1, 7], record={"class_names": ("crane", "crane")})
    assert values("class_accuracy") == [(None, "crane (0)", 0.9), (None, "crane (1)", 0.3)]
