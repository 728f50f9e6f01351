"""Each label is graded as the right output of the model, or the run stops and names the choice."""

import io
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import encoded, rows, save_tiny_model, write, write_domain
from PIL import Image

import streamtta
from streamtta import InputError, pack
from streamtta.evaluate.experiment import ExperimentCache, match_classes
from streamtta.models import imagenet
from streamtta.models.source_model import open_model
from streamtta.scenario.load import load_points
from streamtta.stream.data import StreamData

TWELVE = [str(number) for number in range(12)]


class Grey(torch.nn.Module):
    """This answers with the class whose number is a tenth of the image's grey level."""

    def __init__(self, classes, names=()):
        super().__init__()
        self.head = torch.nn.Linear(1, classes)
        levels = torch.arange(classes).float()
        self.head.weight.data, self.head.bias.data = 2 * levels[:, None], -(levels**2)
        if names:  # A model of `transformers` names its classes in this way.
            self.config = type("Config", (), {"id2label": dict(enumerate(names))})

    def forward(self, images):
        return self.head(images.mean((1, 2, 3))[:, None] * 25.5)


def write_grey(path, answer):
    Image.new("RGB", (12, 12), (10 * answer,) * 3).save(file := io.BytesIO(), "PNG")
    write(path, file.getvalue())


def pack_folders(*names, **options):
    for name in names:
        write(f"raw/{name}/0.png", encoded())
    pack("raw", "data", **options)


def pack_table(name, lines, header="", **options):
    for line in lines:
        write(line.split(",")[0], encoded())
    pack(write(name, "\n".join([header, *lines])), "data", **options)


def pack_numbers(*numbers, **options):
    pack_table("list.txt", [f"im/{n}.png,{n}" for n in numbers], **options)


def scenario_for(classes, stream=None, **model):
    """Return a scenario whose model has this number of unnamed classes, or these names."""
    names = None if isinstance(classes, int) else tuple(classes)
    save_tiny_model("model.pt", len(names) if names else classes, names)
    domains = {"domains": {"data": {"shards": "data"}}, "sequence": "data", "order": "stored"}
    model = {"checkpoint": "model.pt", **model}
    return {"stream": domains | (stream or {}), "model": model, "learners": "source"}


def labels(classes, stream=None, **model):
    """Return the output that each folder, or each file of a list, is graded as."""
    batch = next(streamtta.batches(scenario_for(classes, stream, **model)))
    names = [key.removeprefix("im/").split("/")[0] for key in batch.keys]
    return dict(zip(names, batch.labels.tolist(), strict=True))


def library_map(names, **model):
    """Match the data with a model whose library gives it these names."""
    scenario = load_points(scenario_for(len(names), **model))[0].scenario
    opened = replace(open_model(scenario.model), labels=tuple(names))
    data = StreamData(scenario.stream)
    matched, mapping, _ = match_classes(opened, scenario.model, (12, 12), [data])
    table = mapping.outputs_for(samples := data.samples_by_owner["data"])
    return matched.subset, mapping.names, [table.get(n, n) for n in samples.labels.tolist()]


def as_a_release_packed_it():
    manifest = json.loads((path := Path("data/streamtta.json")).read_text())
    path.write_text(
        json.dumps({key: manifest[key] for key in ("classes", "shards")} | {"format": 1})
    )


@pytest.fixture
def leaves_and_sky():
    """The data show two of the model's four classes, and it takes half of the leaves for `sun`."""
    for n in range(20):
        write_grey(f"raw/leaf/{n}.png", 3 if n < 10 else 1)
        write_grey(f"raw/sky/{n}.png", 2)
    pack("raw", "data")
    scenario = {"stream": "data/stream.yaml", "model": {}, "learners": "source"}
    return scenario, Grey(4, ["apple", "leaf", "sky", "sun"])


def test_classes_that_the_data_lack_are_not_masked(leaves_and_sky):
    scenario, model = leaves_and_sky
    table = streamtta.run(scenario, "out", model=model).predictions()
    assert Counter(rows(table, "label", "prediction")) == {(1, 3): 10, (1, 1): 10, (2, 2): 20}
    assert ("leaf/0", 1, 3) in rows(table, "key", "label", "prediction")
    record = json.loads(Path("out/source/seed-0/run.json").read_text())
    assert record["class_names"] == ["apple", "leaf", "sky", "sun"]


def test_an_adapter_numbers_the_classes_as_a_run_does(leaves_and_sky):
    _, model = leaves_and_sky
    assert streamtta.Adapter(model, "source").step(["raw/leaf/0.png"]).classes.tolist() == [3]


@pytest.mark.parametrize(
    ("subset", "expected"),
    [
        ([2, 1], {(1, 1): 10, (1, 0): 10, (0, 0): 20}),
        ("data", {(0, 0): 10, (0, 1): 10, (1, 1): 20}),
    ],
)
def test_a_subset_masks_the_other_classes_and_renumbers_its_own(leaves_and_sky, subset, expected):
    scenario, model = leaves_and_sky
    results = streamtta.run(scenario | {"model": {"subset": subset}}, "out", model=model)
    # Without `sun`, those ten leaves are nearest to `sky`.
    assert Counter(rows(results.predictions(), "label", "prediction")) == expected


def test_names_match_in_any_order_case_or_synonym():
    pack_folders("cat", "dog", "sea_lion")
    names = ("Sea lion, otary", "dog", "Cat")
    assert library_map(names) == (None, names, [2, 1, 0])
    assert labels(["sea lion", "cat", "owl", "dog"]) == {"cat": 1, "dog": 3, "sea_lion": 0}
    assert labels(3, class_names=["dog", "sea_lion", "cat"]) == {"cat": 2, "dog": 0, "sea_lion": 1}


def test_the_placeholder_names_of_transformers_are_ignored():
    pack_folders("cat", "dog", "sea_lion")
    assert library_map(["LABEL_0", "LABEL_1", "LABEL_2"])[2] == [0, 1, 2]


def test_class_names_must_name_every_output():
    pack_folders("cat", "dog", "sea_lion")
    with pytest.raises(InputError, match="2 classes are named, and the model has 3 outputs"):
        labels(3, class_names=["dog", "cat"])


def test_a_misspelt_class_is_named():
    pack_table("log.csv", ["a.png,sun", "b.png,cloud"], "path,label")
    with pytest.raises(InputError, match=r"has cloud, which is none.*the nearest is 'clouds'"):
        library_map(["sun", "clouds"])
    assert labels(["sun", "clouds"], class_names=["sun", "cloud"]) == {"a": 0, "b": 1}


def test_a_log_may_spell_a_class_in_two_ways_if_the_model_settles_it():
    pack_table("log.csv", ["a.png,cat", "b.png,Cat"], "path,label")
    assert library_map(["dog", "tom, cat", "owl"]) == (None, ("dog", "tom, cat", "owl"), [1, 1])
    with pytest.raises(InputError, match="may or may not be one class"):
        labels(2)


def test_two_folders_are_not_merged_into_one_class():
    pack_folders("sea lion", "sea_lion")
    with pytest.raises(InputError, match="both match the model's 'Sea-lion'"):
        labels(["Sea-lion", "dog"])


def test_splits_are_not_graded_as_classes():
    pack_folders("train", "test")
    with pytest.raises(InputError, match=r"no class of domain 'data' \(test, train\) matches"):
        library_map(["cat", "dog"])
    with pytest.raises(InputError, match="look like splits"):
        labels(2)


def test_a_subset_may_stand_for_classes_with_other_names_unless_a_name_contradicts_it():
    pack_folders("cat", "dog")
    assert library_map(["owl", "pug", "tabby"], subset=[2, 1]) == ((2, 1), ("cat", "dog"), [0, 1])
    with pytest.raises(InputError, match="has cat, which is none"):
        library_map(["owl", "dog", "tabby"], subset=[1, 2])


@pytest.mark.parametrize("released", [False, True])
def test_numbered_folders_follow_the_model_or_stop(released):
    pack_folders(*TWELVE)
    if released:
        as_a_release_packed_it()
    with pytest.raises(
        InputError, match=r"'10' of domain 'data' is the model's output 2 .* and 10"
    ):
        labels(12)
    assert labels(sorted(TWELVE))["2"] == 4
    assert labels(12, class_names=TWELVE)["2"] == 2
    assert labels("abcdefghijkl")["2"] == 2
    assert labels(20)["11"] == 11


@pytest.mark.parametrize(
    ("folders", "options", "classes", "expected"),
    [
        (TWELVE, {"class_order": "alphabetical"}, 12, {"2": 4, "10": 2}),
        (TWELVE, {"class_order": "numeric"}, 12, {"2": 2, "10": 10}),
        (TWELVE, {"first_label": 0}, 12, {"2": 2, "10": 10}),
        ("012", {}, 3, {"2": 2}),
        ("123", {}, 3, {"1": 0, "3": 2}),
        ("123", {}, "abc", {"1": 0, "3": 2}),
        ("123", {"class_order": "numeric"}, 3, {"1": 0, "3": 2}),
        ("125", {"first_label": 1}, 8, {"1": 0, "5": 4}),
        ("125", {"first_label": 0}, 8, {"1": 1, "5": 5}),
        ("125", {}, 8, "numbered from 0, and 0 if they are numbered from 1"),
        (["30", "50"], {}, 2, {"30": 0, "50": 1}),
        (["30", "50"], {}, "ab", "no class of domain"),
        (["c9", "c10"], {}, 2, "in numeric order"),
        (["c9", "c10"], {"class_order": "numeric"}, 2, {"c9": 0, "c10": 1}),
        (["cat", "dog"], {}, 3, "names 2 classes, and the model has 3 without names"),
        (["cat/images", "dog/images"], {}, 2, {"cat": 0, "dog": 1}),
    ],
)
def test_folders_for_a_model_that_does_not_name_them(folders, options, classes, expected, caplog):
    pack_folders(*folders, **options)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            labels(classes)
    else:
        assert expected.items() <= labels(classes).items()
    assert not caplog.records


def test_an_empty_class_folder_shifts_no_label():
    Path("raw/bat").mkdir(parents=True)
    pack_folders("ant", "cat")
    assert labels(3) == {"ant": 0, "cat": 2}
    assert labels(["ant", "cat"]) == labels(2, {"unknown": "bat"}) == {"ant": 0, "cat": 1}
    with pytest.raises(InputError, match="names 3 classes, and the model has 2"):
        labels(2)


@pytest.mark.parametrize("released", [False, True])
def test_labels_from_1_are_settled_by_the_models_size(released):
    pack_numbers(1, 2, 3)
    if released:
        as_a_release_packed_it()
    assert labels(3) == labels("abc") == {"1": 0, "2": 1, "3": 2}
    assert ExperimentCache().open(load_points(scenario_for(3))[0].scenario).class_names == tuple(
        "123"
    )
    one = {"domains": {"data": {"shards": "data", "keys": str(write("keys.txt", "im/2"))}}}
    assert labels(3, one) == {"2": 1}
    with pytest.raises(InputError, match="may count from 0 or from 1"):
        labels(4)
    assert labels(4, class_names=list("0123"))["1"] == 1
    assert labels(4, class_names=list("1234"))["1"] == 0


def test_a_domain_without_the_first_class_counts_as_those_packed_with_it():
    write("a.png", encoded()), write("b.png", encoded())
    pack([write("x.txt", "a.png 1\nb.png 3"), write("y.txt", "a.png 2")], "both")
    alone = {"domains": {"data": {"shards": "both/y"}}}
    with pytest.raises(InputError, match="may count from 0 or from 1"):
        labels(3, alone)


def test_stated_labels_are_not_shifted():
    pack_numbers(1, 2, 3, first_label=0)
    assert labels(4) == {"1": 1, "2": 2, "3": 3}
    with pytest.raises(InputError, match="labels up to 3"):
        labels(3)


def test_numbers_that_are_the_models_names_are_matched_as_names():
    pack_numbers(30, 100)
    assert labels(["100", "30", "50"]) == {"30": 1, "100": 0}


def test_a_lists_folders_outrank_numbers_that_contradict_the_model():
    pack_table("list.txt", ["dog/a.png,1", "cat/a.png,2"])
    assert labels(["cat", "dog"]) == {"dog": 1, "cat": 0}
    assert labels(2) == {"dog": 0, "cat": 1}


def test_wordnet_ids_find_their_outputs_among_all_thousand():
    pack_folders("n01443537", "n01484850")
    assert labels(1000) == {"n01443537": 1, "n01484850": 2}
    words = [imagenet.word_for(name) for name in imagenet.ids()]
    assert library_map(words) == (None, imagenet.ids(), [1, 2])


def test_200_of_imagenets_classes_need_a_choice_of_protocol():
    pack_folders(*imagenet.ids()[::5])
    with pytest.raises(InputError, match=r"`subset: data`.*`subset: null`"):
        labels(1000)
    assert labels(1000, subset=None)["n01496331"] == 5
    masked = ExperimentCache().open(load_points(scenario_for(1000, subset="data"))[0].scenario)
    assert masked.model.identity["subset"] == tuple(range(0, 1000, 5))
    assert (masked.loader.classes, masked.class_names[1]) == (200, "n01496331")
    assert labels(1000, subset="data")["n01496331"] == 1


def test_a_subset_of_the_data_needs_their_names():
    write_domain("data", 4)
    with pytest.raises(InputError, match="needs shards that name all their classes"):
        labels(4, subset="data")
