"""These tests cover CCC's walk through the corruptions, and its calibration."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import streamtta
from streamtta import InputError
from streamtta.evaluate import calibration
from streamtta.store.folder import find_runs
from streamtta.store.images import Images
from streamtta.stream import plan
from streamtta.stream.ccc import Ccc, Walk
from streamtta.stream.data import StreamData
from streamtta.stream.definition import Stream

PATHS = {
    "fog": {"snow": [[2, 0], [2, 3], [0, 4]], "frost": [[2, 0], [0, 1]]},
    "snow": {"frost": [[4, 0], [0, 1]]},
}


def picks(world, entry, seed=0, rows=None, **more):
    domains = {name: {"shards": name} for name in "abc"}
    domains["ccc"] = {"base": "a", "ccc": {"accuracy": 0.4, "transition": 10, "paths": PATHS}}
    domains["worse"] = {"base": "ccc", "corrupt": "pixelate"}
    data = StreamData(Stream(root=str(world), domains=domains, sequence=entry, **more))
    return [p for part in plan.segments(data, seed) for p in part.picks(rows or range(part.size))]


def walk(seed=0):
    return Walk(Ccc(accuracy=0.4, transition=100, paths=PATHS), seed)


def severities_at(position):
    """Return the severity of each corruption that is present at this position."""
    return {each.kind: each.severity for each in walk().at(position)[1] if each.severity}


def corruptions_in_turn(seed=0):
    return [walk(seed).at(position)[0] for position in range(0, 6000, 100)]


def test_severities_change_in_small_steps():
    for before, after in pairwise(map(severities_at, range(6000))):
        assert all(abs(before.get(k, 0) - after.get(k, 0)) <= 0.0601 for k in before | after)


def test_each_corruption_comes_once_a_round_and_never_follows_itself():
    kinds = corruptions_in_turn()
    assert all(sorted(kinds[n : n + 3]) == ["fog", "frost", "snow"] for n in range(0, 60, 3))
    assert all(one != other for one, other in pairwise(kinds))


def test_a_transition_starts_with_one_corruption_alone():
    starts = {tuple(severities_at(position).items()) for position in range(0, 6000, 100)}
    assert starts == {(("fog", 2),), (("snow", 4),), (("frost", 1),)}


def test_a_transition_passes_through_the_calibrated_points():
    assert {"fog": 2, "snow": 3} in map(severities_at, range(50, 6000, 100))


def test_the_seed_decides_the_order_of_the_corruptions():
    assert corruptions_in_turn(seed=0) != corruptions_in_turn(seed=1)


@pytest.mark.parametrize("order", ["shuffled", "stored"])
def test_ccc_goes_on_through_passes_and_segments(world, order):
    whole = picks(world, {"domain": "ccc", "samples": 120}, order=order)
    parts = picks(world, {"domain": "ccc", "samples": 30, "repeat": 4}, order=order)
    assert [pick._replace(segment=0) for pick in parts] == whole
    assert sorted(pick.number for pick in whole[80:]) == list(range(40))


@pytest.mark.parametrize("order", ["shuffled", "stored"])
def test_ccc_is_the_same_within_a_markov_walk(world, order):
    alone = picks(world, {"domain": "ccc", "samples": 120}, order=order)
    assert picks(world, {"markov": ["ccc", "b"], "stay": 1, "samples": 120}, order=order) == alone


def test_a_domain_based_on_ccc_adds_its_corruption_last(world):
    expected = [*picks(world, "ccc")[5].corruptions, ("pixelate", 5, None)]
    assert picks(world, "worse")[5].corruptions == expected


def test_a_pick_far_into_a_long_stream_is_computed_directly(world):
    ccc = Ccc(accuracy=0.4, transition=10, paths=PATHS)
    (last,) = picks(world, {"domain": "ccc", "samples": 100_000_000}, rows=[99_999_999])
    assert (last.nearest_corruption, last.corruptions) == Walk(ccc, 0).at(99_999_999)


class Brightest(nn.Module):
    """This model answers with the first pixel's brightest channel, so noise can mislead it."""

    def forward(self, images):
        return images[:, :, 0, 0]


@pytest.fixture
def noisy(monkeypatch, tmp_path_factory):
    """Return a scenario of two kinds of noise. Its tests share a cache, and so one calibration."""
    monkeypatch.setenv("STREAMTTA_CACHE", str(tmp_path_factory.getbasetemp() / "ccc-cache"))
    labels = np.arange(33) % 3
    Path("raw").mkdir()
    np.save(
        "raw/clean.npy", np.tile(120 + 20 * np.eye(3, dtype="u1")[labels, None, None], (2, 2, 1))
    )
    np.save("raw/labels.npy", labels)
    streamtta.pack("raw", "data")
    kinds = ["gaussian_noise", "speckle_noise"]
    ccc = {"accuracy": 0.55, "transition": 100, "corruptions": kinds, "scale": 224}
    domains = {"clean": {"shards": "data"}, "ccc": {"base": "clean", "ccc": ccc}}
    stream = {"domains": domains, "sequence": {"domain": "ccc", "samples": 400}}
    return {"stream": stream, "learners": "source", "batch_size": 200}


@pytest.fixture
def predictions(noisy):
    """Calibrate and play the stream into the folder `out`, and return its predictions."""
    return streamtta.run(noisy, "out", model=Brightest()).predictions()


def test_a_run_holds_the_accuracy_and_its_images_can_be_made_again(predictions):
    is_right = np.equal(predictions["label"], predictions["prediction"])
    assert is_right.mean() == pytest.approx(0.55, abs=0.05)
    assert set(predictions["domain"].to_pylist()) == {"ccc gaussian_noise", "ccc speckle_noise"}
    images = Images(find_runs(Path("out"))[0]).at(list(range(20)))
    assert [image[0, 0].argmax() for image in images] == predictions["prediction"].to_pylist()[:20]


def test_calibration_is_reused_from_the_cache_or_the_results_folder(
    noisy, predictions, monkeypatch
):
    monkeypatch.delattr(calibration, "_Grader")
    assert streamtta.run(noisy, "warm", model=Brightest()).predictions() == predictions
    monkeypatch.setenv("STREAMTTA_CACHE", "empty-cache")
    streamtta.run(noisy | {"seeds": [0, 1]}, "out", model=Brightest())


def test_the_paths_in_a_runs_record_define_its_stream(noisy, predictions, monkeypatch):
    stored = json.loads(Path("out/source/seed-0/run.json").read_text())["data"]
    (image,) = Images(find_runs(Path("out"))[0]).at([0])
    monkeypatch.setenv("STREAMTTA_CACHE", "empty-cache")
    batch = next(streamtta.batches({"stream": stored}))
    assert torch.equal(batch.images[0].permute(1, 2, 0), torch.from_numpy(image))

    stored["domains"]["ccc"]["ccc"]["paths"]["speckle_noise"]["gaussian_noise"][1] = [1, 1]
    with pytest.raises(InputError, match="the stream's data changed"):
        streamtta.run(noisy | {"stream": stored}, "out", model=Brightest())


def test_a_listed_corruption_that_is_too_weak_stops(noisy):
    noisy["stream"]["domains"]["ccc"]["ccc"]["corruptions"].append("pixelate")
    with pytest.raises(InputError, match="pixelate cannot bring the model down"):
        streamtta.run(noisy, "out", model=Brightest())


def test_an_accuracy_out_of_reach_is_refused(noisy):
    with pytest.raises(InputError, match=r"ccc\.accuracy: no two corruptions bring the model"):
        streamtta.check(noisy, overrides={"stream.domains.ccc.ccc.accuracy": 0}, model=Brightest())


def test_a_model_that_starts_below_the_accuracy_is_refused(noisy):
    upside_down = nn.Sequential(Brightest(), nn.Linear(3, 3, bias=False))
    upside_down[1].weight.data = -torch.eye(3)
    with pytest.raises(InputError, match="only 0% without corruptions"):
        streamtta.check(noisy, model=upside_down)
