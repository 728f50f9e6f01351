"""`report` judges the learners in made-up folders, and tabulates their scores."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from helpers import read, rows
from made_up import csv_report, make_up, markdown_report

import streamtta
from streamtta import InputError, report
from streamtta.store.tables import PartWriter


def test_the_verdicts_are_stored_in_the_folder():
    make_up("out", "source", [5, 5])
    make_up("out", "mine", [1, 7])
    report("out", "report.md")
    verdicts = read("out/verdicts.parquet")
    assert verdicts.column_names[:5] == ["learner", "verdict", "gain", "low", "high"]
    assert rows(verdicts, "learner", "verdict", "gain") == [("mine", "helps", pytest.approx(0.3))]
    assert rows(verdicts, "metric", "baseline", "labels") == [("error", "source", "stream")]


def test_the_csv_names_each_score_by_its_table_and_column():
    make_up("out", "source", [5, 5])
    make_up("out", "mine", [1, 7])
    expected = {
        ("domain", "x"): 0.1,
        ("segment", "1"): 0.7,
        ("class", "1"): 0.3,
        ("metric", "mean over domains"): 0.4,
        ("metric", "worst window"): 0.7,
        ("metric", "hurts in"): 0.15,
        ("metric", "collapse at"): 1005,
        ("verdict", "gain"): 0.3,
    }
    found = csv_report("out")
    assert {key: float(found["mine", *key]) for key in expected} == pytest.approx(expected)


def test_seeds_are_pooled_across_folders_only_when_settings_agree():
    make_up("one", "mine", [1, 1])
    make_up("two", "mine", [1, 1], seed=1, flip=[5, 6, 1005])
    make_up("three", "mine", [9, 9], seed=2, score="after")
    report(["one", "two", "three", "one"], "report.md")
    text = Path("report.md").read_text()
    assert r"| mine \[one\] | scored before | 2 | **10.1 ± 0.1** |" in text
    assert r"| mine \[three\] | scored after | 1 | 90.0 |" in text


def test_without_a_source_run_the_errors_are_shown_and_no_verdict(capsys):
    make_up("out", "mine", [1, 3])
    assert not len(report("out"))
    for suffix in "md", "html":
        report("out", f"report.{suffix}")
    pages = [Path("report.md").read_text(), Path("report.html").read_text()]
    for page in capsys.readouterr().out, *pages:
        assert "needs a `source` run" in page
        assert "20.0" in page


def test_a_folder_from_a_later_release_is_refused_clearly():
    make_up("out", "source", [5, 5])
    path = next(Path("out").rglob("run.json"))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(InputError, match="upgrade streamtta"):
        streamtta.load_results("out")


def test_a_late_diagnostic_widens_the_earlier_parts():
    writer = PartWriter(Path("steps"), pa.schema({"step": pa.int64()}), 0)
    writer.write(0, pa.table({"step": [0]}))
    writer.write(1, pa.table({"step": [1], "loss": [0.5]}))
    assert read("steps").to_pydict() == {"step": [0, 1], "loss": [None, 0.5]}


def test_all_other_learners_are_judged_against_a_named_baseline():
    for learner, errors in {"source": 8, "bn": 4, "mine": 2, "same": 4}.items():
        make_up("out", learner, [errors, errors])
    verdicts = report("out", "report.md", baseline="bn")
    assert sorted(rows(verdicts, "learner", "verdict", "baseline", "gain")) == [
        ("mine", "helps", "bn", pytest.approx(0.2)),
        ("same", "unclear", "bn", 0),
        ("source", "hurts", "bn", pytest.approx(-0.4)),
    ]
    assert read("out/verdicts.parquet") == verdicts


def test_a_misspelt_baseline_is_refused_with_a_suggestion():
    make_up("out", "mine", [2, 2])
    with pytest.raises(InputError, match="did you mean 'mine'"):
        report("out", baseline="mien")


def test_a_swept_baseline_is_taken_at_the_same_point_or_named_in_full():
    for size, errors in ("8", 6), ("64", 3):
        for learner, gain in ("bn", 0), ("mine", 1):
            name = f"{learner} (batch_size {size})"
            make_up("out", name, [errors - gain] * 2, record={"sweep": {"batch_size": size}})
    assert report("out", baseline="bn")["gain"].to_pylist() == pytest.approx([0.1, 0.1])
    make_up("out", "source", [9, 9])
    with pytest.raises(InputError, match="name one in full"):
        report("out", baseline="bn")
    assert len(report("out", baseline="bn (batch_size 8)")) == 4


def test_bold_marks_the_best_and_those_not_significantly_worse():
    make_up("out", "best", [2, 2])
    make_up("out", "near", [2, 2], flip=[3, 14, 1005])
    make_up("out", "far", [5, 2])
    text = markdown_report("out")
    assert "| best | **20.0** | **20.0** | **20.0** |" in text
    assert "| near | **20.2** | **20.5** | **20.4** |" in text
    assert "| far | 50.0 | **20.0** | 35.0 |" in text
    assert "| far | 50.0 | **80.0** |" in text  # accuracy by class


def test_the_report_says_where_an_open_range_ended():
    ends = {"ccc": [("https://host/0-99.tar", "41.tar", 42)]}
    make_up("out", "source", [5, 5], record={"range_ends": ends})
    assert "0-99.tar of domain 'ccc' ended at 41.tar, after 42 shards." in markdown_report("out")


def test_samples_without_a_label_are_counted_and_never_graded():
    unlabelled = [*range(100, 700), *range(1000, 1200)]
    make_up("out", "source", [5, 5], unlabelled=unlabelled)
    make_up("out", "mine", [1, 9], unlabelled=unlabelled)
    found = csv_report("out")
    for name in "mean over domains", "mean over samples", "mean over classes", "calibration error":
        assert float(found["mine", "metric", name]) == pytest.approx(0.1)
    assert float(found["mine", "verdict", "gain"]) == pytest.approx(0.4)
    assert float(found["mine", "metric", "ms per sample"]) == 5
    assert "Left out: 800 samples" in markdown_report("out")
    counts = rows(streamtta.load_results("out").domains(), "samples", "error_rate", "unlabelled")
    assert counts[:2] == [(400, 0.1, 600), (0, None, 200)]


def test_runs_without_any_label_say_so():
    for learner in "source", "mine":
        make_up("out", learner, [5, 5], unlabelled=range(1200))
    assert not len(report("out", "report.html"))
    page = Path("report.html").read_text()
    assert "No sample has a label" in page
    assert "A verdict needs labels" in page


def test_cost_is_also_shown_as_a_multiple_of_the_sources():
    cost = {"forward": 3, "backward": 1, "peak_gb": 1.5, "trained": 12345}
    make_up("out", "source", [5, 5], seconds=0.1, record={"cost": {"peak_gb": 0.5}})
    make_up("out", "mine", [1, 1], seconds=0.4, record={"cost": cost})
    assert "| mine | 3.0 | 1.0 | 4.00 | 400 | 4.0 | 1.50 | 3.0 | 12,345 |" in markdown_report("out")


def test_the_notes_of_a_run_are_shown_beside_its_errors_and_its_verdict():
    make_up("out", "source", [5, 5])
    make_up("out", "mine", [1, 1], record={"notes": ["saw the images"]})
    text = markdown_report("out")
    assert "| mine | saw the images | **10.0** |" in text
    assert "| mine | helps | saw the images | +40.0 |" in text


@pytest.mark.parametrize("fault", ["Damaged", "Outdated"])
def test_a_damaged_or_outdated_run_is_named_and_left_out_everywhere(fault, caplog):
    make_up("out", "source", [5, 5])
    if fault == "Damaged":
        shutil.rmtree(make_up("out", "my own", [1, 1]) / "predictions")
    else:
        make_up("out", "my own", [1, 1], record={"outdated": "the stream changed"})
    assert f"{fault} and left out: my own, seed 0" in markdown_report("out")
    assert len(streamtta.plot("out").axes[0].lines) == 1
    assert set(streamtta.load_results("out").domains()["learner"].to_pylist()) == {"source"}
    assert caplog.text.count("--redo 'my own'") == 3
