"""CCC, continual dynamic change, and chains over classes."""

import json
import shutil
from collections import Counter
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_domain
from torch import nn

import streamtta
from streamtta import InputError
from streamtta.evaluate import calibration
from streamtta.scenario.load import load_points
from streamtta.store.folder import find_runs
from streamtta.store.images import Images
from streamtta.stream import plan
from streamtta.stream.arrangement import uniform_visits
from streamtta.stream.ccc import Ccc, Walk
from streamtta.stream.data import StreamData
from streamtta.stream.definition import Stream
from streamtta.vision.corruptions import KINDS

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


def test_the_walk_is_continuous_and_takes_each_corruption_once_a_round():
    walk = Walk(Ccc(accuracy=0.4, transition=100, paths=PATHS), seed=0)
    levels = [Counter({c.kind: c.severity for c in walk.at(n)[1]}) for n in range(6000)]
    assert max(abs(a[kind] - b[kind]) for a, b in pairwise(levels) for kind in a | b) <= 0.0601
    alone = [walk.at(n)[0] for n in range(0, 6000, 100)]
    assert all(one != other for one, other in pairwise(alone))
    assert all(len(set(alone[n : n + 3])) == 3 for n in range(0, 60, 3))
    assert {tuple((+level).items()) for level in levels[::100]} == {
        (("fog", 2),),
        (("snow", 4),),
        (("frost", 1),),
    }
    assert {"fog": 2, "snow": 3} in levels[50::100]
    other = Walk(Ccc(accuracy=0.4, transition=100, paths=PATHS), seed=1)
    assert [other.at(n)[0] for n in range(0, 6000, 100)] != alone


@pytest.mark.parametrize("order", ["shuffled", "stored"])
def test_ccc_goes_on_through_passes_and_segments(world, order):
    whole = picks(world, {"domain": "ccc", "samples": 120}, order=order)
    parts = picks(world, {"domain": "ccc", "samples": 30, "repeat": 4}, order=order)
    assert [pick[:4] for pick in parts] == [pick[:4] for pick in whole]
    assert sorted(pick.number for pick in whole[80:]) == list(range(40))
    walked = picks(world, {"markov": ["ccc", "b"], "stay": 1, "samples": 120}, order=order)
    assert walked == whole
    worse = picks(world, "worse")[5].corruptions
    assert worse == [*whole[5].corruptions, ("pixelate", 5, None)]


def test_a_stream_of_millions_seeks(world):
    ccc = Ccc(accuracy=0.4, transition=10, paths=PATHS)
    (last,) = picks(world, {"domain": "ccc", "samples": 100_000_000}, rows=[99_999_999])
    assert (last.nearest, last.corruptions) == Walk(ccc, 0).at(99_999_999)


class Brightest(nn.Module):
    """Right on clean images, whose class is their brightest channel. Noise sways one pixel."""

    def forward(self, images):
        return images[:, :, 0, 0]


@pytest.fixture
def noisy(monkeypatch):
    monkeypatch.setenv("STREAMTTA_CACHE", "cache")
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


def test_ccc_holds_the_accuracy_whatever_is_cached(noisy, monkeypatch):
    first = streamtta.run(noisy, "out", model=Brightest()).predictions()
    right = np.equal(first["label"], first["prediction"])
    assert right.mean() == pytest.approx(0.55, abs=0.05)
    assert set(first["domain"].to_pylist()) == {"ccc gaussian_noise", "ccc speckle_noise"}
    images = Images(find_runs(Path("out"))[0]).at(list(range(20)))
    assert [image[0, 0].argmax() for image in images] == first["prediction"].to_pylist()[:20]

    monkeypatch.delattr(calibration, "_Grader")
    assert streamtta.run(noisy, "warm", model=Brightest()).predictions() == first

    shutil.rmtree("cache")  # and the stored runs tell the paths
    streamtta.run(noisy | {"seeds": [0, 1]}, "out", model=Brightest())
    stored = json.loads(Path("out/source/seed-0/run.json").read_text())["data"]
    batch = next(streamtta.batches({"stream": stored}))
    assert torch.equal(batch.images[0].permute(1, 2, 0), torch.from_numpy(images[0]))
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
    upside_down = nn.Sequential(Brightest(), nn.Linear(3, 3, bias=False))
    upside_down[1].weight.data = -torch.eye(3)
    with pytest.raises(InputError, match="only 0% without corruptions"):
        streamtta.check(noisy, model=upside_down)


@pytest.mark.parametrize("seed", range(3))
def test_dynamic_change_visits_each_domain_once_a_slot_in_whole_blocks(world, seed):
    taken = picks(world, {"cdc": ["a", "b", "c"], "samples": 72, "dwell": 4, "slots": 2}, seed)
    visits = [(name, len(list(run))) for name, run in groupby(pick.domain for pick in taken)]
    assert len({pick[1:3] for pick in taken}) == 72
    assert Counter(pick.domain for pick in taken) == dict.fromkeys("abc", 24)
    assert 3 < len(visits) <= 6
    assert all(length % 4 == 0 for _, length in visits)
    assert len(picks(world, {"cdc": ["a", "b"], "dwell": 7}, seed)) == 40 + 25


def test_uniform_visits_take_any_number_of_the_blocks_that_are_left(world):
    entry = {"cdc": ["a", "b"], "lengths": "uniform", "dwell": 7}
    assert len({pick[1:3] for pick in picks(world, entry)}) == 40 + 25
    rng = np.random.default_rng(0)
    drawn = Counter(tuple(uniform_visits([3, 2], 2, rng).tolist()) for _ in range(800))
    expected = {(0, 0, 0, 1, 1): 300, (0, 0, 1, 1, 0): 100, (1, 1, 0, 0, 0): 400}
    assert dict(drawn) == pytest.approx(expected, abs=35)


def test_classes_keep_to_their_chain_while_the_domains_change(world):
    entry = {"markov": ["a", "b"], "stay": 0.5, "samples": 20_000, "order": {"markov": 0.9}}
    taken = picks(world, entry)
    moves = Counter(pairwise(pick.number % 4 for pick in taken))
    for (one, other), count in moves.items():
        assert count / 5000 == pytest.approx(0.9 if one == other else 0.1 / 3, rel=0.25)
    assert sum(moves[n, n] for n in range(4)) / 20_000 == pytest.approx(0.9, abs=0.01)
    zeros = [pick.number for pick in taken if pick.domain == "a" and pick.number % 4 == 0]
    assert sorted(zeros[:10]) == list(range(0, 40, 4))

    sizes = Counter(pick.number % 4 for pick in picks(world, entry, imbalance={"ratio": 8}))
    assert sorted(sizes.values()) == pytest.approx(np.array([1, 2, 4, 8]) * 20_000 / 15, rel=0.15)


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        ({"order": {"markov": 1}}, "order.markov: expected a number less than 1"),
        ({"order": {"dirichlet": 0}}, "order.dirichlet: expected a number greater than 0"),
        ({"order": {"markov": 0.5}, "imbalance": {"ratio": 10}}, "needs `markov: 0.9` or more"),
        ({"order": {"markov": 0.5}, "sequence": {"mix": ["a", "two"]}}, "the same in each domain"),
        ({"sequence": {"mix": ["a", "b"], "slots": 2}}, "`slots` does not go with `mix`"),
        ({"sequence": {"cdc": ["a", "b"], "lengths": "uniform", "delta": 2}}, "`delta` does not"),
        ({"sequence": {"domain": "ccc", "severity": 1}}, "chooses its own severities"),
    ],
)
def test_refusals(scenario, stream, message):
    write_domain("two", 4, label=lambda n: n % 2)
    scenario["stream"] |= stream
    scenario["stream"]["domains"] |= {
        "two": {"shards": str(Path("two").absolute())},
        "ccc": {"base": "a", "ccc": {"accuracy": 0.1}},
    }
    with pytest.raises(InputError, match=message):
        streamtta.batches(scenario)


def test_all_stays_the_fifteen_beside_the_four_held_out(scenario):
    def kinds(name):
        domains = {"$k": {"each": {"k": name}, "shards": "a", "corrupt": "$k"}}
        stream = {"domains": domains, "sequence": [{"each": {"k": name}, "domain": "$k"}]}
        return load_points(scenario | {"stream": stream})[0].scenario.stream.used_domains

    assert kinds("all") == list(KINDS) and len(KINDS) == 15
    assert kinds("held-out") == ["speckle_noise", "gaussian_blur", "spatter", "saturate"]
