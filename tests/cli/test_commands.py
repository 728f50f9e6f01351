import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from helpers import REPOSITORY, encoded, read, save_scenario, write

import streamtta
from streamtta.cli import main
from streamtta.runs.recorder import Recorder


def command(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def folders():
    """Write two domains of 12 images each, in three class folders."""
    for n in range(24):
        write(f"raw/{'ab'[n % 2]}/{'xyz'[n % 3]}/{n}.png", encoded(n))


@pytest.fixture
def finished(scenario, monkeypatch):
    """Run `source` and `bn` into the folder `out`."""
    monkeypatch.setattr("streamtta.launch.run._draw_error_plot", lambda *_: None)
    command(f"run {save_scenario(scenario | {'learners': ['source', 'bn']})} --out out")


def test_pack_counts_each_domains_samples(folders):
    assert "a: 12 samples\nb: 12 samples" in command("pack raw --out data")


def test_a_trained_model_runs_on_packed_shards(folders):
    command("pack raw --out data")
    assert "held-out" in command("train data/a --arch small-cnn --out m.pt --epochs 1")
    write("s.yaml", "stream: data/stream.yaml\nmodel: {checkpoint: m.pt}\nlearners: [source]")
    assert "Error by domain" in command("run s.yaml --device cpu")
    assert read("runs/s/domains.parquet")["samples"].to_pylist() == [12, 12]
    assert Path("runs/s/error.png").read_bytes().startswith(b"\x89PNG")


def test_check_draws_the_stream_and_runs_nothing(scenario):
    assert "Stream: 65 samples" in command(f"check {save_scenario(scenario)} --draw stream.png")
    assert sorted(os.listdir()) == ["scenario.yaml", "stream.png"]
    assert Path("stream.png").read_bytes().startswith(b"\x89PNG")


def test_run_does_only_the_seeds_that_are_new(finished):
    output = command("run scenario.yaml --out out --set seeds=[0,1]")
    assert "2 of 4 runs have finished already" in output


def test_plot_writes_the_format_of_its_suffix(finished):
    command("plot out --out error.svg")
    assert "<svg" in Path("error.svg").read_text()


def test_report_prints_and_stores_the_verdicts(finished):
    assert "Does adapting help?" in command("report out")
    assert read("out/verdicts.parquet")["learner"].to_pylist() == ["bn"]


def test_a_run_without_labels_points_to_ask(scenario, monkeypatch):
    monkeypatch.setattr("streamtta.launch.run._draw_error_plot", lambda *_: None)
    for n in range(3):
        write(f"raw/{n}.png", encoded(n))
    command("pack raw --out data")
    assert "`streamtta report`" in command(f"run {save_scenario(scenario)} --out known")
    bare = save_scenario(scenario | {"stream": str(Path("data/stream.yaml").absolute())})
    assert "`streamtta ask`" in command(f"run {bare} --out bare")


@pytest.mark.parametrize("name", ["error.png", "domains.parquet", "verdicts.parquet"])
def test_run_keeps_a_file_that_it_did_not_write(scenario, name):
    mine = write(f"out/{name}", "mine")
    assert "not an earlier output" in command(f"run {save_scenario(scenario)} --out out", status=2)
    assert (os.listdir("out"), mine.read_text()) == ([name], "mine")


def test_check_keeps_a_picture_that_it_did_not_draw(scenario):
    photo = write("photo.png", encoded())
    assert "not an earlier output" in command(f"check {save_scenario(scenario)} --draw {photo}", 2)
    assert photo.read_bytes() == encoded()


def test_more_runs_keep_the_mode_and_the_link_of_the_table(scenario, monkeypatch):
    monkeypatch.setattr("streamtta.launch.run._draw_error_plot", lambda *_: None)
    command(f"run {save_scenario(scenario)} --out out")
    Path("out/domains.parquet").rename("real.parquet").chmod(0o600)
    Path("out/domains.parquet").symlink_to("../real.parquet")
    command("run scenario.yaml --out out --set seeds=[0,1]")
    assert Path("out/domains.parquet").is_symlink()
    assert (len(read("real.parquet")), os.stat("real.parquet").st_mode & 0o777) == (4, 0o600)


def test_a_message_cannot_steer_the_terminal():
    assert "no scenario file \\x1b[2J.yaml" in command("run \x1b[2J.yaml", status=2)


def test_init_writes_a_scenario_that_can_run():
    command("init")
    assert "10,000 samples" in command("check quickstart.yaml")


@pytest.mark.parametrize("entry", ["warmup=1024", "frost", "imagenet-c-gradual"])
def test_list_shows_options_corruptions_and_scenarios(entry):
    assert entry in command("list")


def test_schema_gives_each_settings_default():
    assert json.loads(command("schema"))["properties"]["checkpoint_seconds"]["default"] == 60


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run quikstart", "did you mean 'quickstart'"),
        ("run gone.yaml", "there is no scenario file"),
        ("run quickstart --set seeds", "KEY=VALUE"),
        ("run quickstart --set batch_size=x", "--set batch_size: batch_size: expected a whole"),
        ("run quickstart --device tpu", "unknown device"),
        ("run quickstart --plugin gone.py", "there is no Python file"),
        ("run quickstart --gpus 1", "need --cluster slurm"),
        ("run pacs", "point `stream.root` at the packed data"),
        ("pack gone --out x", "there is nothing at gone"),
        ("plot .", "holds no runs"),
        ("report . --out x.docx", "must be one of"),
    ],
)
def test_a_mistake_exits_2_with_a_message(line, message):
    assert message in command(line, status=2)


def test_sigterm_saves_and_stops(scenario, monkeypatch):
    add = Recorder.add
    monkeypatch.setattr(
        Recorder, "add", lambda *given: add(*given) or signal.raise_signal(signal.SIGTERM)
    )
    command(f"run {save_scenario(scenario)} --out out", status=143)
    assert len(read("out/source/seed-0/predictions")) == 8
    assert Path("out/source/seed-0/state.pt").exists()


def test_names_and_folders_beyond_ascii_work_in_the_c_locale(scenario):
    scenario["learners"] = [{"method": "bn", "name": "Größe 噪声"}]
    line = [sys.executable, REPOSITORY / "cli.py", "run", save_scenario(scenario), "--out", "süd"]
    locale = {"LC_ALL": "C"}
    subprocess.run(line, env=os.environ | locale, capture_output=True, check=True)
    assert set(read("süd/domains.parquet")["learner"].to_pylist()) == {"Größe 噪声"}


def test_help_imports_nothing_heavy():
    launcher = [sys.executable, "-X", "importtime", REPOSITORY / "cli.py", "--help"]
    result = subprocess.run(launcher, capture_output=True, text=True, check=True)
    assert "quickstart" in result.stdout
    assert not any(name in result.stderr for name in ("torch", "numpy", "pydantic"))


@pytest.mark.parametrize("name", streamtta.__all__)
def test_every_public_name_can_be_imported(name):
    assert getattr(streamtta, name).__name__.removeprefix("streamtta.") == name
