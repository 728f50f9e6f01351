from helpers import encoded, rows, write_domain, write_tar

import streamtta


def test_the_shard_traces_a_sample_whose_key_repeats(scenario):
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
