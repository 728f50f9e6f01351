"""A learner gets its source data and their labels, both in a run and in an `Adapter`."""

from pathlib import Path

import pytest
import torch
from helpers import encoded, random_images, write_domain, write_tar

import streamtta
from streamtta import Adapter, InputError
from streamtta.learners.rmt import fill_reservoir

IMAGES, LABELS = random_images(6), [0, 1, 2, 3, 2, 1]


@streamtta.register_learner("noting")
class Noting(streamtta.learners.Source):
    needs_source_data = True

    def study_labelled_source(self, batches):
        Noting.seen = [(images.clone(), labels.tolist()) for images, labels in batches]


@pytest.mark.parametrize(
    "source",
    [
        (IMAGES, LABELS),
        (IMAGES, torch.tensor(LABELS).numpy()),
        ([encoded(n) for n in range(6)], torch.tensor(LABELS, dtype=torch.uint8)),
        torch.utils.data.DataLoader(list(zip(IMAGES, LABELS, strict=True)), 4),
        [(IMAGES[:4], LABELS[:4]), (IMAGES[4:], LABELS[4:])],
        [(encoded(n), label) for n, label in enumerate(LABELS)],
    ],
    ids=range(6),
)
def test_an_adapter_takes_labels_in_any_usual_form(world, source):
    Adapter(world / "model.pt", {"method": "noting", "batch_size": 4}, source_data=source)
    assert [labels for _, labels in Noting.seen] == [LABELS[:4], LABELS[4:]]
    assert torch.equal(torch.cat([images for images, _ in Noting.seen]), IMAGES)


def test_samples_without_a_label_are_left_out_and_their_batches_joined(world):
    source = IMAGES, [0, -1, -1, 3, 2, -1]
    Adapter(world / "model.pt", {"method": "noting", "batch_size": 2}, source_data=source)
    assert [labels for _, labels in Noting.seen] == [[0, 3], [2]]
    assert torch.equal(Noting.seen[0][0], IMAGES[[0, 3]])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "santa needs images of the source domain; give them as `source_data=`"),
        (IMAGES, r"needs the labels .* `source_data=\(images, labels\)`"),
        ((IMAGES, LABELS[1:]), "5 labels for 6 images"),
        ((IMAGES, range(1, 7)), "the label 4, but the model's classes are 0 to 3"),
        ((IMAGES, [0.5] * 6), "the label 0.5"),
        ((IMAGES, ["cat"] * 6), "the label 'cat'"),
    ],
)
def test_an_adapter_refuses_source_data_that_will_not_do(world, source, message):
    with pytest.raises(InputError, match=message):
        Adapter(world / "model.pt", "santa", source_data=source)


def test_a_run_gives_the_source_labels_unasked_and_the_report_marks_it(scenario):
    write_domain("one", 8, seed=7, label=lambda _: 2)
    scenario["stream"]["domains"]["one"] = {"shards": str(Path("one").absolute())}
    streamtta.run(scenario | {"learners": ["noting"], "source_data": {"domain": "one"}}, "out")
    assert [labels for _, labels in Noting.seen] == [[2] * 8]
    streamtta.report("out", "report.md")
    assert "uses source data" in Path("report.md").read_text()


@pytest.mark.parametrize(
    ("entry", "declared", "message"),
    [
        ({}, None, "santa needs images of the source domain; add `source_data: "),
        ({"source_data": False}, {"domain": "c"}, "cannot run without source data"),
        ({}, {"domain": "loose"}, "needs the labels of `source_data`, and 'loose' has none"),
    ],
)
def test_a_run_without_the_source_data_that_it_needs_never_starts(
    scenario, entry, declared, message
):
    shard = write_tar("loose/0.tar", {f"{n}.png": encoded(n) for n in range(2)})
    scenario["stream"]["domains"]["loose"] = {"shards": str(shard.absolute()), "unlabelled": True}
    scenario |= {"learners": ["source", {"method": "santa"} | entry], "source_data": declared}
    with pytest.raises(InputError, match=message):
        streamtta.run(scenario, "out")
    assert not list(Path().glob("out/*/seed-*"))


@streamtta.register_learner("glad-of-source")
class GladOfSource(streamtta.learners.Source):
    uses_source_data_by_default = True

    def study_source(self, batches):
        GladOfSource.seen = sum(len(batch.ids) for batch in batches)


@pytest.mark.parametrize(
    ("entry", "declared", "seen"),
    [({}, {"domain": "c"}, 60), ({"source_data": False}, {"domain": "c"}, 0), ({}, None, 0)],
)
def test_a_learner_may_take_declared_source_data_by_default(scenario, entry, declared, seen):
    GladOfSource.seen = 0
    learners = [{"method": "glad-of-source"} | entry]
    streamtta.run(scenario | {"learners": learners, "source_data": declared})
    assert GladOfSource.seen == seen


def test_the_replay_keeps_early_and_late_images_alike():
    kept, numbers = [], torch.arange(1000)
    assert len(list(fill_reservoir(((part, part) for part in numbers.split(64)), kept, 200))) == 16
    assert all(image == label for image, label in kept)
    assert len({label for _, label in kept}) == 200
    assert 80 < sum(label < 500 for _, label in kept) < 120
