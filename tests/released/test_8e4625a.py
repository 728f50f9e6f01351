"""What release 8e4625a wrote still opens, reports and resumes. Never regenerate its folder.

`expected.json` holds the answers that the release gave.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import rows

import streamtta
from streamtta.store.folder import find_runs

FIXTURES = Path(__file__).with_name("8e4625a")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
PLUGINS = ["tiny.py", "pseudo_labels.py"]
UNCHANGED = ["source", "bn", "pseudo-labels", "tent", "gathering"]
CHANGED = ["cng-sfda", "ucon-sfda", "eata", "sar", "steady"]
OTHERS_CHANGED = ["aad", "adacontrast", "deyo", "shot"]


@pytest.fixture(autouse=True)
def stored(in_a_fresh_folder):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)


def predictions(folder):
    """Return each learner's predictions."""
    runs = find_runs(Path(folder))
    return {run.record.learner: run.table("predictions")["prediction"].to_pylist() for run in runs}


def marks(folder):
    """Return the version mark of each learner that has one."""
    records = (run.record for run in find_runs(Path(folder)))
    return {each.learner: each.version_mark for each in records if each.version_mark}


def parquet_files(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("*/*/predictions/*")}


def test_its_finished_runs_open_and_report():
    assert len(streamtta.load_results("finished").predictions()) == 10 * 48
    assert marks("finished") == dict.fromkeys(CHANGED, "older version")
    verdicts = streamtta.report("finished", "report.md")
    assert sorted(verdicts["learner"].to_pylist()) == sorted(UNCHANGED[1:] + CHANGED)
    assert "older version" in Path("report.md").read_text()
    assert streamtta.plot("finished").axes


def test_its_finished_runs_are_kept_and_only_unchanged_methods_are_pooled():
    before = parquet_files("finished")
    results = streamtta.run("scenario.yaml", "finished", plugins=PLUGINS, overrides={"seeds": 1})
    assert before == {path: path.read_bytes() for path in before}
    assert set(rows(results.domains(), "learner", "seed")) == {
        *((name, 0) for name in UNCHANGED),
        *((f"{name} [older version]", 0) for name in CHANGED),
        *((name, 1) for name in UNCHANGED + CHANGED),
    }


def test_its_shards_checkpoint_and_plugin_give_the_same_results():
    streamtta.run("scenario.yaml", "again", plugins=PLUGINS)
    ours, theirs = predictions("again"), predictions("finished")
    assert [ours[name] for name in UNCHANGED] == [theirs[name] for name in UNCHANGED]


@pytest.mark.parametrize(
    ("scenario", "folder", "changed"),
    [("scenario.yaml", "stopped", CHANGED), ("others.yaml", "others-stopped", OTHERS_CHANGED)],
)
def test_its_stopped_runs_resume(scenario, folder, changed):
    before = parquet_files(folder)
    streamtta.run(scenario, folder, plugins=PLUGINS)
    assert before == {path: path.read_bytes() for path in before}
    assert marks(folder) == dict.fromkeys(changed, "older version until step 4")
    unbroken = predictions("finished") | EXPECTED["others"]
    for learner, resumed in predictions(folder).items():
        assert len(resumed) == 48
        assert learner in changed or resumed == unbroken[learner], learner


def test_its_saved_model_loads():
    overrides = {"model.checkpoint": "finished/source/seed-0/model.pt", "learners": "source"}
    streamtta.run("scenario.yaml", "out", plugins=PLUGINS, overrides=overrides)
    assert predictions("out")["source"] == predictions("finished")["source"]


@pytest.mark.parametrize(("shards", "count"), [("loose-shards", 4), ("deep-shards", 3)])
def test_its_unlabelled_and_16_bit_shards_play(shards, count):
    overrides = {"stream": f"{shards}/stream.yaml", "learners": "source"}
    results = streamtta.run("log.yaml", "out", plugins=PLUGINS, overrides=overrides)
    assert len(results.predictions()) == count


def test_its_log_plays_as_it_did():
    streamtta.run("log.yaml", "again", plugins=PLUGINS)
    assert predictions("again") == predictions("log-runs")
    assert marks("log-runs") == {}


def test_a_log_that_it_shuffled_unasked_is_marked_and_is_not_taken_for_todays_run():
    assert marks("log-shuffled") == {"source": "older version"}
    with pytest.raises(streamtta.InputError, match=r'order was unset and is now "stored"'):
        streamtta.run("log-without-order.yaml", "log-shuffled", plugins=PLUGINS)


@pytest.mark.parametrize("name", ["source", "tent", "gathering", "cng-sfda", "steady"])
def test_its_saved_adapters_carry_on(name):
    adapter = streamtta.Adapter.load(f"adapters/{name}.pt", plugins=PLUGINS)
    batches = [batch.images for batch in streamtta.batches("scenario.yaml")][4:]
    answer = adapter.predict(batches[0])
    # The saved `steady` gave its frozen model's answers, which is all that today's method shares.
    classes = answer.source_classes if name == "steady" else answer.classes
    assert classes.tolist() == EXPECTED["adapters"][name]["predict"]
    answers = [each for images in batches for each in adapter.step(images).classes.tolist()]
    assert len(answers) == 16
    assert name in CHANGED or answers == EXPECTED["adapters"][name]["steps"]


def test_its_draw_gives_the_same_verdict():
    (ours,) = streamtta.report("log-runs", labels="ask.csv").to_pylist()
    (theirs,) = EXPECTED["verdicts"]
    for column in "verdict", "answers", "gain":
        assert ours[column] == pytest.approx(theirs[column])
    # That release's interval ignored that neighbouring samples are alike.
    assert (ours["low"], ours["high"]) == pytest.approx((-0.246, 0.120), abs=0.001)


def test_its_stress_folder_is_read_and_not_run_again():
    before = {path: path.read_bytes() for path in Path("stress/runs").rglob("part-*.parquet")}
    table = streamtta.stress(
        "stress.yaml", "stress", plugins=PLUGINS, only="small-batches", samples=24
    )
    assert before == {path: path.read_bytes() for path in before}
    assert table["gain"].to_pylist() == pytest.approx([11 / 24, -1 / 12])
