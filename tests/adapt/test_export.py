"""An export answers as its learner does, or it is not written."""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import random_images, rows, write
from torch import nn

import streamtta
from streamtta import Adapter, InputError
from streamtta.adapt.export import check_export_path

FASHION = "bundled:fashion-mnist/model.pt"
NOISE = {
    "stream": {
        "root": "bundled:fashion-mnist",
        "domains": {"noise": {"shards": ".", "corrupt": "gaussian_noise", "scale": 224}},
        "sequence": [{"domain": "noise", "samples": 640 + 5000}],
    }
}


@pytest.fixture(scope="module")
def noise():
    return list(streamtta.batches(NOISE))


def error(adapter, batches):
    wrong = [adapter.predict(batch.images).classes != batch.labels for batch in batches]
    return float(torch.cat(wrong).float().mean())


@pytest.mark.parametrize("learner", ["bn", "rmt"])
def test_after_a_steady_domain_the_export_is_within_a_point_of_the_learner(noise, learner, caplog):
    adapter = Adapter(FASHION, learner)
    for batch in noise[:10]:
        adapter.step(batch.images)
    adapter.export("frozen.pt")
    live = error(adapter, noise[10:])
    assert live < 0.3
    assert error(Adapter("frozen.pt", "source"), noise[10:]) <= live + 0.01
    assert not caplog.text


@pytest.mark.parametrize("method", ["tent", "cotta", "rotta", "rmt", "cng-sfda"])
def test_the_networks_that_answer_are_exported_and_the_student_keeps_its_place(world, method):
    learner = {"method": method, "lr": 0.01}
    learner |= {} if method == "tent" else {"teacher_momentum": 0.5}
    learner |= {"update_every": 16} if method == "rotta" else {}
    adapter, images = Adapter(world / "model.pt", learner), random_images(16)
    for _ in range(3):
        adapter.step(images)
    adapter.export("frozen.pt")
    frozen, live = (each.predict(images) for each in (Adapter("frozen.pt", "source"), adapter))
    torch.testing.assert_close(frozen.logits, live.logits, atol=0.01, rtol=0.01)
    student, stored = adapter.learner.model.network, torch.load("frozen.pt")["state_dict"]
    assert all(torch.equal(stored[name], weights) for name, weights in student.named_parameters())
    again = Adapter("frozen.pt", "cng-sfda")
    again.step(images), again.save("state.pt")
    assert torch.equal(Adapter.load("state.pt").step(images).logits, again.step(images).logits)


def test_save_model_writes_what_an_adapter_exports(scenario):
    scenario["stream"]["sequence"] = ["a", {"domain": "b", "samples": 24}]  # No batch is short.
    streamtta.run(scenario | {"learners": ["tent"], "save_model": True}, "out")
    adapter = Adapter(scenario["model"], "tent")
    for batch in streamtta.batches(scenario):
        adapter.step(batch.images)
    adapter.export("frozen.pt")
    ours, theirs = (torch.load(p)["state_dict"] for p in ("out/tent/seed-0/model.pt", "frozen.pt"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_graphs_crop_normalise_and_take_any_batch_without_streamtta(world):
    model = {"checkpoint": world / "model.pt", "crop": 10, "normalize": "imagenet"}
    adapter, images = Adapter(model | {"subset": [3, 0, 1]}, "rmt"), random_images(16).contiguous()
    adapter.step(images)
    for name in "frozen.pt2", "frozen.onnx", "frozen.pt":
        adapter.export(name)
        check_export_path(Path(name), [])  # A later export may replace it.
    expected = adapter.predict(images).logits
    torch.save(images, "images.pt")
    script = """if True:
        import sys, torch
        graph, images = torch.export.load("frozen.pt2").module(), torch.load("images.pt")
        torch.save(torch.cat([graph(images[:1]), graph(images[1:])]), "logits.pt")
        assert "streamtta" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], check=True)
    session = onnxruntime.InferenceSession("frozen.onnx")
    parts = [session.run(["logits"], {"images": part.numpy()})[0] for part in images.split([1, 15])]
    checkpoint = Adapter("frozen.pt", "source").predict(images).logits
    for found in torch.load("logits.pt"), torch.from_numpy(np.concatenate(parts)), checkpoint:
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("method", ["lame", "roid", "t3a", "steady", "inverting"])
def test_nothing_is_written_where_no_frozen_model_can_answer_alike(noise, method):
    adapter = Adapter(FASHION, method)
    adapter.step(noise[0].images)
    with pytest.raises(InputError, match="no frozen model answers as this learner does"):
        adapter.export("frozen.pt")
    assert not list(Path().iterdir())


def test_a_run_of_a_learner_without_a_frozen_equal_finishes_without_a_model(scenario, caplog):
    results = streamtta.run(scenario | {"learners": ["t3a"], "save_model": True}, "out")
    assert len(results.predictions()) == 65
    assert "model.pt was not written: no frozen model answers" in caplog.text
    assert not Path("out/t3a/seed-0/model.pt").exists()


@pytest.fixture(scope="module")
def clean():
    stream = NOISE["stream"] | {"domains": {"clean": {"shards": "shard-000000.tar"}}}
    return next(streamtta.batches({"stream": stream | {"sequence": ["clean"]}, "batch_size": 2000}))


@pytest.mark.parametrize("label", range(10))
def test_the_statistics_of_no_single_class_are_exported(clean, label):
    adapter = Adapter(FASHION, "tent")
    for images in clean.images[clean.labels == label][:128].split(64):
        adapter.step(images)
    with pytest.raises(InputError, match="only a few classes"):
        adapter.export("frozen.pt")


@pytest.mark.parametrize(("corruption", "severity"), [("fog", 5), ("contrast", 3)])
def test_mixed_classes_that_the_source_takes_for_one_are_exported(corruption, severity):
    domains = {"low": {"shards": "shard-000000.tar", "corrupt": corruption, "severity": severity}}
    stream = NOISE["stream"] | {"domains": domains, "sequence": [{"domain": "low", "samples": 128}]}
    adapter = Adapter(FASHION, "bn")
    for batch in streamtta.batches({"stream": stream}):
        adapter.step(batch.images)
    adapter.export("frozen.pt")
    assert Path("frozen.pt").exists()


@pytest.mark.parametrize("label", [0, 5, 8])
def test_statistics_of_one_class_are_not_exported_even_after_a_restart(clean, label):
    adapter = Adapter(FASHION, "tent")
    for images in clean.images[clean.labels == label][:128].split(64):
        adapter.step(images)
    adapter.save("state.pt")
    for each in adapter, Adapter.load("state.pt"):
        with pytest.raises(InputError, match="only a few classes"):
            each.export("frozen.pt")
    assert not Path("frozen.pt").exists()
    adapter.step(clean.images[:64])
    adapter.export("frozen.pt")
    frozen, images = Adapter("frozen.pt", "source"), clean.images[64:320]
    assert (frozen.predict(images).classes == adapter.predict(images).classes).float().mean() > 0.93


def test_just_after_a_shift_the_export_suits_the_new_domain(clean, noise):
    adapter = Adapter(FASHION, "bn")
    for images in (*clean.images[:192].split(64), noise[0].images):
        adapter.step(images)
    adapter.export("frozen.pt")
    assert error(Adapter("frozen.pt", "source"), noise[1:9]) <= error(adapter, noise[1:9]) + 0.02


@pytest.mark.parametrize("seen", [20, 100])
def test_a_gathering_learner_is_exported_with_the_statistics_that_it_answers_with(noise, seen):
    adapter = Adapter(FASHION, {"method": "tent", "gather": 64})
    for images in torch.cat([noise[0].images, noise[1].images])[:seen].split(20):
        adapter.step(images)
    adapter.export("frozen.pt")
    frozen = Adapter("frozen.pt", "source")
    for images in noise[2].images, noise[2].images[:1]:
        torch.testing.assert_close(frozen.predict(images).logits, adapter.predict(images).logits)


def test_batch_statistics_are_not_exported_before_the_first_full_batch(noise):
    adapter = Adapter(FASHION, "tent")
    for image in noise[0].images[:20]:
        adapter.step(image[None])
    with pytest.raises(InputError, match="has not seen a full batch"):
        adapter.export("frozen.pt")


def test_a_network_without_running_statistics_has_no_frozen_equal_for_single_images():
    norm = nn.BatchNorm2d(3, track_running_stats=False)
    adapter = Adapter(nn.Sequential(norm, nn.Flatten(), nn.Linear(432, 4)), "bn")
    adapter.step(random_images(16))
    with pytest.raises(InputError, match="differently from the learner"):
        adapter.export("frozen.pt")


def test_saved_statistics_serve_the_export(noise):
    adapter = Adapter(FASHION, "tent")
    for batch in noise[:3]:
        adapter.step(batch.images)
    adapter.export("before.pt"), adapter.save("state.pt")
    Adapter.load("state.pt").export("after.pt")
    ours, theirs = (torch.load(path)["state_dict"] for path in ("before.pt", "after.pt"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_an_export_replaces_only_an_export(world):
    shutil.copy(world / "model.pt", "model.pt"), shutil.copy("model.pt", "other.pt")
    adapter = Adapter("model.pt", "source")
    adapter.step(random_images(8)), adapter.save("state.pt")
    adapter.export("frozen.pt"), adapter.export("frozen.pt"), write("theirs.onnx", "a graph")
    for path in "model.pt", "other.pt", "state.pt", "theirs.onnx":
        with pytest.raises(InputError, match=r"is an input|not an earlier output"):
            adapter.export(path)


def test_an_export_never_replaces_the_source_model_even_after_a_restart(world):
    adapter = Adapter(world / "model.pt", "source")
    adapter.step(random_images(8)), adapter.export("frozen.pt")
    Adapter("frozen.pt", "source").save("state.pt")
    with pytest.raises(InputError, match="is an input"):
        Adapter.load("state.pt").export("frozen.pt")


def test_an_export_to_safetensors_is_refused(world):
    with pytest.raises(InputError, match=r"export to \.pt, \.pt2 or \.onnx"):
        Adapter(world / "model.pt", "source").export("m.safetensors")


def test_a_full_disk_is_an_os_error(world, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    adapter = Adapter(world / "model.pt", "source")
    adapter.step(random_images(8))
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="No space left"):
        adapter.export("frozen.pt")
    assert not list(Path().iterdir())


def test_a_learner_that_turns_nan_is_named_with_its_step_and_not_saved(scenario, caplog):
    learner = {"method": "tent", "lr": 1e38, "momentum": 0}
    results = streamtta.run(scenario | {"learners": [learner], "save_model": True}, "out")
    step = next(n for n, count in rows(results.steps(), "step", "nonfinite") if count)
    assert caplog.text.count(f"tent, seed 0: outputs are not finite at step {step},") == 1
    assert "model.pt was not written" in caplog.text
    assert not Path("out/tent/seed-0/model.pt").exists()


def test_there_is_nothing_to_export_before_the_size_of_the_images_is_known():
    with pytest.raises(InputError, match="before the first step"):
        Adapter(FASHION, "bn").export("frozen.pt")


@streamtta.register_learner("inverting")
class Inverting(streamtta.Learner):
    class Options(streamtta.LearnerOptions):
        gather: str = "nothing"

    def predict(self, images):
        logits = self.model.network(1 - images / 255)
        return streamtta.Prediction(logits, logits)

    def study_source(self, batches):
        self._studied = len(list(batches))


def test_what_a_learner_studied_is_not_lost_in_silence(world):
    with pytest.raises(InputError, match="_studied"):
        Adapter(world / "model.pt", "inverting", source_data=random_images(8)).save("state.pt")


def test_a_plugins_option_keeps_its_name_though_a_later_rule_has_it(world):
    adapter = Adapter(world / "model.pt", {"method": "inverting", "gather": "moss"})
    adapter.save("state.pt")
    adapter = Adapter.load("state.pt")
    assert adapter.step(random_images(8)).adapted
    assert adapter.learner.options.gather == "moss"
