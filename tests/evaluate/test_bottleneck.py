from types import SimpleNamespace

import pytest

import streamtta
from streamtta.evaluate import loading as bottleneck
from streamtta.stream.loader import Effort

DECODING = Effort(seconds=1, files=0.1)


@pytest.fixture(autouse=True)
def four_cores_and_no_advice_yet(monkeypatch, caplog):
    caplog.set_level("INFO", "streamtta")
    monkeypatch.setattr(bottleneck, "usable_cores", lambda: 4)
    monkeypatch.setattr(bottleneck, "_given", set())


@pytest.fixture
def play(monkeypatch, caplog):
    """The advice in a run with these waits, whose steps take a second each."""
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(bottleneck, "time", clock)

    def arrivals(waits, effort):
        for wait in waits:
            clock.now += wait
            yield SimpleNamespace(loaded=SimpleNamespace(effort=effort))

    def play(waits, effort=DECODING, workers=1):
        caplog.clear()
        for _ in bottleneck.watched(arrivals(waits, effort), workers):
            clock.now += 1
        return caplog.messages

    return play


@pytest.mark.parametrize(
    ("effort", "workers", "advice"),
    [
        (DECODING, 1, "raise `workers` from 1, up to 4. Later learners"),
        (DECODING, 4, "more than its 4 cores"),
        (Effort(1, 0.1, cache_is_full=True), 1, "raise STREAMTTA_CACHE_GB"),
        (Effort(1, 0.9), 1, "fast local disk"),
    ],
)
def test_a_long_wait_is_told_once_with_what_to_change(play, effort, workers, advice):
    [message] = play([3] * 50, effort, workers)
    assert "75% of the time" in message
    assert advice in message
    assert not play([3] * 50, effort, workers)


@pytest.mark.parametrize("waits", [[0.2] * 100, [60] + [0] * 100, [3] * 3])
def test_small_waits_a_slow_start_and_short_runs_are_not_told(play, waits):
    assert not play(waits)


def test_a_slow_domain_is_noticed_late_in_a_run(play):
    assert len(play([0] * 1000 + [3] * 12)) == 1


def test_runs_are_watched(scenario, monkeypatch, caplog):
    monkeypatch.setattr(bottleneck, "_STRETCH_SECONDS", 1e-9)
    monkeypatch.setattr(bottleneck, "_WORTH_TELLING", 0)
    streamtta.run(scenario | {"workers": 0}, "out")
    assert "raise `workers` from 0" in caplog.text
