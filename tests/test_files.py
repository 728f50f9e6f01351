"""Outputs are written atomically, and never replace a file that streamtta did not write."""

import errno
import os
import resource
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from streamtta.cache import cache_file
from streamtta.errors import InputError
from streamtta.files import atomic_folder, atomic_write, check_output, content_matches


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def write(path: Path, content: bytes = b"new", private: bool = False) -> None:
    with atomic_write(path, private) as file:
        file.write(content)


def mode(path: Path) -> int:
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("kept", [0o600, 0o664])
@pytest.mark.parametrize("private", [False, True])
def test_a_link_is_followed_and_the_mode_stays(tmp_path, kept, private):
    (real := tmp_path / "real").write_bytes(b"old")
    real.chmod(kept)
    (link := tmp_path / "link").symlink_to("real")
    write(link, private=private)
    assert (link.is_symlink(), real.read_bytes(), mode(real)) == (True, b"new", kept)


def test_new_private_outputs_and_the_cache_are_for_their_owner_alone(tmp_path, monkeypatch):
    write(tmp_path / "table")
    with atomic_write(tmp_path / "images", private=True):
        assert [mode(path) for path in tmp_path.glob(".*.partial")] == [0o600]
    with atomic_folder(tmp_path / "shards", private=True) as staged:
        assert staged.name == "shards"
    monkeypatch.setenv("STREAMTTA_CACHE", str(tmp_path / "cache"))
    cache_file("shards", "a URL", ".tar")
    modes = {path.name: mode(path) for path in tmp_path.iterdir()}
    assert modes == {"table": 0o644, "images": 0o600, "shards": 0o700, "cache": 0o700}
    assert mode(tmp_path / "cache/shards") == 0o700


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe)
        assert (reader.read(), pipe.is_fifo()) == (b"new", True)


KILLED = """
import os, pathlib, sys
from streamtta.files import atomic_folder, atomic_write
folder = pathlib.Path(sys.argv[1])
with atomic_write(folder / "a") as file, atomic_folder(folder / "b") as staged:
    (staged / "0.tar").write_bytes(b"half")
    os.kill(os.getpid(), 9)
"""


def test_what_a_killed_writer_left_is_cleared_and_live_writers_are_spared(tmp_path):
    (tmp_path / ".mine.partial").write_bytes(b"the user's")
    with atomic_write(tmp_path / "slow") as slow, atomic_folder(tmp_path / "packed") as staged:
        slow.write(b"slow")
        (staged / "0.tar").write_bytes(b"whole")
        before = set(os.listdir(tmp_path))
        assert subprocess.run([sys.executable, "-c", KILLED, tmp_path]).returncode == -9
        assert len(set(os.listdir(tmp_path)) - before) == 3
        write(tmp_path / "next")
        assert set(os.listdir(tmp_path)) - before == {"next"}
    assert sorted(os.listdir(tmp_path)) == [".mine.partial", "next", "packed", "slow"]
    assert (tmp_path / "slow").read_bytes() == b"slow"
    assert (tmp_path / "packed/0.tar").read_bytes() == b"whole"


def test_a_disk_without_room_gives_an_os_error_and_keeps_the_old_file(tmp_path):
    write(path := tmp_path / "model.pt", b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError) as caught, atomic_write(path) as file:
            torch.save(torch.zeros(100_000), file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert (os.listdir(tmp_path), path.read_bytes()) == (["model.pt"], b"old")


def test_only_an_earlier_output_of_the_same_kind_may_be_replaced(tmp_path):
    is_report = content_matches(rb"\Alearner,")
    for name, content in {"report": b"learner,error", "empty": b"", "labels": b"id,label"}.items():
        write(tmp_path / name, content)
    for name in "new", "report", "empty":
        check_output(tmp_path / name, is_report, [tmp_path / "labels", "no such file"])
    with pytest.raises(InputError, match="labels exists, and is not an earlier output"):
        check_output(tmp_path / "labels", is_report)
    with pytest.raises(InputError, match="labels exists, and is not an earlier output"):
        check_output(tmp_path / "labels", lambda path: torch.load(path, weights_only=True))
    os.link(tmp_path / "report", tmp_path / "other name")
    with pytest.raises(InputError, match="is an input of this command"):
        check_output(tmp_path / "report", is_report, [tmp_path / "other name"])
    with pytest.raises(InputError, match="is a folder"):
        check_output(tmp_path, is_report)
