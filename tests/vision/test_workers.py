"""Worker processes render the same pixels as the program itself, and do not outlive it."""

import io
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import REPOSITORY, encoded, write
from PIL import Image

from streamtta import InputError
from streamtta.vision import workers
from streamtta.vision.corruptions import ALL_CORRUPTIONS, Corruption
from streamtta.vision.decode import UnreadableImageError
from streamtta.vision.preprocessing import Preprocessing
from streamtta.vision.render import render
from streamtta.vision.workers import render_in_worker

SIZING = Preprocessing(resize=40), (40, 40)
CALLS = [
    (encoded(seed, side=48), None, [Corruption(kind, 5)], seed, *SIZING)
    for seed, kind in enumerate(ALL_CORRUPTIONS)
]


def agrees(calls=CALLS[:2]):
    """Tell whether a worker renders the same pixels as this process."""
    return np.array_equal(list(render_in_worker(calls)), [render(*call) for call in calls])


def test_a_process_gives_the_very_same_pixels(monkeypatch):
    monkeypatch.setattr(workers, "_GROUP_BYTES", 30_000)
    assert agrees(CALLS)


def test_a_process_returns_the_error_of_an_unreadable_image():
    [problem] = render_in_worker([(b"no image", None, [], 0, *SIZING)])
    assert isinstance(problem, UnreadableImageError)


def test_unread_images_do_not_reach_the_next_caller():
    next(render_in_worker(CALLS[2:5]))
    assert agrees()


def test_a_process_that_dies_is_reported_and_replaced():
    assert agrees()
    worker = workers._idle.pop()
    worker._process.kill()
    worker._process.wait()
    with pytest.raises(OSError, match="status -9; if memory ran out, lower `workers`"):
        list(worker.render(CALLS))
    workers._idle.append(worker)
    assert agrees()


def test_a_process_outlasts_the_signals_that_a_run_defers():
    assert agrees()
    worker = workers._idle[-1]
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR2:
        worker._process.send_signal(number)
    assert agrees()
    assert worker.is_alive


def test_a_worker_refuses_code_that_changed_after_the_program_started(monkeypatch):
    monkeypatch.setattr(workers, "_idle", [])
    monkeypatch.setattr(workers, "renderer_version", lambda: "as it was on import")
    with pytest.raises(InputError, match="has changed since this program started, so restart it"):
        agrees()
    assert not workers._idle


def test_a_process_that_cannot_start_is_an_error(monkeypatch):
    monkeypatch.setattr(workers, "_idle", [])
    monkeypatch.setattr(sys, "executable", "missing-python")
    with pytest.raises(InputError, match=r"cannot start a process .* `workers: 0` needs none"):
        agrees()


def test_an_unclear_range_stops_the_run_instead_of_skipping_the_image():
    file = io.BytesIO()
    Image.fromarray(np.full((4, 4), 3000, np.uint16)).save(file, "PNG")
    with pytest.raises(InputError, match=r"`pixel_range: \[0, 4095\]`"):
        list(render_in_worker([(file.getvalue(), None, [], 0, *SIZING)]))
    assert agrees()


def test_a_script_needs_no_guard_and_its_kill_leaves_no_process():
    write("numpy.py", "raise SystemExit('the working folder must not shadow a library')")
    script = """
import os
from streamtta.vision.preprocessing import Preprocessing
from streamtta.vision.workers import _idle, render_in_worker
list(render_in_worker([(b"", None, [], 0, Preprocessing(), (1, 1))]))
print(len(_idle), flush=True)
os.kill(os.getpid(), 9)
"""
    command = [sys.executable, write("own/script.py", script)]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    # This waits until every process that shares the script's stderr has ended.
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr, done.returncode) == ("1\n", "", -9)
