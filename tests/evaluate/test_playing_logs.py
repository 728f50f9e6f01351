"""A run plays a log in its own order, with its columns, selections and unknown classes."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest
from helpers import encoded, rows, save_tiny_model, write

import streamtta
from streamtta import InputError
from streamtta.runs.recorder import Recorder
from streamtta.scenario.load import load_points
from streamtta.stream.data import StreamData

NAMES = ("dog", "cat", "fox", "owl")
LABELS = ("Cat", "", "owl", "bat")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """This log has twelve hourly rows. Its labels name two known classes and an unknown one."""
    root = tmp_path_factory.mktemp("log")
    lines = ["path,label,time,Camera,Step"]
    for n in range(12):
        write(root / f"im/{n}.png", encoded(n))
        lines.append(
            f"im\\{n}.png,{LABELS[n % 4]},2024-03-01 {n:02}:00+02:00,{'ns'[n % 3 > 0]},{n}"
        )
    streamtta.pack(write(root / "log.csv", "\n".join(lines)), root / "log", shard_size=5)
    streamtta.pack(root / "im", root / "loose")
    save_tiny_model(root / "model.pt", names=NAMES)
    return root


@pytest.fixture
def played(shards):
    domains = {name: {"shards": name} for name in ("log", "loose")}
    stream = {"root": str(shards), "domains": domains, "sequence": "log"}
    model = {"checkpoint": str(shards / "model.pt")}
    return {"stream": stream | {"unknown": "bat"}, "model": model, "learners": "source"}


def test_predictions_carry_the_logs_columns_and_the_models_labels(played, world):
    played["stream"]["domains"]["b"] = {"shards": str(world / "b")}
    played["stream"]["domains"]["log"]["domain_column"] = "camera"
    played |= {"probes": {"domains": ["log", "loose"]}, "source_data": {"domain": "b"}}
    played["learners"] = {"method": "eata", "source_data": True}
    results = streamtta.run(played, "out")
    table = results.predictions()
    assert table.column_names[10:] == ["shard", "unknown", "path", "time", "Camera", "log.Step"]
    assert rows(table, "label", "unknown", "domain", "path", "log.Step")[:4] == [
        (1, False, "n", "im\\0.png", "0"),
        (None, False, "s", "im\\1.png", "1"),
        (3, False, "s", "im\\2.png", "2"),
        (None, True, "n", "im\\3.png", "3"),
    ]
    assert table["time"][2].as_py() == datetime(2024, 3, 1, tzinfo=UTC)
    assert sorted(rows(results.domains(), "domain", "samples")) == [("n", 2), ("s", 4)]
    assert set(results.probes()["domain"].to_pylist()) == {"log", "loose"}
    assert results.steps()["samples"].to_pylist() == [12]


def test_batches_marks_unknown_classes_and_gives_them_no_label(played):
    batch = next(streamtta.batches(played))
    assert (batch.labels[:4].tolist(), batch.unknown[2:4]) == ([1, -1, 3, -1], [False, True])


IN_ORDER = [f"im/{n}" for n in range(12)]


def opened(scenario, **changes):
    """Return the keys that the stream plays after these changes, and its data."""
    scenario = scenario | {"stream": scenario["stream"] | changes}
    keys = [key for batch in streamtta.batches(scenario) for key in batch.keys]
    return keys, StreamData(load_points(scenario)[0].scenario.stream)


def test_a_log_plays_in_its_own_order_by_default(played):
    (keys, default), (_, stored) = opened(played), opened(played, order="stored")
    assert keys == IN_ORDER
    assert default.digest == stored.digest


def test_a_log_can_be_shuffled(played):
    keys, shuffled = opened(played, order="shuffled")
    assert keys != IN_ORDER
    assert "order" not in shuffled.stream.portable_description()


def test_other_domains_are_still_shuffled_beside_a_log(played, world):
    played["stream"]["domains"]["b"] = {"shards": str(world / "b")}
    keys, _ = opened(played, sequence=["b", {"sequence": "log"}])
    assert keys[-12:] == IN_ORDER
    assert keys[:-12] == opened(played, sequence="b", order="shuffled", unknown=None)[0]


def test_mixing_a_log_with_another_domain_needs_an_order(played, world):
    played["stream"]["domains"]["b"] = {"shards": str(world / "b")}
    with pytest.raises(InputError, match="'log' is a log, which plays in its own order"):
        opened(played, sequence={"mix": ["b", "log"]})


def test_the_record_says_that_a_log_played_in_its_own_order(played):
    streamtta.run(played, "out")
    record = json.loads(Path("out/source/seed-0/run.json").read_text())
    assert record["settings"]["stream"]["order"] == "stored"


def test_a_stopped_run_on_a_log_resumes_with_the_same_rows(played, monkeypatch):
    played["stream"]["sequence"] = ["loose", "log"]
    played |= {"full_batches": True, "batch_size": 5, "checkpoint_seconds": 0, "learners": "tent"}
    unbroken, add = streamtta.run(played, "unbroken").predictions(), Recorder.add
    with monkeypatch.context() as patch, pytest.raises(streamtta.RunsFailedError):
        patch.setattr(Recorder, "add", lambda to, new: add(to, new) if new.task.step < 2 else 1 / 0)
        streamtta.run(played, "out")
    assert streamtta.run(played, "out").predictions() == unbroken


def test_a_mix_of_a_log_and_other_shards_keeps_each_row_its_own(played, world):
    played["stream"]["domains"]["b"] = {"shards": str(world / "b")}
    played["stream"] |= {"sequence": {"mix": ["b", "log"]}, "order": "shuffled"}
    table = streamtta.run(played, "out", overrides={"batch_size": 3}).predictions()
    for domain, key, step in rows(table, "domain", "key", "log.Step"):
        assert step == (key.removeprefix("im/") if domain == "log" else None)


@pytest.mark.parametrize(
    ("domain", "said"), [("log", "on 6 of its samples"), ("loose", "not graded")]
)
def test_check_grades_only_what_has_a_label(played, domain, said, capsys):
    streamtta.check(played, overrides={"stream.sequence": domain, "probes.domains": "log"})
    assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"where": {"camera": "n"}}, [0, 3, 6, 9]),
        ({"where": {"camera": "s", "label": ["owl", ""]}}, [1, 2, 5, 10]),
        ({"since": "2024-03-01 09:00", "before": "2024-03-01T09:00Z"}, [9, 10]),
        ({"since": "2024-03-01", "where": {"step": [7, 2]}}, [2, 7]),
        ({"since": 20240301, "before": "1 March 2024 2:00 AM"}, [0, 1]),
        ({"since": 202403011000}, [10, 11]),
    ],
)
def test_a_domain_selects_by_column_and_time(played, selection, expected):
    played["stream"]["domains"]["log"] |= selection
    assert next(streamtta.batches(played)).keys == [f"im/{n}" for n in expected]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("stream.domains.log.where.camra", "n", "unknown column 'camra'; did you mean 'Camera'"),
        ("stream.domains.log.where.camera", "east", "unknown camera 'east'"),
        ("stream.domains.log.since", "2025-01-01", "no row.*go from 2024-03-01 00:00"),
        ("stream.domains.log.since", "20241027", "no row.*go from 2024-03-01 00:00"),
        ("stream.domains.log.since", "2024", "'2024' is ambiguous or not a date"),
        ("stream.domains.log.before", "01/03/2024", "'01/03/2024' is ambiguous or not a date"),
        ("stream.imbalance.ratio", "2", "'log' is a log.*`order: stored` or `order: shuffled`"),
        ("stream.unknown", "null", r'none of the model.s classes.*`unknown: \["bat"\]`'),
        ("stream.unknown", "[bat, owl]", "'owl', which is one of the model's classes"),
        ("stream.unknown", "[bat, rat]", "'rat', which the data lack"),
    ],
)
def test_mistakes_are_named(played, key, value, message):
    with pytest.raises(InputError, match=message):
        streamtta.run(played, "out", overrides={key: value})


def test_a_few_names_are_not_numbered_for_a_model_without_names(played, world):
    with pytest.raises(InputError, match="names 2 classes, and the model has 4 without names"):
        streamtta.run(played, "out", overrides={"model.checkpoint": str(world / "model.pt")})


def test_spellings_that_differ_in_case_are_never_passed_over(played, shards):
    text = "path,label,camera\n0.png,cat,north\n1.png,CAT,North"
    streamtta.pack(write("log.csv", text), "typed", images=shards / "im")
    domain = {"shards": str(Path("typed").absolute()), "where": {"camera": "north"}}
    played["stream"] = {"domains": {"log": domain}, "sequence": "log"}
    with pytest.raises(InputError, match="both 'north' and 'North'; list both"):
        streamtta.run(played, "out")
    domain["where"]["camera"] = ["north", "North"]
    assert streamtta.run(played, "out").predictions()["label"].to_pylist() == [1, 1]


def test_unknown_classes_leave_the_numbering_of_class_folders():
    for name in "ant", "bat", "cat":
        write(f"d/{name}/0.png", encoded())
    streamtta.pack("d", "data")
    save_tiny_model("model.pt", 2, ("ant", "cat"))
    scenario = {"stream": "data/stream.yaml", "model": {"checkpoint": "model.pt"}}
    settings = {"stream.unknown": "bat", "stream.order": "stored", "learners": "source"}
    table = streamtta.run(scenario, "out", overrides=settings).predictions()
    assert rows(table, "label", "unknown") == [(0, False), (None, True), (1, False)]


def test_unknown_numbers_lie_past_the_models(scenario):
    save_tiny_model("three.pt", 3)
    scenario["model"]["checkpoint"] = "three.pt"
    table = streamtta.run(scenario, "out", overrides={"stream.unknown": 3}).predictions()
    assert all(unknown == (int(key) % 4 == 3) for key, unknown in rows(table, "key", "unknown"))
    with pytest.raises(InputError, match="'2', which is one of the model's"):
        streamtta.run(scenario, "other", overrides={"stream.unknown": [2, 3]})


def test_full_batches_run_across_segments(scenario):
    scenario["stream"]["sequence"] = ["b", {"domain": "noisy", "samples": 3}, "a", "b"]
    scenario["probes"] = {"domains": "c", "samples": 1}
    usual = streamtta.run(scenario, "usual").predictions()
    scenario |= {"full_batches": True, "batch_size": 17}
    results = streamtta.run(scenario, "full")
    table, same = results.predictions(), ("position", "segment", "domain", "key", "prediction")
    assert rows(table, *same) == rows(usual, *same)
    assert results.steps()["samples"].to_pylist() == [17] * 5 + [8]
    assert rows(results.probes(), "position", "segment") == [(0, 0), (34, 1), (68, 2), (93, 3)]
    later = [
        (b.step, *row)
        for b in streamtta.batches(scenario, start=1)
        for row in zip(b.segments, b.keys, strict=True)
    ]
    assert later == rows(table, "step", "segment", "key")[17:]


def test_the_record_says_when_full_batches_is_off(scenario):
    streamtta.run(scenario, "out", overrides={"full_batches": False})
    settings = json.loads(Path("out/source/seed-0/run.json").read_text())["settings"]
    assert settings["full_batches"] is False


def test_full_batches_refuses_rules_that_need_the_ends_of_segments(scenario):
    with pytest.raises(InputError, match="hides where segments end"):
        streamtta.run(scenario, "out", overrides={"full_batches": True, "epochs": 1})
