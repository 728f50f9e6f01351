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
from streamtta.vision import workers as processes
from streamtta.vision.corruptions import EVERY_KIND, Corruption
from streamtta.vision.decode import UnreadableImageError
from streamtta.vision.preprocessing import Preprocessing
from streamtta.vision.render import Original, render
from streamtta.vision.workers import render_in_process

SIZING = Preprocessing(resize=40), (40, 40)
ORIGINALS = [
    Original(encoded(seed, side=48), None, [Corruption(kind, 5)], seed)
    for seed, kind in enumerate(EVERY_KIND)
]


def agrees(originals=ORIGINALS[:2]):
    there, here = (list(each(originals, *SIZING)) for each in (render_in_process, render))
    return np.array_equal(there, here)


def test_a_process_gives_the_very_same_pixels(monkeypatch):
    monkeypatch.setattr(processes, "_GROUP_BYTES", 30_000)
    assert agrees(ORIGINALS)
    [problem] = render_in_process([Original(b"no image", None, [], 0)], *SIZING)
    assert isinstance(problem, UnreadableImageError)


def test_images_that_were_left_do_not_reach_the_next_caller():
    next(render_in_process(ORIGINALS[2:5], *SIZING))
    assert agrees()


def test_a_process_that_dies_is_reported_and_replaced():
    assert agrees()
    worker = processes._idle.pop()
    worker._process.kill()
    worker._process.wait()
    with pytest.raises(OSError, match="status -9; if memory ran out, lower `workers`"):
        list(worker.render(ORIGINALS, *SIZING))
    processes._idle.append(worker)
    assert agrees()


def test_a_process_outlasts_the_signals_that_a_run_defers():
    assert agrees()
    worker = processes._idle[-1]
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR2:
        worker._process.send_signal(number)
    assert agrees()
    assert worker.is_alive


def test_other_code_on_disk_is_not_used(monkeypatch):
    monkeypatch.setattr(processes, "_idle", [])
    monkeypatch.setattr(processes, "renderer_version", lambda: "as it was on import")
    with pytest.raises(InputError, match="has changed since this program started, so restart it"):
        agrees()
    assert not processes._idle


def test_a_process_that_cannot_start_is_an_error(monkeypatch):
    monkeypatch.setattr(processes, "_idle", [])
    monkeypatch.setattr(sys, "executable", "missing-python")
    with pytest.raises(InputError, match=r"cannot start a process .* `workers: 0` needs none"):
        agrees()


def test_an_unclear_range_stops_the_run_and_is_no_image_to_skip():
    file = io.BytesIO()
    Image.fromarray(np.full((4, 4), 3000, np.uint16)).save(file, "PNG")
    with pytest.raises(InputError, match=r"`pixel_range: \[0, 4095\]`"):
        list(render_in_process([Original(file.getvalue(), None, [], 0)], *SIZING))
    assert agrees()


def test_a_script_needs_no_guard_and_its_kill_leaves_no_process():
    write("numpy.py", "raise SystemExit('the working folder must not shadow a library')")
    script = """
import os
from streamtta.vision.preprocessing import Preprocessing
from streamtta.vision.workers import Original, _idle, render_in_process
list(render_in_process([Original(b"", None, [], 0)], Preprocessing(), (1, 1)))
print(len(_idle), flush=True)
os.kill(os.getpid(), 9)
"""
    command = [sys.executable, write("own/script.py", script)]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    # This waits until every process that shares the script's stderr has ended.
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr, done.returncode) == ("1\n", "", -9)
