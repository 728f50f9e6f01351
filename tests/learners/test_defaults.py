"""A method's defaults are its authors', and depend on the model where the authors' do."""

import json
from pathlib import Path

import pytest
import timm
import torch
from helpers import random_images
from torch import nn

import streamtta
from streamtta import Batch, InputError
from streamtta.learners import Deyo, Sar, norm_parameters
from streamtta.learners.eata import published_fisher_weight, published_similarity_margin
from streamtta.learners.registry import learner_class
from streamtta.models.classifier import Classifier
from streamtta.scenario.load import load_points
from streamtta.vision.preprocessing import Preprocessing


def classifier(classes=4):
    layers = nn.Flatten(), nn.LayerNorm(48), nn.LayerNorm(48), nn.Linear(48, classes)
    return Classifier(nn.Sequential(*layers), Preprocessing(), (4, 4))


@pytest.mark.parametrize(
    ("method", "stated"),
    [
        ("cng-sfda", {"strong_view": "authors", "refresh": "epoch"}),
        ("ucon-sfda", {"strong_view": "authors", "first_step": 1, "seed_candidates": True}),
        ("adacontrast", {"strong_view": "authors"}),
        ("aad", {"first_step": 1}),
        ("shot", {"first_step": 1}),
    ],
)
def test_stating_the_authors_values_changes_nothing(method, stated, scenario):
    options = learner_class(method).Options
    assert options(**stated) == options()
    streamtta.check(scenario | {"learners": [{"method": method, **stated}]})


@pytest.mark.parametrize(
    ("method", "option", "message"),
    [
        ("cng-sfda", {"refresh": "step"}, "with refresh: epoch; remove `refresh`"),
        ("shot", {"first_step": 0}, "with first_step: 1; remove `first_step`"),
        ("ucon-sfda", {"seed_candidates": False}, "true; remove `seed_candidates`"),
        ("adacontrast", {"strong_view": "full"}, "no `full` view; the default, `authors`"),
    ],
)
def test_a_value_that_is_not_the_authors_is_refused(method, option, message, scenario):
    with pytest.raises(InputError, match=message):
        streamtta.run(scenario | {"learners": [{"method": method, **option}]}, "out")


def test_the_quickstart_runs_the_published_method_with_the_light_view():
    learners = load_points("quickstart")[0].scenario.learners
    assert [each.options for each in learners if each.method == "cng-sfda"] == [
        {"strong_view": "light"}
    ]


@pytest.mark.parametrize(
    ("classes", "margin", "weight"),
    [
        (2, 0.894, 1),
        (10, 0.4, 1),
        (31, 0.2024, 1),
        (100, 0.1, 1),
        (126, 0.1, 2000),
        (1000, 0.05, 2000),
        (4000, 0.025, 2000),
    ],
)
def test_eata_takes_the_published_settings_for_the_number_of_classes(classes, margin, weight):
    assert published_similarity_margin(classes) == pytest.approx(margin, rel=1e-3)
    assert published_fisher_weight(classes) == pytest.approx(weight)


def test_eata_learns_in_every_step_on_the_bundled_model():
    overrides = {"learners": "eata", "stream.sequence": [{"domain": "noise", "samples": 640}]}
    shares = streamtta.run("quickstart", "out", overrides=overrides).steps()["chosen_share"]
    assert [share > 0 for share in shares.to_pylist()] == [True] * 10


def test_eata_and_rmt_take_declared_source_data_unless_they_decline(scenario):
    learners = ["eata", "rmt", {"method": "eata", "name": "eta", "source_data": False}]
    scenario |= {"learners": learners, "source_data": {"domain": "c", "samples": 8}}
    streamtta.run(scenario, "out")
    records = [json.loads(path.read_text()) for path in Path("out").rglob("run.json")]
    given = {each["learner"]: bool(each["settings"]["source_data"]) for each in records}
    assert given == {"eata": True, "rmt": True, "eta": False}


@pytest.mark.parametrize(
    ("options", "running_loss", "recovered"),
    [({}, 0.0201, False), ({}, 0.02, True), ({"recovery_loss": 0.2}, 0.1, True)],
)
def test_sar_with_two_classes_recovers_below_a_loss_of_two_hundredths(
    options, running_loss, recovered
):
    # No sample is within this margin, so the running loss stays as it is.
    learner = Sar(classifier(classes=2), Sar.Options(entropy_margin=1e-9, **options))
    learner.running_loss = torch.tensor(running_loss)
    batch = Batch(random_images(4)[:, :, :4, :4], torch.arange(4))
    assert learner.adapt(batch, lambda: learner.predict(batch.images))["recovered"] == recovered


@pytest.mark.parametrize("method", [Sar, Deyo])
@pytest.mark.parametrize(
    ("arch", "options", "rate"),
    [
        ("vit_base_patch16_224", {}, 1e-3),
        ("vit_base_patch16_224", {"lr": 2.5e-4}, 2.5e-4),
        ("resnet18", {}, 2.5e-4),
        ("resnet50_gn", {}, 2.5e-4),
    ],
)
def test_sar_and_deyo_take_their_authors_rate_for_the_network(method, arch, options, rate):
    model = classifier()
    with torch.device("meta"):
        model.network = timm.create_model(arch)
    learner = method(model, method.Options(**options))
    assert [group["lr"] for group in learner.optimizer.param_groups] == [rate]


@pytest.mark.parametrize("method", [Sar, Deyo])
def test_frozen_layers_must_match_unless_they_are_the_default(method, caplog):
    learner = method(classifier(), method.Options())
    assert [each.requires_grad for each in norm_parameters(learner.model).values()] == [True] * 4
    assert not caplog.text
    with pytest.raises(InputError, match=r"tpo in `frozen_layers` matches no .*its last is 2"):
        method(classifier(), method.Options(frozen_layers=["2", "tpo"]))
