"""What release d952483 wrote still opens, resumes and runs. Never regenerate its folder."""

import shutil
from pathlib import Path

import pyarrow.compute as pc
import pytest
from helpers import rows

import streamtta

PLUGINS = ["tiny.py", "pseudo_labels.py"]
EXACT = ("learner", "position", "step", "segment", "domain", "key", "label", "prediction")
EVENTS = ("learner", "step", "adapted", "reset", "alarm")
UNCHANGED = ["source", "pseudo-labels", "tent"]
CHANGED = ["cng-sfda", "ucon-sfda"]


@pytest.fixture(autouse=True)
def stored(in_a_fresh_folder):
    shutil.copytree(Path(__file__).with_name("d952483"), ".", dirs_exist_ok=True)


def assert_as_released(results):
    """Confidences are compared loosely, since their last bits depend on the processor."""
    released = streamtta.load_results("finished")
    for table in "predictions", "probes":
        ours, theirs = (of_unchanged(getattr(each, table)()) for each in (results, released))
        assert rows(ours, *EXACT) == rows(theirs, *EXACT)
        expected = pytest.approx(theirs["confidence"].to_pylist(), abs=1e-4)
        assert ours["confidence"].to_pylist() == expected
    ours, theirs = (of_unchanged(each.steps()) for each in (results, released))
    assert rows(ours, *EVENTS) == rows(theirs, *EVENTS)
    assert len(results.predictions()) == len(released.predictions())


def of_unchanged(table):
    """Return the rows of the learners whose behaviour is still that of the release."""
    return table.filter(pc.field("learner").isin(UNCHANGED)).sort_by("learner")


def test_its_shards_checkpoint_and_plugin_give_the_same_results():
    assert_as_released(streamtta.run("scenario.yaml", "again", plugins=PLUGINS))


def test_its_stopped_runs_resume():
    parts = {path: path.read_bytes() for path in Path("stopped").glob("*/*/predictions/*")}
    results = streamtta.run("scenario.yaml", "stopped", plugins=PLUGINS)
    assert_as_released(results)
    marked = {name for name, mark in rows(results.domains(), "learner", "version_mark") if mark}
    assert marked == set(CHANGED)
    assert parts == {path: path.read_bytes() for path in parts}


def test_its_finished_runs_are_kept_and_only_unchanged_methods_are_pooled():
    files = {path: path.stat().st_mtime_ns for path in Path("finished").glob("*/*/*/*.parquet")}
    streamtta.run("scenario.yaml", "finished", plugins=PLUGINS, overrides={"seeds": [0, 1]})
    assert files == {path: path.stat().st_mtime_ns for path in files}
    verdicts = streamtta.report("finished", "report.md")
    older = [f"{name} [older version]" for name in CHANGED]
    assert sorted(verdicts["learner"].to_pylist()) == sorted(UNCHANGED[1:] + CHANGED + older)
    assert streamtta.plot("finished").axes


def test_its_saved_models_load():
    overrides = {"model.checkpoint": "finished/ucon-sfda/seed-0/model.pt", "learners": "source"}
    ours = streamtta.run("scenario.yaml", "out", plugins=PLUGINS, overrides=overrides)
    theirs = streamtta.load_results("finished").predictions().to_pylist()
    last = [row["prediction"] for row in theirs if row["learner"] == "ucon-sfda"][-24:]
    assert ours.predictions()["prediction"].to_pylist()[-24:] == last
