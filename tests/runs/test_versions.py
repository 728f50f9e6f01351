"""Runs whose behaviour has different versions are marked, and are never pooled."""

import signal
from pathlib import Path

import pytest
from helpers import rows

import streamtta
from streamtta import run
from streamtta.migrate.records import VERSIONS
from streamtta.runs.recorder import Recorder
from streamtta.store.folder import read_run


@pytest.fixture
def upgrade_tent(scenario, monkeypatch):
    """Calling this acts as a release that changes what Tent does."""
    scenario["learners"] = ["source", "tent"]
    return lambda: monkeypatch.setitem(VERSIONS, "tent", VERSIONS.get("tent", 1) + 1)


def stop_after_three_steps(scenario):
    add = Recorder.add

    def add_and_stop(recorder, outcome):
        add(recorder, outcome)
        if outcome.task.step == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Recorder, "add", add_and_stop)
        run(scenario, "out", overrides={"learners": ["tent"]})


def tent_record():
    return read_run(Path("out/tent/seed-0")).record


def test_a_finished_run_of_an_older_version_is_kept_and_marked(scenario, upgrade_tent, caplog):
    before = run(scenario, "out").steps()
    upgrade_tent()
    after = run(scenario, "out").steps()
    assert after.drop_columns("version_mark") == before
    marks = set(rows(after, "learner", "version_mark"))
    assert marks == {("source", None), ("tent", "older version")}
    assert "Another version of streamtta made the stored runs of tent." in caplog.text


def test_a_report_marks_an_older_run_without_a_new_command(scenario, upgrade_tent):
    run(scenario, "out")
    upgrade_tent()
    streamtta.report("out", "report.md")
    assert "older version" in Path("report.md").read_text()


def test_a_new_seed_is_not_pooled_with_one_of_an_older_version(scenario, upgrade_tent):
    run(scenario, "out")
    upgrade_tent()
    domains = run(scenario | {"seeds": [0, 1]}, "out").domains()
    assert set(rows(domains, "learner", "seed")) == {
        ("source", 0),
        ("source", 1),
        ("tent [older version]", 0),
        ("tent", 1),
    }
    assert streamtta.report("out")["learner"].to_pylist() == ["tent [older version]", "tent"]


def test_redoing_a_run_removes_its_mark(scenario, upgrade_tent):
    run(scenario, "out")
    upgrade_tent()
    assert "version_mark" not in run(scenario, "out", redo="tent").domains().column_names


def test_a_plugin_has_the_version_of_the_method_that_it_extends(scenario, upgrade_tent):
    streamtta.register_learner("my-tent")(type("MyTent", (streamtta.learners.Tent,), {}))
    run(scenario | {"learners": ["my-tent"]}, "out")
    upgrade_tent()
    assert read_run(Path("out/my-tent/seed-0")).record.version_mark == "older version"


def test_a_stopped_run_resumes_and_records_where_its_behaviour_changed(scenario, upgrade_tent):
    stop_after_three_steps(scenario)
    upgrade_tent()
    assert len(run(scenario, "out").predictions()) == 2 * 65
    assert tent_record().behaviour_changes == [3]
    assert tent_record().version_mark == "older version until step 3"


def test_a_run_that_resumes_unchanged_has_one_part(scenario):
    stop_after_three_steps(scenario)
    run(scenario | {"learners": ["tent"]}, "out")
    assert (tent_record().earlier_parts, tent_record().version_mark) == ((), None)


def test_a_run_that_resumes_on_another_device_records_both(scenario):
    stop_after_three_steps(scenario)
    on_a_gpu = {"device": "cuda:0", "arithmetic": {"device_name": "H100"}}
    tent_record().model_copy(update=on_a_gpu).write(Path("out/tent/seed-0"))
    run(scenario | {"learners": ["tent"]}, "out")
    (part,) = tent_record().earlier_parts
    assert (part.until_step, part.device, part.arithmetic["device_name"]) == (3, "cuda:0", "H100")
    assert (tent_record().device, tent_record().version_mark) == ("cpu", None)
