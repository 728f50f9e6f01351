"""A report finds the classes and groups that are hurt, and says what it can without labels."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import rows
from made_up import AWKWARD, csv_report, make_up_log, markdown_report
from matplotlib.dates import date2num

from streamtta import InputError, ask, plot, report
from streamtta.results.metrics.intervals import Samples, SamplingDesign
from streamtta.results.metrics.verdicts import SubsetGain, clearly_hurt

POSITIONS = np.arange(2000)
LABELS = np.select([POSITIONS % 20 == 3, POSITIONS % 20 == 11], [1, 2], 0)
TIMES = pa.array(
    [datetime(2024, 3, 1, tzinfo=UTC) + timedelta(minutes=int(n)) for n in POSITIONS],
    pa.timestamp("us", "+02:00"),
)


def test_a_learner_that_drops_the_rare_classes_helps_by_error_and_hurts_by_balance():
    source = np.where((LABELS == 0) & (POSITIONS % 4 == 0), 1, LABELS)
    make_up_log("out", {"source": source, "lame": 0 * POSITIONS}, LABELS)
    (plain,), (balanced,) = (
        report("out", "report.md", metric=metric).to_pylist() for metric in ("error", "balanced")
    )
    assert (plain["verdict"], plain["gain"]) == ("helps", pytest.approx(0.15))
    assert (balanced["verdict"], balanced["metric"]) == ("hurts", "balanced")
    assert balanced["gain"] == pytest.approx((500 / 1800 - 2) / 3)
    assert balanced["high"] - balanced["low"] < 0.1
    assert plain["hurt"] == balanced["hurt"] == ["class dog", "class fox"]
    assert "| lame | hurts | class dog, class fox |" in Path("report.md").read_text()


def test_a_misspelt_metric_is_refused_with_a_suggestion():
    with pytest.raises(InputError, match="did you mean 'balanced'"):
        report("out", metric="balance")


@pytest.mark.parametrize("drawn", [False, True])
def test_a_class_is_hurt_only_if_its_precision_and_recall_together_are_worse(drawn):
    truth = POSITIONS % 3
    source = np.where(POSITIONS % 10 < 8, 2, truth)  # It calls most images a fox.
    # The F1 score on foxes is 0.56 for the source, 0.89 for `mine` and 0.33 for `blind`.
    mine = np.where((truth == 2) & (POSITIONS % 5 == 0), 0, truth)
    blind = np.where((truth == 2) & (POSITIONS % 5 > 0), 0, truth)
    make_up_log("out", {"source": source, "mine": mine, "blind": blind}, truth)
    labels = ["answers.csv"] if drawn else []
    if drawn:
        asked = ask("out", "ask.csv", 600, seed=0).to_pylist()
        lines = [f"{row['id']},{truth[int(row['key'])]}" for row in asked]
        Path("answers.csv").write_text("\n".join(["id,label", *lines]))
    verdicts = report("out", "report.md", labels=labels, by="class")
    assert sorted(rows(verdicts, "learner", "hurt")) == [("blind", ["class fox"]), ("mine", [])]
    assert "| mine | fox | unclear | -" in Path("report.md").read_text()


@pytest.fixture
def two_cameras():
    camera = np.where(POSITIONS % 5 == 0, AWKWARD, "north")
    mine = np.where(POSITIONS % 10 == 0, 2, LABELS)
    predictions = {"source": np.where(POSITIONS % 5 == 2, 2, LABELS), "mine": mine}
    make_up_log("out", predictions, LABELS, Camera=camera, time=TIMES)


def test_the_gain_is_broken_down_by_a_logs_column(two_cameras):
    found = csv_report("out", by="camera")
    assert float(found["mine", "by:gain", "Camera north"]) == pytest.approx(0.25)
    assert float(found["mine", "hurt", f"Camera {AWKWARD}"]) == pytest.approx(-0.5)
    assert found["mine", "verdict", "verdict"] == "helps"


def test_days_end_at_midnight_in_the_logs_time_zone(two_cameras):
    # The log starts at 02:00 in its own zone, so its first day has 22 hours of 60 samples.
    assert "| 1,320 |\n| mine | 2024-03-02 |" in markdown_report("out", by="day")


@pytest.mark.parametrize(
    ("column", "advice"), [("camra", "did you mean 'Camera'"), ("time", "hour, day")]
)
def test_a_column_that_cannot_group_samples_is_refused(two_cameras, column, advice):
    with pytest.raises(InputError, match=advice):
        report("out", by=column)


def test_the_balanced_interval_covers_the_true_gain_despite_rare_classes():
    rng, covered = np.random.default_rng(0), 0
    class_gains, zeros = np.array([0.2, -0.25, 0.1]), np.zeros(2000, int)
    for _ in range(40):
        labels = rng.choice(3, 2000, p=[0.96, 0.03, 0.01])
        baseline_wrong = rng.random(2000) < 0.7
        wrong = rng.random(2000) < 0.7 - class_gains[labels]
        design = SamplingDesign(Samples(zeros, zeros, zeros, labels, POSITIONS), labels)
        gain = design.gain(baseline_wrong.astype(int) - wrong)
        covered += abs(gain.value - class_gains.mean()) <= gain.margin()
    assert covered >= 37


def test_among_many_subsets_without_a_true_loss_hardly_any_is_called_hurt():
    rng, false_alarms, zeros = np.random.default_rng(0), 0, np.zeros(50, int)
    for _ in range(40):
        labels = rng.choice(3, 50, p=[0.96, 0.03, 0.01])
        design = SamplingDesign(Samples(zeros, zeros, zeros, labels, POSITIONS[:50]))
        subsets = [SubsetGain("", "", 50, design.gain(rng.integers(-1, 2, 50))) for _ in range(40)]
        false_alarms += bool(clearly_hurt(subsets))
    assert false_alarms <= 2


def test_unknown_classes_are_told_apart_by_confidence_and_are_not_unlabelled():
    unknown = POSITIONS[:200] >= 100
    labels = [0] * 100 + [None] * 100
    confidence = np.concatenate([np.arange(50, 150), np.arange(100)]) / 256
    predictions = {"source": (POSITIONS[:200] < 10) * 1}
    make_up_log("out", predictions, labels, unknown=unknown, confidence=confidence)
    found = csv_report("out")
    names = "error on known classes", "AUROC", "FPR95", "unknown"
    assert [float(found["source", "metric", name]) for name in names] == [0.1, 0.875, 0.45, 100]
    assert ("source", "metric", "unlabelled") not in found


def test_the_report_warns_that_a_logs_own_labels_cover_only_their_samples():
    labels = pa.array(LABELS, mask=POSITIONS >= 100)
    make_up_log("out", {"source": 0 * POSITIONS, "mine": LABELS}, labels)
    assert rows(report("out", "report.md"), "gain") == [(pytest.approx(0.1),)]
    assert "says nothing of the other 1,900" in Path("report.md").read_text()


def test_without_labels_the_report_shows_disagreement_and_predicted_classes():
    make_up_log("out", {"source": LABELS, "mine": 0 * POSITIONS}, time=TIMES[::-1])
    found = csv_report("out", by="day")
    assert float(found["mine", "metric", "disagrees with source"]) == 0.1
    assert float(found["mine", "disagrees:day", "2024-03-01"]) == 0.1
    assert float(found["source", "predicted", "fox"]) == 0.05
    assert ("mine", "verdict", "verdict") not in found


def test_without_labels_the_plot_shows_disagreement_confidence_and_the_commonest_class():
    make_up_log("out", {"source": LABELS, "mine": 0 * POSITIONS}, time=TIMES[::-1])
    figure = plot("out", by="time", learners="mine", window=100)
    ends = [axes.lines[0].get_xydata()[-1].tolist() for axes in figure.axes]
    last = date2num(datetime(2024, 3, 2, 11, 19))  # This is in the log's zone.
    assert ends == [pytest.approx([last, share], abs=1e-6) for share in (10, 100, 100)]
