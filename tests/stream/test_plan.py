from collections import Counter
from itertools import groupby, islice, pairwise

import numpy as np
import pytest
import torch
from helpers import CLASSES, write_domain
from hypothesis import given
from hypothesis import strategies as st

import streamtta
from streamtta.shards.samples import Samples
from streamtta.stream import plan
from streamtta.stream.data import StreamData
from streamtta.stream.definition import Stream

SIZES = {"a": 40, "b": 25, "c": 60}

names, counts = st.sampled_from("abc"), st.integers(1, 25)
pairs = st.lists(names, min_size=2, max_size=2, unique=True)
orders = st.sampled_from(["shuffled", "stored", "by-class", {"dirichlet": 0.1}])
segments = st.one_of(
    names,
    st.fixed_dictionaries({"domain": names, "samples": counts}, optional={"order": orders}),
    st.fixed_dictionaries({"mix": pairs}, optional={"samples": counts}),
    st.fixed_dictionaries({"ramp": pairs, "samples": counts}),
    st.fixed_dictionaries({"markov": pairs, "samples": st.integers(1, 200), "stay": st.just(0.8)}),
)
groups = st.recursive(
    segments,
    lambda inner: st.fixed_dictionaries(
        {
            "sequence": st.lists(inner, min_size=1, max_size=3),
            "repeat": st.integers(1, 3),
            "shuffle": st.booleans(),
        }
    ),
    max_leaves=4,
)
sequences, seeds = st.lists(groups, min_size=1, max_size=3), st.integers(0, 99)


def opened(world, sequence, **more):
    domains = {name: {"shards": name} for name in SIZES} | {"fog": {"base": "c", "corrupt": "fog"}}
    return StreamData(Stream(root=str(world), domains=domains, sequence=sequence, **more))


def steps(data, seed=0, batch_size=7, start=0):
    return [segment.picks(rows) for segment, rows in plan.steps(data, seed, batch_size, start)]


def picks(data, seed=0):
    return [pick for step in steps(data, seed) for pick in step]


@given(sequences, orders, seeds)
def test_counts_are_exact_and_no_segment_repeats_a_sample(world, sequence, order, seed):
    data = opened(world, sequence, order=order)
    assert [pick.position for pick in picks(data, seed)] == list(range(data.size))
    for segment in plan.segments(data, seed):
        entry, taken = segment.entry, segment.picks(range(segment.size))
        assert len(taken) == (entry.samples or sum(SIZES[name] for name in entry.domains))
        assert all(0 <= pick.number < SIZES[pick.domain] for pick in taken)
        assert entry.markov or len({pick[1:3] for pick in taken}) == len(taken)


@given(sequences, orders, seeds, st.integers(1, 30), st.integers(0, 20))
def test_starting_at_a_later_step_gives_the_same_picks(world, sequence, order, seed, size, start):
    data = opened(world, sequence, order=order)
    whole = steps(data, seed, size)
    assert steps(opened(world, sequence, order=order), seed, size, start) == whole[start:]
    assert [pick for step in whole for pick in step] == picks(data, seed)


@given(st.lists(st.integers(1, 20), min_size=3, max_size=3), orders, seeds)
def test_a_pass_goes_on_across_segments(world, sizes, order, seed):
    sequence = [{"domain": "c", "samples": size} for size in sizes]
    taken = picks(opened(world, sequence, order=order), seed)
    assert len({pick.number for pick in taken}) == sum(sizes)


def test_a_walk_uses_up_a_pass_before_it_repeats_a_sample(world):
    taken = picks(opened(world, [{"markov": ["a", "b"], "stay": 0.5, "samples": 150, "repeat": 2}]))
    numbers = [pick.number for pick in taken if pick.domain == "b"]
    assert all(sorted(numbers[n : n + 25]) == list(range(25)) for n in range(0, 100, 25))


@given(seeds, st.integers(0, 3), st.integers(1, 30), st.integers(1, 20))
def test_pixels_depend_on_neither_workers_nor_shard_size_nor_batch_size(
    tmp_path_factory, seed, workers, shard_size, batch_size
):
    def pixels(shard_size, **settings):
        folder = tmp_path_factory.mktemp("shards")
        write_domain(folder, 12, shard_size=shard_size)
        domains = {"d": {"shards": str(folder), "corrupt": ["fog", "shot_noise"]}}
        scenario = {"stream": {"domains": domains, "sequence": ["d", "d"]}, **settings}
        return torch.cat([batch.images for batch in streamtta.batches(scenario, seed=seed)])

    assert torch.equal(pixels(shard_size, workers=workers, batch_size=batch_size), pixels(12))


def test_batches_end_at_segment_boundaries(world):
    batches = steps(opened(world, ["b", "a"]), batch_size=24)
    assert [len(batch) for batch in batches] == [24, 1, 24, 16]


def test_a_mix_follows_its_weights(world):
    taken = picks(opened(world, [{"mix": ["a", "c"], "weights": [1, 3], "samples": 60}]))
    assert Counter(pick.domain for pick in taken) == {"a": 15, "c": 45}
    assert len(list(groupby(pick.domain for pick in taken))) > 10


def test_a_shuffle_is_new_for_every_round_and_seed(world):
    data = opened(world, [{"sequence": ["a", "b", "c"], "shuffle": True, "repeat": 8}])
    first, second = (
        "".join(part.entry.name for part in plan.segments(data, seed)) for seed in (0, 1)
    )
    rounds = {first[n : n + 3] for n in range(0, 24, 3)}
    assert first != second
    assert len(rounds) > 1
    assert all(sorted(names) == ["a", "b", "c"] for names in rounds)


def test_by_class_sorts_a_mix_as_a_whole(world):
    labels = [
        p.number % CLASSES for p in picks(opened(world, [{"mix": ["a", "b"]}], order="by-class"))
    ]
    assert labels == sorted(labels)


@pytest.mark.parametrize("shift", [False, True])
def test_imbalance_has_its_ratio_and_may_shift(world, shift):
    data = opened(
        world, [{"domain": "c", "samples": 15, "repeat": 6}], imbalance={"ratio": 8, "shift": shift}
    )
    tallies = [Counter(p.number % CLASSES for p in step) for step in steps(data, batch_size=15)]
    assert all(sorted(tally.values()) == [1, 2, 4, 8] for tally in tallies)
    assert any(one != other for one, other in pairwise(tallies)) == shift


def test_severity_ramps_over_a_segment(world):
    taken = picks(opened(world, [{"domain": "fog", "samples": 9, "severity": [1, 5]}]))
    assert [pick.corruptions[0].severity for pick in taken] == list(np.linspace(1, 5, 9))


def test_too_many_samples_is_an_error_that_gives_the_size(world):
    with pytest.raises(streamtta.InputError, match="26 samples of 'b', which holds 25"):
        opened(world, [{"domain": "b", "samples": 26}])


def test_a_long_plan_is_lazy(world):
    data = opened(world, [{"repeat": 400_000, "sequence": ["a", "c"]}])
    assert data.size == 40_000_000
    assert [part.start for part in islice(plan.segments(data, 0), 3)] == [0, 40, 100]


def test_planning_a_repeated_mix_is_linear_in_its_domains(world, monkeypatch):
    domains = {"a": {"shards": "a"}} | {f"d{n}": {"base": "a"} for n in range(1000)}
    sequence = [{"mix": list(domains), "repeat": 3}]
    data = StreamData(Stream(root=str(world), domains=domains, sequence=sequence))
    asked, count_up_to = [], Samples.count_up_to
    monkeypatch.setattr(
        Samples, "count_up_to", lambda *given: asked.append(1) or count_up_to(*given)
    )
    assert [part.start for part in plan.segments(data, 0)] == [0, 40_040, 80_080]
    assert len(asked) < 10 * len(domains)


@pytest.mark.parametrize("seed", range(3))
def test_cdc_visits_each_domain_once_a_slot_in_whole_blocks(world, seed):
    entry = {"cdc": ["a", "b", "c"], "samples": 72, "dwell": 4, "slots": 2}
    taken = picks(opened(world, [entry]), seed)
    visits = [len(list(run)) for _, run in groupby(pick.domain for pick in taken)]
    assert len({(pick.domain, pick.number) for pick in taken}) == 72
    assert Counter(pick.domain for pick in taken) == {"a": 24, "b": 24, "c": 24}
    assert 3 < len(visits) <= 6
    assert all(length % 4 == 0 for length in visits)


@pytest.mark.parametrize("lengths", ["dirichlet", "uniform"])
@pytest.mark.parametrize("seed", range(3))
def test_cdc_plays_every_sample_once_even_if_the_last_block_is_short(world, lengths, seed):
    taken = picks(opened(world, [{"cdc": ["a", "b"], "lengths": lengths, "dwell": 7}]), seed)
    assert len(taken) == len({(pick.domain, pick.number) for pick in taken}) == 40 + 25


def chain_over_classes(world, **more):
    """Return 20,000 picks whose classes follow one Markov chain, and whose domains another."""
    entry = {"markov": ["a", "b"], "stay": 0.5, "samples": 20_000, "order": {"markov": 0.9}}
    (segment,) = plan.segments(opened(world, [entry], **more), 0)
    return segment.picks(range(20_000))


def test_classes_keep_to_their_chain_while_the_domains_change(world):
    moves = Counter(pairwise(pick.number % 4 for pick in chain_over_classes(world)))
    for (one, other), count in moves.items():
        assert count / 5000 == pytest.approx(0.9 if one == other else 0.1 / 3, rel=0.25)
    assert sum(moves[n, n] for n in range(4)) / 20_000 == pytest.approx(0.9, abs=0.01)


def test_a_chain_uses_up_a_class_before_it_repeats_a_sample(world):
    taken = chain_over_classes(world)
    of_class_0 = [pick.number for pick in taken if pick.domain == "a" and pick.number % 4 == 0]
    assert sorted(of_class_0[:10]) == [0, 4, 8, 12, 16, 20, 24, 28, 32, 36]


def test_a_chain_follows_an_imbalance(world):
    sizes = Counter(pick.number % 4 for pick in chain_over_classes(world, imbalance={"ratio": 8}))
    assert sorted(sizes.values()) == pytest.approx(np.array([1, 2, 4, 8]) * 20_000 / 15, rel=0.15)
