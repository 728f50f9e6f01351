"""A released record tells whether today's engine could give the run other results."""

import json
from pathlib import Path

import pytest

from streamtta.migrate.records import upgrade_record

FOLDER = Path(__file__).with_name("8e4625a") / "finished/eata/seed-0"
HUB_MODEL = {"arch": "transformers/microsoft/resnet-50", "resize": 256, "keep_aspect": True}


def upgraded(model=(), **fields):
    record = json.loads((FOLDER / "run.json").read_text()) | fields
    record["settings"]["model"].update(model)
    return upgrade_record(record, FOLDER)


@pytest.mark.parametrize(
    ("changes", "version"),
    [
        ({}, 2),
        ({"model": {"arch": "timm/resnet18", "resize": 256}}, 2),
        ({"model": {"arch": "torchvision/resnet50.imagenet1k_v1"}}, 2),
        ({"model": HUB_MODEL}, 2),
        ({"model": {"arch": "timm/resnet18"}}, 1),
        ({"model": {"arch": "torchvision/googlenet", "resize": 256}}, 1),
        ({"corrections": ["classes matched by name"]}, 1),
        ({"corrections": ["logits taken from the output"]}, 1),
        ({"class_names": ["n01443537", "n01484850"]}, 1),
    ],
)
def test_the_engines_version(changes, version):
    assert upgraded(**changes)["behaviour"]["engine"] == version


@pytest.mark.parametrize(("notes", "version"), [([], 2), (["source data are graded images"], 1)])
def test_the_source_datas_version(notes, version):
    assert upgraded(notes=notes)["behaviour"]["source data"] == version


def test_a_hub_models_crop_is_recorded_as_it_was_used():
    assert upgraded(HUB_MODEL)["settings"]["model"]["truncate_crop"] is True
