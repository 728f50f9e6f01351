"""A learner never studies an image that it is graded on."""

import pytest
from helpers import encoded, write_tar

import streamtta
from streamtta import InputError, run


@pytest.fixture
def studied(scenario):
    """This collects the images that the scenario's one learner is given as source data."""
    images = []

    @streamtta.register_learner("student")
    class Student(streamtta.learners.Source):
        def study_source(self, batches):
            images.extend(image for batch in batches for image in batch.images)

    scenario["learners"] = [{"method": "student", "source_data": True}]
    return images


def as_bytes(images):
    return {image.numpy().tobytes() for image in images}


@pytest.mark.parametrize("seed", [0, 1])
def test_the_images_that_the_stream_plays_are_left_out(scenario, studied, seed):
    scenario["stream"]["sequence"] = [{"domain": "a", "samples": 16}]
    graded = [image for batch in streamtta.batches(scenario, seed=seed) for image in batch.images]
    run(scenario | {"source_data": {"domain": "a"}, "seeds": [seed]})
    assert len(studied) == 40 - 16
    assert not as_bytes(studied) & as_bytes(graded)


def test_an_image_that_is_graded_under_a_corruption_is_left_out(scenario, studied):
    scenario["stream"]["sequence"] = [{"domain": "noisy", "samples": 30}]
    run(scenario | {"source_data": {"domain": "a"}})
    assert len(studied) == 10


def test_probed_images_are_left_out(scenario, studied):
    run(scenario | {"source_data": {"domain": "c"}, "probes": {"domains": "c", "samples": 8}})
    assert len(studied) == 60 - 8


def test_a_copy_under_another_key_is_left_out(scenario, studied, tmp_path):
    members = {"copy.png": encoded(3), "copy.cls": b"3", "new.png": encoded(999), "new.cls": b"0"}
    scenario["stream"]["domains"]["own"] = {"shards": str(write_tar(tmp_path / "0.tar", members))}
    run(scenario | {"source_data": {"domain": "own"}})
    assert len(studied) == 1


def test_source_data_of_other_images_is_given_whole(scenario, studied, caplog):
    run(scenario | {"source_data": {"domain": "c"}})
    assert (len(studied), caplog.messages) == (60, [])


def test_source_data_that_is_all_graded_is_refused(scenario, studied):
    with pytest.raises(InputError, match="25 of the 25 images of 'b' are graded"):
        run(scenario | {"source_data": {"domain": "b"}})


def test_too_few_remaining_images_are_refused(scenario, studied):
    scenario["stream"]["sequence"] = [{"domain": "a", "samples": 30}]
    with pytest.raises(InputError, match="leaves too few for `samples: 20`"):
        run(scenario | {"source_data": {"domain": "a", "samples": 20}})
