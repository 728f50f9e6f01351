"""Batches are loaded without taking a learner's cores, and slow loading is reported."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import streamtta
from streamtta.evaluate import loading
from streamtta.stream.loader import LoadStats

DECODING = LoadStats(seconds=1, file_seconds=0.1)


@pytest.fixture(autouse=True)
def four_cores_and_no_advice_yet(monkeypatch, caplog):
    caplog.set_level("INFO", "streamtta")
    monkeypatch.setattr(loading, "usable_cores", lambda: 4)
    monkeypatch.setattr(loading, "_advice_given", set())


@pytest.fixture
def play(monkeypatch, caplog):
    """This function returns the advice for a run with these waits and steps of one second."""
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(loading, "time", clock)

    def arrivals(waits, stats):
        for wait in waits:
            clock.now += wait
            yield None, SimpleNamespace(stats=stats), None

    def play(waits, stats=DECODING, workers=1):
        caplog.clear()
        for _ in loading.warn_if_loading_is_slow(arrivals(waits, stats), workers):
            clock.now += 1
        return caplog.messages

    return play


@pytest.mark.parametrize(
    ("stats", "workers", "advice"),
    [
        (DECODING, 1, "raise `workers` from 1, up to 4. Later learners"),
        (DECODING, 4, "more than its 4 cores"),
        (LoadStats(1, 0.1, cache_is_full=True), 1, "raise STREAMTTA_CACHE_GB"),
        (LoadStats(1, 0.9), 1, "fast local disk"),
    ],
)
def test_a_long_wait_is_told_once_with_what_to_change(play, stats, workers, advice):
    [message] = play([3] * 50, stats, workers)
    assert "75% of the time" in message
    assert advice in message
    assert not play([3] * 50, stats, workers)


@pytest.mark.parametrize("waits", [[0.2] * 100, [60] + [0] * 100, [3] * 3])
def test_small_waits_a_slow_start_and_short_runs_are_not_told(play, waits):
    assert not play(waits)


def test_a_slow_domain_is_noticed_late_in_a_run(play):
    assert len(play([0] * 1000 + [3] * 12)) == 1


def test_a_run_gives_the_advice(scenario, monkeypatch, caplog):
    monkeypatch.setattr(loading, "_WINDOW_SECONDS", 1e-9)
    monkeypatch.setattr(loading, "_SLOW_SHARE", 0)
    streamtta.run(scenario | {"workers": 0}, "out")
    assert "raise `workers` from 0" in caplog.text


class Loader:
    """This loader cannot load task 13."""

    def cache_for(self, data, seed):
        return None

    def load(self, segment, picks, cache, use_process):
        if picks == 13:
            raise OSError("unreadable")
        return SimpleNamespace(images=np.zeros((1, 2, 2, 3), np.uint8))


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_taking_turns_nothing_is_loaded_while_a_learner_works(workers):
    segment, loader, played = SimpleNamespace(data=None, seed=0), Loader(), []
    tasks = [SimpleNamespace(segment=segment, picks=lambda n=n: n) for n in range(20)]
    threads = set(threading.enumerate())

    def play():
        for task, _, _ in loading.load_tasks(
            tasks, loader, torch.device("cpu"), workers, take_turns=True
        ):
            assert set(threading.enumerate()) <= threads
            played.append(task.picks())

    with pytest.raises(OSError, match="unreadable"):
        play()
    assert played == list(range(13))
