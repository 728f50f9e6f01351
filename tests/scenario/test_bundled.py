"""Every bundled scenario runs, on tiny data in the layout of its data set."""

import os

import numpy as np
import pytest
from helpers import encoded, pixels, tiny_network, write, write_tar

import streamtta
from streamtta import bundled
from streamtta.scenario.load import load_points
from streamtta.stream.definition import Entry
from streamtta.vision.corruptions import KINDS

CLASSES = ("ant", "bee")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    raw, data = home / "raw", home / "data"
    folders = {
        "pacs": ["art_painting", "cartoon", "photo", "sketch"],
        "imagenet-c": [f"{kind}/{level}" for kind in KINDS for level in range(1, 6)],
    }
    for name, domains in folders.items():
        for path in (f"{domain}/{kind}/1.JPEG" for domain in domains for kind in CLASSES):
            write(raw / name / path, encoded(len(path), "JPEG"))
        streamtta.pack(raw / name, data / name)
    for name, domains in {
        "domainnet-126": ["clipart", "painting", "real", "sketch"],
        "visda-c": ["validation"],
    }.items():
        for domain in domains:
            lines = [f"{domain}/{kind}/1.jpg {label}" for label, kind in enumerate(CLASSES)]
            for line in lines:
                write(raw / name / line.split()[0], encoded(len(line), "JPEG"))
            write(raw / name / f"{domain}_list.txt", "\n".join(lines))
        streamtta.pack(sorted((raw / name).glob("*.txt")), data / name)
    (raw / "cifar").mkdir()
    for kind in KINDS:
        np.save(raw / f"cifar/{kind}.npy", np.stack([pixels(n) for n in range(10)]))
    np.save(raw / "cifar/labels.npy", np.tile([0, 1], 5))
    streamtta.pack(raw / "cifar", data / "cifar10-c")
    for n in range(2):
        sample = {"input.jpg": encoded(n, "JPEG"), "output.cls": b"1", "info": b""}
        write_tar(data / f"ccc/serial_0000{n}.tar", {f"sample_0.{k}": v for k, v in sample.items()})
    return home


def shortened(entry: Entry):
    """At most two samples and two rounds, and the first three entries of a group."""
    short = entry.model_dump(exclude_unset=True, exclude={"sequence"})
    short |= {key: 2 for key in ("samples", "repeat") if key in short}
    if entry.sequence:
        return short | {"sequence": [shortened(inner) for inner in entry.sequence[:3]]}
    return short | {"samples": 2}


@pytest.mark.parametrize("name", bundled.scenarios())
def test_it_runs(name, home, tmp_path):
    os.chdir(home)
    scenario = load_points(name)[0].scenario
    sequence = [shortened(entry) for entry in scenario.stream.sequence]
    overrides = {"stream.sequence": [*sequence[:1], *sequence[1:][-1:]], "seeds": 0}
    every = streamtta.batches(name, overrides={"stream.sequence": sequence, "model": {}})
    assert len({batch.segment for batch in every}) >= len(sequence)
    for learner in scenario.learners:
        if learner.epochs:
            overrides[f"learners.{learner.label}.epochs"] = 1
    model = None
    if "fashion" not in scenario.stream.root:
        model, overrides["model"] = tiny_network(len(CLASSES)), {}
    elif scenario.probes:
        overrides["probes.samples"] = 2
    results = streamtta.run(name, tmp_path, overrides=overrides, model=model)
    assert set(results.domains()["learner"].to_pylist()) == {
        each.label for each in scenario.learners
    }
    assert min(results.predictions()["prediction"].to_pylist()) >= 0
