import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from helpers import read, rows
from made_up import AWKWARD, make_up

import streamtta
from streamtta import InputError, report
from streamtta.store.record import current_behaviour
from streamtta.store.tables import PartWriter


def figures(*folders):
    report(folders, "report.csv")
    with open("report.csv") as file:
        return {
            (row["learner"], row["table"], row["column"]): row["value"]
            for row in csv.DictReader(file)
        }


def test_every_figure_of_a_made_up_log():
    steps = {
        "voting": [0] * 2 + [1] * 10,
        "clean_samples": [100] * 2 + [60] * 10,
        "clean_correct": [0] * 2 + [54] * 10,
        "noisy_correct": [10] * 12,
    }
    probes = [
        {
            "position": position,
            "step": position // 100,
            "domain": "clean",
            "label": 0,
            "prediction": int(n < errors),
        }
        for position, errors in {0: 1, 1000: 5, 1200: 3}.items()
        for n in range(10)
    ]
    make_up("out", "source", [5, 5])
    make_up("out", "mine", [1, 7], steps=steps, probes=probes)
    found = figures("out")
    expected = {
        ("domain", "x"): 0.1,
        ("segment", "1"): 0.7,
        ("class", "1"): 0.3,
        ("metric", "mean over domains"): 0.4,
        ("metric", "mean over samples"): 0.2,
        ("metric", "mean over classes"): 0.4,
        ("metric", "calibration error"): 0.2,
        ("metric", "worst window"): 0.7,
        ("metric", "hurts in"): 0.15,
        ("metric", "collapse at"): 1005,
        ("metric", "ms per sample"): 5,
        ("metric", "called clean"): 0.6,
        ("metric", "clean labels right"): 0.9,
        ("metric", "noisy labels right"): 0.25,
        ("probe:clean", "1,000"): 0.5,
        ("probe:clean", "forgetting"): 0.2,
        ("verdict", "gain"): 0.3,
    }
    assert {key: float(found["mine", *key]) for key in expected} == pytest.approx(expected)
    verdicts = read("out/verdicts.parquet")
    assert verdicts.column_names[:5] == ["learner", "verdict", "gain", "low", "high"]
    assert rows(verdicts, "metric", "baseline", "labels") == [("error", "source", "stream")]
    assert rows(verdicts, "learner", "verdict") == [("mine", "helps")]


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
    pages = [capsys.readouterr().out, *(path.read_text() for path in Path().glob("report.*"))]
    assert [("needs a `source` run" in page, "20.0" in page) for page in pages] == [
        (True, True)
    ] * 3


def test_names_stay_text_in_every_format(capsys):
    make_up("out", "source", [5, 5])
    make_up("out", AWKWARD, [1, 1])
    for suffix in "md", "tex", "html":
        report("out", f"report.{suffix}")
    report("out")
    assert AWKWARD in capsys.readouterr().out
    assert (f"'{AWKWARD}", "domain", f"'{AWKWARD}") in figures("out")
    assert r"=\<b\>\[red\]\$a\_\&\|%\#\\{" in Path("report.md").read_text()
    assert r"=<b>[red]\$a\_\&|\%\#\textbackslash{}\{" in Path("report.tex").read_text()
    page = Path("report.html").read_text()
    assert "&lt;b&gt;" in page
    assert "<b>" not in page
    assert "http" not in page


def test_control_characters_stay_text_in_every_format(capsys):
    cell = "a\x1b[2J\r\n\nb\u202e"
    for learner in "source", "mine":
        make_up("out", learner, [5, 5], domain=cell, record={"class_names": ["cat", cell]})
    report("out")
    assert r"a\x1b[2J\r\n\nb\u202e" in capsys.readouterr().out
    expected = {
        "md": r"a\\x1b\[2J\\r\\n\\nb\\u202e",
        "tex": r"a\textbackslash{}x1b[2J\textbackslash{}r",
        "html": r"a\x1b[2J\r\n\nb\u202e",
        "csv": r"a\x1b[2J\r\n\nb\u202e",
    }
    for suffix, shown in expected.items():
        report("out", f"report.{suffix}", by="domain")
        text = Path(f"report.{suffix}").read_bytes().decode()
        assert shown in text
        assert not set("\x1b\r\u202e") & set(text)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_report_compiles():
    make_up("out", "source", [5, 5])
    make_up("other", "source", [5, 5], stream="t")
    for seed in range(2):
        make_up("out", f"[{AWKWARD}", [seed, 1], seed)
    report(["out", "other"], "report.tex")
    subprocess.run(["pdflatex", "-halt-on-error", "report.tex"], check=True, capture_output=True)
    assert Path("report.pdf").read_bytes().startswith(b"%PDF")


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


def markdown(*folders, **options):
    report(folders, "report.md", **options)
    return Path("report.md").read_text()


def test_a_baseline_is_named_and_everyone_else_is_judged_against_it():
    for learner, errors in {"source": 8, "bn": 4, "mine": 2, "same": 4}.items():
        make_up("out", learner, [errors, errors])
    verdicts = report("out", "report.md", baseline="bn")
    assert sorted(rows(verdicts, "learner", "verdict", "baseline", "gain")) == [
        ("mine", "helps", "bn", pytest.approx(0.2)),
        ("same", "unclear", "bn", 0),
        ("source", "hurts", "bn", pytest.approx(-0.4)),
    ]
    assert read("out/verdicts.parquet") == verdicts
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


def test_bold_marks_the_best_and_those_that_cannot_be_told_from_it():
    make_up("out", "best", [2, 2])
    make_up("out", "near", [2, 2], flip=[3, 14, 1005])
    make_up("out", "far", [5, 2])
    text = markdown("out")
    assert "| best | **20.0** | **20.0** | **20.0** |" in text
    assert "| near | **20.2** | **20.5** | **20.4** |" in text
    assert "| far | 50.0 | **20.0** | 35.0 |" in text
    assert "| far | 50.0 | **80.0** |" in text  # accuracy by class


def test_the_table_across_streams_gives_mean_rank_and_worst_case():
    errors = {"source": (6, 8), "steady": (3, 4), "wild": (1, 9)}
    for learner, (first, second) in errors.items():
        make_up("one", learner, [first] * 2)
        make_up("two", learner, [second] * 2, stream="t")
    make_up("one", "once", [0, 0])
    text = markdown("one", "two")
    assert "| learner | one | two | mean | mean rank | worst error | worst gain |" in text
    assert "| steady | 30.0 | **40.0** | 35.0 | 1.5 | 40.0 | +30.0 |" in text
    assert "| wild | 10.0 | 90.0 | 50.0 | 2.0 | 90.0 | -10.0 |" in text
    assert "| once | **0.0** | - | - | - | - | - |" in text
    assert float(figures("one", "two")["source", "across", "mean rank"]) == 2.5


def test_one_stream_under_two_protocols_has_a_column_for_each():
    for folder, reset, errors in ("continual", "never", 4), ("episodic", "segment", 2):
        make_up(folder, "source", [6, 6], reset=reset)
        make_up(folder, "mine", [errors] * 2, reset=reset)
    text = markdown("continual", "episodic")
    assert "| mine | **40.0** | **20.0** | 30.0 | 1.0 | 40.0 | +20.0 |" in text
    assert "On episodic: scored before, batch 64, reset at segments." in text


@pytest.mark.parametrize(
    ("learner", "settings", "mark"),
    [
        ("mine", {"batch_size": 8}, "batch 8"),
        ("mine", {"gather": 32}, "learns every 32 samples"),
        ("eata", {}, "ran as ETA"),
        ("eata", {"source_data": {"domain": "x"}}, "ran as EATA, uses source data"),
        (
            "eata",
            {"source_data": {"domain": "x"}, "options": {"fisher_weight": 0}},
            "ran as ETA, uses source data",
        ),
    ],
)
def test_what_sets_a_learner_apart_is_marked(learner, settings, mark):
    make_up("out", "source", [5, 5])
    make_up("out", learner, [1, 1], **settings)
    assert f"| {learner} | {mark} | **10.0** |" in markdown("out")


def test_the_report_says_where_an_open_range_ended():
    ends = {"ccc": [("https://host/0-99.tar", "41.tar", 42)]}
    make_up("out", "source", [5, 5], record={"range_ends": ends})
    assert "0-99.tar of domain 'ccc' ended at 41.tar, after 42 shards." in markdown("out")


def test_versions_are_marked_in_legends_and_not_averaged_across_streams():
    older = {"behaviour": current_behaviour() | {"mine": 0}}
    make_up("one", "mine", [1, 1], record=older)
    make_up("two", "mine", [3, 3], stream="t")
    text = markdown("one", "two")
    assert r"| mine \[older version\] | 10.0 | - |" in text
    assert "| mine | - | 30.0 |" in text
    (entry,) = streamtta.plot("one").axes[0].get_legend().texts
    assert entry.get_text() == "mine (older version): 10.0%"


def test_a_learner_that_hardly_learnt_is_marked():
    make_up("out", "source", [5, 5], record={"cost": {"backward": 0}})
    make_up("out", "picky", [1, 1], steps={"chosen_share": [0.12] + [0] * 11})
    make_up("out", "keen", [1, 1], steps={"chosen_share": [None, 0.02] * 6})
    make_up("out", "single", [1, 1], steps={"chosen_share": [1] + [0] * 11})
    make_up("out", "undone", [1, 1], steps={"chosen_share": [1] * 12, "recovered": [1] * 12})
    make_up("out", "plugin", [1, 1], record={"cost": {"backward": 0.04}})
    report("out", "report.csv")
    with open("report.csv") as file:
        marked = {r["learner"] for r in csv.DictReader(file) if "hardly learnt" in r["protocol"]}
    assert marked == {"picky", "undone", "plugin"}
    assert float(figures("out")["picky", "metric", "learnt from"]) == pytest.approx(0.01)
    assert "| picky | helps | hardly learnt | +40.0 |" in markdown("out")


def test_samples_without_a_label_are_counted_and_never_graded():
    unlabelled = [*range(100, 700), *range(1000, 1200)]
    make_up("out", "source", [5, 5], unlabelled=unlabelled)
    make_up("out", "mine", [1, 9], unlabelled=unlabelled)
    found = figures("out")
    for name in "mean over domains", "mean over samples", "mean over classes", "calibration error":
        assert float(found["mine", "metric", name]) == pytest.approx(0.1)
    assert float(found["mine", "verdict", "gain"]) == pytest.approx(0.4)
    assert float(found["mine", "metric", "ms per sample"]) == 5
    assert "Left out: 800 samples" in markdown("out")
    counts = rows(streamtta.load_results("out").domains(), "samples", "error_rate", "unlabelled")
    assert counts[:2] == [(400, 0.1, 600), (0, None, 200)]


def test_runs_without_any_label_say_so():
    for learner in "source", "mine":
        make_up("out", learner, [5, 5], unlabelled=range(1200))
    assert not len(report("out", "report.html"))
    page = Path("report.html").read_text()
    assert "No sample has a label" in page
    assert "A verdict needs labels" in page


def test_names_that_are_not_ascii_print_in_the_c_locale():
    for seed in range(2):
        make_up("结果", "source", [5, 5], seed)
        make_up("结果", "方法", [seed, 1], seed, domain="雾")
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "streamtta", "report", ".", "--baseline", "方法"]
    printed = subprocess.check_output(command, env=plain, cwd="结果").decode()
    assert all(word in printed for word in (r"\u7ed3\u679c", r"beat \u65b9\u6cd5?", r"\u96fe"))


def test_a_wide_table_is_split_in_html_so_that_nothing_is_clipped():
    names = ["a long name of a class " * 3, "another long name of a class " * 3]
    make_up("out", "mine", [1, 1], record={"class_names": names})
    report("out", "report.html")
    assert "Accuracy by class, %, continued" in Path("report.html").read_text()


def test_pseudo_labels_are_graded_only_in_steps_that_have_labels():
    right = [50] * 10 + [0] * 2
    steps = {"voting": [1] * 12, "clean_samples": [50] * 12, "clean_correct": right}
    make_up(
        "out", "mine", [1, 1], steps=steps | {"noisy_correct": right}, unlabelled=range(1000, 1200)
    )
    found = figures("out")
    names = "called clean", "clean labels right", "noisy labels right"
    assert [float(found["mine", "metric", name]) for name in names] == [0.5, 1, 1]


def test_cost_stands_beside_the_sources_and_notes_beside_the_learner():
    cost = {"forward": 3, "backward": 1, "peak_gb": 1.5, "trained": 12345}
    make_up("out", "source", [5, 5], seconds=0.1, record={"cost": {"peak_gb": 0.5}})
    make_up("out", "mine", [1, 1], seconds=0.4, record={"cost": cost, "notes": ["saw the images"]})
    text = markdown("out")
    assert "| mine | 3.0 | 1.0 | 4.00 | 400 | 4.0 | 1.50 | 3.0 | 12,345 |" in text
    assert "| mine | saw the images | **10.0** |" in text
    assert "| mine | helps | saw the images | +40.0 |" in text


@pytest.mark.parametrize("fault", ["Damaged", "Outdated"])
def test_a_damaged_or_outdated_run_is_named_and_left_out_everywhere(fault, caplog):
    make_up("out", "source", [5, 5])
    if fault == "Damaged":
        shutil.rmtree(make_up("out", "my own", [1, 1]) / "predictions")
    else:
        make_up("out", "my own", [1, 1], record={"outdated": "the stream changed"})
    assert f"{fault} and left out: my own, seed 0" in markdown("out")
    assert len(streamtta.plot("out").axes[0].lines) == 1
    assert set(streamtta.load_results("out").domains()["learner"].to_pylist()) == {"source"}
    assert caplog.text.count("--redo 'my own'") == 3
