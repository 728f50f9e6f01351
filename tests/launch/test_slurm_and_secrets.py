"""Runs ask a fake Slurm for the right resources, and a URL's secrets stay in private files."""

import os
import pickle
import re
import shutil
import stat
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from helpers import rows, save_scenario, write

import streamtta
from streamtta import InputError, RunsFailedError, Slurm
from streamtta.cli import main

COMMANDS = {
    "sbatch": 'n=$(ls batches | wc -l); cp "$1" batches/$n; echo "Submitted batch job 10$n"',
    "scontrol": "echo 'MaxArraySize            = 2'",
    "squeue": "",
    "srun": "",
}
SECRETS = re.compile("hunter|SIGNED")


@pytest.fixture
def batches(monkeypatch):
    """Put stand-ins for Slurm on the path, and return a reader of the scripts that they get."""
    Path("batches").mkdir()
    for name, script in COMMANDS.items():
        write(f"bin/{name}", f"#!/bin/sh\n{script}\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    return lambda: [path.read_text() for path in sorted(Path("batches").iterdir())]


@pytest.fixture
def nodes(batches, monkeypatch):
    """Do an array's pickled jobs in this process, when the queue is asked about it."""

    def work(array):
        for path in sorted(Path().rglob(f"{array}_*submitted.pkl")):
            pickle.loads(path.read_bytes()).result()
        return False

    monkeypatch.setattr("streamtta.launch.slurm._is_queued", work)


def test_more_runs_than_an_array_holds_go_in_several(scenario, batches, nodes):
    results = streamtta.run(scenario | {"seeds": [0, 1, 2, 3, 4]}, cluster=Slurm())
    assert sorted(set(results.domains()["seed"].to_pylist())) == [0, 1, 2, 3, 4]
    assert [re.findall(r"--array=([\d-]+)", text) for text in batches()] == [["0-1"], ["0-1"], []]
    assert "gpus" not in "".join(batches())


def test_the_device_cuda_asks_slurm_for_a_gpu(scenario, batches):
    with pytest.raises(RunsFailedError, match="unfinished"):  # No node does the job.
        streamtta.run(scenario, device="cuda", cluster=Slurm())
    with pytest.raises(InputError, match="--gpus 0 asks Slurm for none"):
        streamtta.run(scenario, device="cuda", cluster=Slurm(gpus=0))
    with pytest.raises(InputError, match="there is no cuda:1"):
        streamtta.run(scenario, device="cuda:1", cluster=Slurm())
    (script,) = batches()
    assert "#SBATCH --gpus-per-node=1\n" in script


class Signed(SimpleHTTPRequestHandler):
    def send_head(self):
        if "sig=SIGNED" in self.path and self.headers["Authorization"]:
            return super().send_head()
        return self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def remote(scenario, world, monkeypatch):
    """Make a scenario whose shard needs a password and a signature. Its cache is searched too."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Signed, directory=world))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("STREAMTTA_CACHE", str(Path("cache").absolute()))
    url = f"http://me:hunter2@127.0.0.1:{server.server_port}/a/0.tar?sig=SIGNED"
    stream = {"domains": {"a": {"shards": url}}, "sequence": ["a"]}
    usual = os.umask(0o022)
    yield scenario | {"stream": stream, "learners": ["source", "bn"], "workers": 0}
    os.umask(usual)
    server.shutdown()
    server.server_close()


def command(*words):
    """Run a command, and check that it prints no secret."""
    result = CliRunner().invoke(main, list(words), catch_exceptions=False)
    assert not SECRETS.search(result.output)
    return result


def holders_of_secrets():
    """Search every name and file, and return the files that hold a secret. Each must be private."""
    found = []
    for path in sorted(Path().rglob("*")):
        assert not SECRETS.search(str(path))
        if path.is_file() and path.name != "given.yaml":
            text = path.read_bytes().decode("latin-1")
            if path.suffix == ".parquet":
                text += repr(pq.read_table(path).to_pydict())
            if SECRETS.search(text):
                steps = path, *path.parents[:-1]
                assert any(stat.S_IMODE(step.stat().st_mode) & 0o077 == 0 for step in steps), path
                found.append(str(path))
    return found


def test_a_sweep_of_urls_on_slurm_keeps_their_secrets(remote, nodes):
    url = remote["stream"]["domains"]["a"]["shards"]
    remote |= {"learners": ["bn"], "sweep": {"stream.domains.a.shards": [url, f"{url}&v=2"]}}
    given = save_scenario(remote, "given.yaml")
    assert command("run", given, "--out", "out", "--cluster", "slurm").exit_code == 0
    for suffix in "md", "csv", "html", "tex":
        assert command("report", "out", "--out", f"report.{suffix}").exit_code == 0
    shown = url.replace("me:hunter2@", "").removesuffix("?sig=SIGNED")
    assert rows(pq.read_table("out/domains.parquet"), "learner", "samples") == [
        (f"bn (shards {shown})", 16),
        (f"bn (shards {shown} #2)", 16),
    ]
    assert holders_of_secrets() == [f"out/.slurm/100_{task}_submitted.pkl" for task in (0, 1)]


def test_the_scenarios_that_stress_and_tune_write_are_private_and_run(remote):
    url = remote["stream"]["domains"]["a"]["shards"]
    given = save_scenario(remote | {"sweep": {"stream.domains.a.shards": [url]}}, "given.yaml")
    assert command("stress", given, "--only", "as-given", "--samples", "16").exit_code == 0
    given = save_scenario(remote | {"sweep": {"batch_size": [4, 8]}}, "given.yaml")
    assert command("tune", given, "--out", "tuned.yaml").exit_code == 0
    assert stat.S_IMODE(os.stat("tuned.yaml").st_mode) == 0o600
    os.chmod("tuned.yaml", 0o644)
    assert command("tune", given, "--out", "tuned.yaml").exit_code == 0
    shutil.rmtree("cache")
    assert command("run", "tuned.yaml").exit_code == 0
    assert command("report", "runs/tuned", "--out", "report.md").exit_code == 0
    assert [Path(path).name for path in holders_of_secrets()] == ["scenario.yaml", "tuned.yaml"]


@pytest.mark.parametrize(
    "url",
    [
        "http://me:hunter2@host.invalid/a.tar?sig=SIGNED",
        f"http://me:hunter2{'x' * 60}@host.invalid/a.tar",
        "http//me:hunter2@host.invalid/a.tar?sig=SIGNED",
        "me:hunter2@host.invalid/a.tar?sig=SIGNED",
        "http://me:it's hunter2@[host.invalid/a.tar?sig=SIGNED",
    ],
)
def test_a_url_in_the_wrong_place_is_not_repeated(scenario, url):
    """These URLs are never requested."""
    given = save_scenario(scenario, "given.yaml")
    keys = "batch_size stream learners case stream.sequence stream.order"
    for key in *keys.split(), "stream.domains.a.keys", "model.checkpoint", "model.class_names":
        with pytest.raises(InputError) as caught:
            streamtta.check(given, overrides={key: f'"{url}"'})
        assert not SECRETS.search(str(caught.value)), key
    for text in f'"{url}": 1', f'"{url}": 1\n"{url}": 2', f"stream: {{root: {url}{{0}}}}", "":
        with pytest.raises(InputError) as caught:
            streamtta.check(write("given.yaml", text) if text else url)
        assert not SECRETS.search(str(caught.value)), text
    for words in ["--set", url], ["--set", url.partition("=")[0]], ["--set", "stream.root", url]:
        assert command("run", "quickstart", *words).exit_code == 2
