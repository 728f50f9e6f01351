"""These tests compare models with their own libraries.

scripts/check_architectures.py tries many more architectures.
"""

import json
import runpy
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from helpers import REPOSITORY, encoded, pixels, write, write_tar
from PIL import Image
from torchvision import transforms

import streamtta
from streamtta import InputError
from streamtta.models import architectures
from streamtta.models.checkpoints import write_checkpoint
from streamtta.models.config import Model
from streamtta.models.source_model import open_model
from streamtta.vision.preprocessing import Preprocessing

SCRIPT = runpy.run_path(REPOSITORY / "scripts" / "check_architectures.py")
close = torch.testing.assert_close


TIMM_RESNET = Preprocessing(168, 160, True, "bilinear", (0.5,) * 3, (0.5,) * 3)


def save_resnet(folder, names=("a", "b", "c"), processor=None):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(names))
    )
    network = transformers.ResNetForImageClassification(config).eval()
    network.save_pretrained(folder)
    (processor or transformers.ViTImageProcessor(size=16)).save_pretrained(folder)
    return network


def small_vit(library):
    """Return a ViT for 16 px, and a function that runs it on 24 px as its library would."""
    if library == "transformers":
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.ViTConfig(image_size=16, patch_size=4, intermediate_size=8, **sizes)
        network = transformers.ViTForImageClassification(config).eval()
        return network, lambda views: network(views, interpolate_pos_encoding=True).logits
    if library == "timm":
        network = timm.create_model("test_vit", img_size=16, patch_size=4)
        other = timm.create_model("test_vit", img_size=24, patch_size=4)
        other.load_state_dict(
            timm.models.vision_transformer.checkpoint_filter_fn(network.state_dict(), other)
        )
        return network, other.eval()
    vit = torchvision.models.vision_transformer
    network, other = (vit.VisionTransformer(side, 4, 1, 2, 8, 8) for side in (16, 24))
    network.heads.head.weight.data.normal_()
    other.load_state_dict(vit.interpolate_embeddings(24, 4, network.state_dict()))
    return network, other.eval()


@pytest.mark.parametrize(
    "arch",
    [
        "timm/test_efficientnet",
        "torchvision/mnasnet0_5",
        "transformers/deit-distilled",
        "transformers/levit",
    ],
)
def test_pixels_logits_and_features_are_those_of_the_library(arch, tmp_path):
    assert max(SCRIPT["differences"](arch, tmp_path).values()) < SCRIPT["TOLERANCE"]


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("MobileViT", {"size": {"shortest_edge": 35}, "crop_size": 32}),
        ("MobileViT", {"size": {"shortest_edge": 28}, "crop_size": 32}),
        ("ConvNext", {}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("ViT", {"size": {"height": 20, "width": 30}, "do_normalize": False}),
    ],
    ids=range(5),
)
def test_a_processors_flags_are_followed(kind, flags, caplog):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**flags)
    save_resnet("org/model", processor=processor)
    source = open_model(Model(arch="transformers/org/model"))
    photo, given = SCRIPT["photos"]()[1], []
    images = torch.tensor(np.array(source.preprocessing.resized(photo))).permute(2, 0, 1)[None]
    model = source.classifier(source.preprocessing.size)
    model.network.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    model(images)
    close(given[0], processor(photo, return_tensors="pt")["pixel_values"], atol=1e-4, rtol=0)
    assert not caplog.text


def test_the_record_holds_the_normalisation_that_is_used():
    save_resnet("org/model", processor=transformers.ViTImageProcessor(size=16, do_normalize=False))
    assert open_model(Model(arch="transformers/org/model")).identity == {
        "arch": "transformers/org/model",
        "subset": None,
        "resize": 16,
        "crop": 16,
        "keep_aspect": False,
        "interpolation": "bilinear",
        "mean": (0, 0, 0),
        "std": (1, 1, 1),
    }


@pytest.mark.parametrize("given", ["state dict", "live", "parallel"])
def test_a_timm_model_gets_the_published_preprocessing_unless_its_size_is_stated(given, caplog):
    network = timm.create_model("test_resnet", num_classes=3)
    torch.save(network.state_dict(), "m.pt")
    live = {"live": network, "parallel": torch.nn.DataParallel(network)}.get(given)

    def preprocessing(**settings):
        settings |= {} if live else {"checkpoint": "m.pt", "arch": "timm/test_resnet"}
        return open_model(Model(**settings), live).for_image_sizes([{(99, 99)}]).preprocessing

    assert preprocessing() == preprocessing(resize="published") == TIMM_RESNET
    assert preprocessing(resize=40, crop=32) == Preprocessing(
        40, 32, mean=(0.5,) * 3, std=(0.5,) * 3
    )
    assert not caplog.text
    with pytest.raises(InputError, match=r"crop of 160, not 32\. Set the model's `resize`"):
        preprocessing(crop=32)


def test_a_live_transformers_model_gets_the_processor_saved_beside_it():
    save_resnet("saved")
    network = transformers.AutoModelForImageClassification.from_pretrained("saved")
    source = open_model(Model(), network)
    assert source.preprocessing == Preprocessing(16, 16, mean=(0.5,) * 3, std=(0.5,) * 3)


@pytest.mark.parametrize("given", ["folder", "transformers", "torchvision", "wrapped"])
def test_a_librarys_model_without_published_preprocessing_stops_until_it_is_stated(given):
    live = {
        "transformers": save_resnet("saved"),
        "torchvision": small_vit("torchvision")[0],
        "wrapped": torch.nn.Sequential(timm.create_model("test_resnet")),
    }.get(given)
    Path("saved/preprocessor_config.json").unlink()
    settings = {} if live else {"checkpoint": "saved"}
    with pytest.raises(InputError, match=r"Set the model's `resize` .* and `normalize`"):
        open_model(Model(**settings), live)
    with pytest.raises(InputError, match=r"Set the model's `normalize`"):
        open_model(Model(resize=None, **settings), live)
    stated = open_model(Model(resize=16, normalize="none", **settings), live)
    assert stated.preprocessing == Preprocessing(16)


def test_a_processor_that_resizes_in_its_own_way_stops_until_the_size_is_stated():
    save_resnet("saved", processor=transformers.PerceiverImageProcessorPil())
    with pytest.raises(InputError, match=r"resizes in a way of its own.* Set the model's `resize`"):
        open_model(Model(checkpoint="saved"))
    assert open_model(Model(checkpoint="saved", resize=None)).preprocessing.size is None


def test_an_adapter_does_not_resize_an_image_of_the_crops_size():
    network = timm.create_model("test_resnet", num_classes=3).eval()
    cropped = Image.fromarray(pixels(0, 160))
    expected = network(2 * transforms.ToTensor()(cropped)[None] - 1)
    close(streamtta.Adapter(network, "source").predict(cropped).logits, expected)


def test_a_domain_of_the_crops_size_is_left_alone_and_others_are_cropped_to_match():
    network = timm.create_model("test_resnet", num_classes=3)
    cropped, other = Image.fromarray(pixels(0, 160)), SCRIPT["photos"]()[0]
    source = open_model(Model(), network).for_image_sizes([{(99, 99)}, {(160, 160)}])
    assert source.identity["if_crop_size"] == "keep"
    assert source.preprocessing.resized(cropped).tobytes() == cropped.tobytes()
    by_timm = transforms.CenterCrop(160)(TIMM_RESNET.resized(other))
    assert source.preprocessing.resized(other).tobytes() == by_timm.tobytes()


def test_an_image_that_has_the_crops_size_by_chance_is_resized():
    source = open_model(Model(), timm.create_model("test_resnet", num_classes=3))
    assert source.for_image_sizes([{(99, 99), (160, 160)}]).preprocessing == TIMM_RESNET


def test_resize_published_resizes_even_a_domain_of_the_crops_size():
    source = open_model(Model(resize="published"), timm.create_model("test_resnet", num_classes=3))
    assert source.for_image_sizes([{(160, 160)}]).preprocessing == TIMM_RESNET


def test_a_run_plays_images_of_the_crops_size_as_they_are_and_records_it():
    write_tar("x.tar", {"a.png": encoded(0, side=160), "a.cls": b"0"})
    torch.save(timm.create_model("test_resnet", num_classes=2).state_dict(), "m.pt")
    scenario = {
        "stream": {"domains": {"d": {"shards": "x.tar"}}, "sequence": ["d"]},
        "model": {"checkpoint": "m.pt", "arch": "timm/test_resnet"},
        "learners": "source",
        "workers": 0,
    }
    (batch,) = streamtta.batches(scenario)
    assert np.array_equal(batch.images[0].permute(1, 2, 0), pixels(0, 160))
    streamtta.run(scenario, "out")
    record = json.loads(Path("out/source/seed-0/run.json").read_text())
    assert record["settings"]["model"]["if_crop_size"] == "keep"


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_cached_hub_model_with_only_bin_weights_opens_offline(library, monkeypatch, tmp_path):
    name = {"timm": "timm/test_resnet.r160_in1k", "transformers": "org/model"}[library]
    repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
    snapshot = repository / "snapshots" / ("0" * 40)
    write(repository / "refs" / "main", snapshot.name)
    network = save_resnet(snapshot)
    (snapshot / "model.safetensors").unlink()
    network = timm.create_model("test_resnet") if library == "timm" else network
    torch.save(network.state_dict(), snapshot / "pytorch_model.bin")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    source = open_model(Model(arch=name if library == "timm" else f"transformers/{name}"))
    close(list(source.network.state_dict().values()), list(network.state_dict().values()))


@pytest.mark.parametrize("library", ["timm", "torchvision", "transformers"])
def test_a_live_vit_takes_another_size_as_in_its_library(library):
    network, expected = small_vit(library)
    views = torch.rand(2, 3, 24, 24)
    source = open_model(Model(resize=None, normalize="none"), network)
    close(source.classifier((24, 24))(views).logits, expected(views))


SMALL_VIT = {"arch": "test_vit", "arguments": {"patch_size": 4}, "normalize": "none"}


@pytest.fixture
def vit_for_16_px():
    network = timm.create_model("test_vit", img_size=16, patch_size=4, num_classes=3).eval()
    torch.save(network.state_dict(), "m.pt")
    return network


def test_a_vit_built_for_another_size_stops_until_the_size_is_stated(vit_for_16_px):
    for live in None, vit_for_16_px:
        with pytest.raises(InputError, match=r"images of 16 x 16, and .* is for 160 x 160\. Set"):
            open_model(Model(checkpoint="m.pt", **SMALL_VIT), live)
    source = open_model(Model(checkpoint="m.pt", resize=None, **SMALL_VIT))
    views = torch.rand(2, 3, 16, 16)
    close(source.classifier((16, 16))(views).logits, vit_for_16_px(views))


def test_a_vit_that_was_adapted_to_larger_images_loads_from_its_checkpoint(vit_for_16_px):
    source = open_model(Model(checkpoint="m.pt", resize=None, **SMALL_VIT))
    larger, views = source.classifier((24, 24)), torch.rand(2, 3, 24, 24)
    write_checkpoint(Path("ours.pt"), source.checkpoint(larger.network))
    again = open_model(Model(checkpoint="ours.pt")).classifier((24, 24))
    close(again(views).logits, larger(views).logits)


def test_a_transformers_state_dict_loads_under_its_stored_names():
    network, _ = small_vit("transformers")
    network.save_pretrained("org/model")
    transformers.ViTImageProcessor(size=16).save_pretrained("org/model")
    shutil.move("org/model/model.safetensors", "m.safetensors")
    model = open_model(Model(arch="transformers/org/model", checkpoint="m.safetensors"))
    views = torch.rand(2, 3, 16, 16)
    close(model.classifier((16, 16))(views).logits, network(views * 2 - 1).logits)


def test_a_folder_that_timm_saved_needs_no_other_key():
    network = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models._hub.save_for_hf(network, "saved", {"label_names": ["x", "y", "z"]})
    model, views = open_model(Model(checkpoint="saved")), torch.rand(2, 3, 160, 160)
    assert (model.labels, model.preprocessing.crop) == (("x", "y", "z"), 160)
    close(model.classifier((168, 168))(views).logits, network(views * 2 - 1))


def test_a_checkpoint_cannot_make_a_library_fetch_or_open_anything():
    with pytest.raises(InputError, match="cannot hold pretrained, checkpoint_path"):
        architectures.build_untrained(
            "test_vit", 2, {"pretrained": True, "checkpoint_path": "m.pt"}
        )
    config = {"model_type": "resnet", "depths": [1], "hidden_sizes": [8]}
    network, _ = architectures.build_untrained(
        "transformers/resnet", 2, config=config | {"attn_implementation": "unknown"}
    )
    assert network.model.config._attn_implementation == "eager"


def pack_classes(*names):
    for number in range(4 * len(names)):
        path = Path("raw", "photos", names[number % len(names)], f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(number, 16)).save(path)
    streamtta.pack("raw", "data")


@pytest.mark.parametrize(("pretrained", "head"), [(True, "bottleneck"), (False, "plain")])
def test_a_trained_transformers_model_loads_from_its_checkpoint_alone(pretrained, head):
    pack_classes("x", "y")
    save_resnet("org/model")
    options = {"pretrained": pretrained, "head": head, "epochs": 1}
    streamtta.train("data/photos", "transformers/org/model", "m.pt", **options)
    shutil.rmtree("org")
    source = open_model(Model(checkpoint="m.pt"))
    model = source.classifier((16, 16))
    assert (source.class_names, source.labels) == (("x", "y"), None)
    assert model(torch.rand(3, 3, 16, 16)).logits.shape == (3, 2)
    shapes = sorted(parameter.numel() for parameter in model.head_parameters())
    assert shapes == ([2, 16] if head == "plain" else [2, 2, 256, 256, 256, 512, 2048])
