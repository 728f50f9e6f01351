"""Verdicts that see harm, breakdowns, unknown classes, and what is shown without labels."""

import csv
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import rows
from made_up import AWKWARD, make_up_log
from matplotlib.dates import date2num

from streamtta import InputError, ask, plot, report
from streamtta.results.metrics.evidence import Part, clearly_hurt
from streamtta.results.metrics.intervals import Design, Samples

AT = np.arange(2000)
LABELS = np.select([AT % 20 == 3, AT % 20 == 11], [1, 2], 0)
TIMES = pa.array(
    [datetime(2024, 3, 1, tzinfo=UTC) + timedelta(minutes=int(n)) for n in AT],
    pa.timestamp("us", "+02:00"),
)


def figures(**options):
    report("out", "report.csv", **options)
    with open("report.csv") as file:
        return {(r["learner"], r["table"], r["column"]): r["value"] for r in csv.DictReader(file)}


def test_a_learner_that_drops_the_rare_classes_helps_by_error_and_hurts_by_balance():
    source = np.where((LABELS == 0) & (AT % 4 == 0), 1, LABELS)
    make_up_log("out", {"source": source, "lame": 0 * AT}, LABELS)
    (plain,), (balanced,) = (
        report("out", "report.md", metric=metric).to_pylist() for metric in ("error", "balanced")
    )
    assert (plain["verdict"], plain["gain"]) == ("helps", pytest.approx(0.15))
    assert (balanced["verdict"], balanced["metric"]) == ("hurts", "balanced")
    assert balanced["gain"] == pytest.approx((500 / 1800 - 2) / 3)
    assert balanced["high"] - balanced["low"] < 0.1
    assert plain["hurt"] == balanced["hurt"] == ["class dog", "class fox"]
    assert "| lame | hurts | class dog, class fox |" in Path("report.md").read_text()
    with pytest.raises(InputError, match="did you mean 'balanced'"):
        report("out", metric="balance")


@pytest.mark.parametrize("drawn", [False, True])
def test_a_class_is_hurt_only_if_its_precision_and_recall_together_are_worse(drawn):
    truth = AT % 3
    source = np.where(AT % 10 < 8, 2, truth)  # It calls most images a fox.
    mine = np.where((truth == 2) & (AT % 5 == 0), 0, truth)  # F1 on foxes goes from 0.56 to 0.89.
    blind = np.where((truth == 2) & (AT % 5 > 0), 0, truth)  # It goes to 0.33.
    make_up_log("out", {"source": source, "mine": mine, "blind": blind}, truth)
    labels = ["answers.csv"] * drawn
    if drawn:
        asked = ask("out", "ask.csv", 600, seed=0).to_pylist()
        lines = [f"{row['id']},{truth[int(row['key'])]}" for row in asked]
        Path("answers.csv").write_text("\n".join(["id,label", *lines]))
    verdicts = report("out", "report.md", labels=labels, by="class")
    assert sorted(rows(verdicts, "learner", "hurt")) == [("blind", ["class fox"]), ("mine", [])]
    assert "| mine | fox | unclear | -" in Path("report.md").read_text()


def test_the_gain_is_broken_down_by_a_column_or_by_the_logs_own_days():
    camera = np.where(AT % 5 == 0, AWKWARD, "north")
    mine = np.where(AT % 10 == 0, 2, LABELS)
    predictions = {"source": np.where(AT % 5 == 2, 2, LABELS), "mine": mine}
    make_up_log("out", predictions, LABELS, Camera=camera, time=TIMES)
    found = figures(by="camera")
    assert float(found["mine", "by:gain", "Camera north"]) == pytest.approx(0.25)
    assert float(found["mine", "hurt", f"Camera {AWKWARD}"]) == pytest.approx(-0.5)
    assert found["mine", "verdict", "verdict"] == "helps"
    report("out", "report.md", by="day")
    assert "| 1,320 |\n| mine | 2024-03-02 |" in Path("report.md").read_text()  # 22 hours
    for column, problem in {"camra": "did you mean 'Camera'", "time": "hour, day"}.items():
        with pytest.raises(InputError, match=problem):
            report("out", by=column)


def test_among_many_equal_groups_none_is_called_hurt_and_the_balanced_interval_holds():
    rng, alarms, held = np.random.default_rng(0), 0, 0
    gains = np.array([0.2, -0.25, 0.1])
    for _ in range(40):
        samples = Samples(0 * AT, 0 * AT, 0 * AT, rng.choice(3, 2000, p=[0.96, 0.03, 0.01]), AT)
        saved = (rng.random(2000) < 0.7).astype(int) - (
            rng.random(2000) < 0.7 - gains[samples.label]
        )
        gain = Design(samples, samples.label).gain(saved)
        held += abs(gain.value - gains.mean()) <= gain.margin()
        design = Design(samples.take(AT[:50]))
        parts = [Part("", "", 50, design.gain(rng.integers(-1, 2, 50))) for _ in range(40)]
        alarms += bool(clearly_hurt(parts))
    assert held >= 37
    assert alarms <= 2


def test_unknown_classes_are_told_apart_by_confidence_and_are_not_unlabelled():
    unknown = AT[:200] >= 100
    labels = [0] * 100 + [None] * 100
    confidence = np.concatenate([np.arange(50, 150), np.arange(100)]) / 256
    predictions = {"source": (AT[:200] < 10) * 1}
    make_up_log("out", predictions, labels, unknown=unknown, confidence=confidence)
    found = figures()
    names = "error on known classes", "AUROC", "FPR95", "unknown"
    assert [float(found["source", "metric", name]) for name in names] == [0.1, 0.875, 0.45, 100]
    assert ("source", "metric", "unlabelled") not in found


def test_labels_that_came_with_a_log_are_said_to_cover_only_themselves():
    labels = pa.array(LABELS, mask=AT >= 100)
    make_up_log("out", {"source": 0 * AT, "mine": LABELS}, labels)
    assert rows(report("out", "report.md"), "gain") == [(pytest.approx(0.1),)]
    assert "says nothing of the other 1,900" in Path("report.md").read_text()


def test_without_labels_the_report_and_the_plot_show_what_can_be_known():
    make_up_log("out", {"source": LABELS, "mine": 0 * AT}, time=TIMES[::-1])
    found = figures(by="day")
    assert float(found["mine", "metric", "disagrees with source"]) == 0.1
    assert float(found["mine", "disagrees:day", "2024-03-01"]) == 0.1
    assert float(found["source", "predicted", "fox"]) == 0.05
    assert ("mine", "verdict", "verdict") not in found
    figure = plot("out", by="time", learners="mine", window=100)
    ends = [axes.lines[0].get_xydata()[-1].tolist() for axes in figure.axes]
    last = date2num(datetime(2024, 3, 2, 11, 19))  # in the log's zone
    assert ends == [pytest.approx([last, share], abs=1e-6) for share in (10, 100, 100)]
