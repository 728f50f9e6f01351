from pathlib import Path

import pytest
from helpers import encoded, rows, write_domain, write_tar

import streamtta
from streamtta import InputError
from streamtta.scenario.load import load_points
from streamtta.vision.corruptions import BENCHMARK_CORRUPTIONS


def test_the_shard_column_tells_apart_samples_with_the_same_key(scenario):
    for n in range(2):
        write_tar(f"d/{n}.tar", {"sample_0.png": encoded(n), "sample_0.cls": b"1"})
    scenario["stream"] = {"domains": {"d": {"shards": "d"}}, "sequence": "d", "order": "stored"}
    table = streamtta.run(scenario, "out").predictions()
    assert rows(table, "shard", "key") == [("0.tar", "sample_0"), ("1.tar", "sample_0")]


def test_probes_and_sweeps_open_a_domain_once(scenario, caplog):
    caplog.set_level("INFO", "streamtta")
    write_domain("d", 8, shard_size=4)
    scenario["stream"] = {"domains": {"d": {"shards": "d/{0..9999}.tar"}}, "sequence": "d"}
    scenario |= {"probes": {"domains": "d"}, "sweep": {"stream.order": ["stored", "by-class"]}}
    streamtta.run(scenario, "out")
    assert caplog.text.count("ends at 1.tar, after 2 shards") == 1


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
def test_an_impossible_stream_is_refused(scenario, stream, message):
    write_domain("two", 4, label=lambda n: n % 2)
    scenario["stream"] |= stream
    scenario["stream"]["domains"] |= {
        "two": {"shards": str(Path("two").absolute())},
        "ccc": {"base": "a", "ccc": {"accuracy": 0.1}},
    }
    with pytest.raises(InputError, match=message):
        streamtta.batches(scenario)


def test_all_is_the_15_corruptions_and_held_out_is_the_other_four(scenario):
    def kinds(name):
        domains = {"$k": {"each": {"k": name}, "shards": "a", "corrupt": "$k"}}
        stream = {"domains": domains, "sequence": [{"each": {"k": name}, "domain": "$k"}]}
        return load_points(scenario | {"stream": stream})[0].scenario.stream.used_domains

    assert kinds("all") == list(BENCHMARK_CORRUPTIONS) and len(BENCHMARK_CORRUPTIONS) == 15
    assert kinds("held-out") == ["speckle_noise", "gaussian_blur", "spatter", "saturate"]


@pytest.mark.parametrize(
    "by_class", [{"order": "by-class"}, {"order": {"dirichlet": 1}}, {"imbalance": {"ratio": 2}}]
)
def test_unlabelled_samples_are_played_but_not_arranged_by_class(by_class):
    write_domain("d", 6, label=lambda n: n % 3 - 1)
    stream = {"domains": {"d": {"shards": "d", "unlabelled": True}}, "sequence": ["d"]}
    assert sorted(next(streamtta.batches({"stream": stream})).labels) == [-1, -1, 0, 0, 1, 1]
    with pytest.raises(InputError, match="2 samples without a label"):
        streamtta.batches({"stream": stream | by_class})
