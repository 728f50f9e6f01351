import argparse
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from helpers import save_tiny_model, tiny_network, write
from torch import nn
from torch.nn import functional as F

import streamtta
from streamtta import InputError
from streamtta.migrate.small_formats import upgrade_checkpoint
from streamtta.models.checkpoints import write_checkpoint
from streamtta.models.config import Model
from streamtta.models.networks import BottleneckNet, small_cnn
from streamtta.models.source_model import open_model

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def imagenet_normalized(images):
    return torchvision.transforms.functional.normalize(
        images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    )


def opened(checkpoint="m.pt", arch="small-cnn", **settings):
    return open_model(Model(checkpoint=checkpoint, arch=arch, **settings)).classifier((32, 32))


def logits(arch, path, subset=None):
    return opened(path, arch, resize=None, subset=subset)(IMAGES).logits


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def bottleneck_parts():
    backbone, norm = torchvision.models.resnet18(num_classes=256), nn.BatchNorm1d(256)
    head = nn.utils.weight_norm(nn.Linear(256, 7))
    for tensor in norm.running_mean, head.weight_g.data:
        tensor.normal_()
    return (
        backbone,
        norm,
        head,
        nn.Sequential(backbone, norm, head).eval()(imagenet_normalized(IMAGES)),
    )


def prefixed(prefix, module):
    return {prefix + name: tensor for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize("prefix", ["", "module."])
def test_checkpoints_of_adacontrast_and_cng_sfda_load(tmp_path, prefix):
    backbone, norm, head, expected = bottleneck_parts()
    parts = {"encoder.0.": backbone, "encoder.1.": norm, "fc.": head, "classifier_q.": head}
    weights = {
        k: v for name, part in parts.items() for k, v in prefixed(prefix + name, part).items()
    }
    extras = {"args": argparse.Namespace(lr=1), "best": np.float64(0.5), "torch": torch.__version__}
    torch.save({"state_dict": weights, **extras}, "m.pth.tar")
    assert_close(logits("resnet18", tmp_path / "m.pth.tar"), expected)
    with pytest.raises(InputError, match=r"does not say at what size\. Set the model's `resize`"):
        open_model(Model(arch="resnet18", checkpoint=tmp_path / "m.pth.tar"))


def test_the_three_files_of_shot_load(tmp_path):
    backbone, norm, head, expected = bottleneck_parts()
    torch.save({k: v for k, v in backbone.state_dict().items() if k[:3] != "fc."}, "source_F.pt")
    torch.save(prefixed("bottleneck.", backbone.fc) | prefixed("bn.", norm), "source_B.pt")
    torch.save(prefixed("fc.", head), "source_C.pt")
    assert_close(logits("resnet18", tmp_path), expected)


class RandomWeights(dict):
    """This state dict fills itself with random weights while its methods compute a forward pass."""

    def conv(self, maps, name, width, size, stride=1, groups=1):
        shape = (width, maps.shape[1] // groups, size, size)
        self[f"{name}.weight"] = torch.randn(shape) / (size * maps.shape[1] ** 0.5)
        return F.conv2d(maps, self[f"{name}.weight"], None, stride, size // 2, groups=groups)

    def norm(self, maps, name):
        parts = {
            part: torch.rand(maps.shape[1]) + 0.5
            for part in ("running_mean", "running_var", "weight", "bias")
        }
        self.update({f"{name}.{part}": tensor for part, tensor in parts.items()})
        return F.batch_norm(maps, **parts)

    def head(self, maps, name, classes):
        weight, bias = torch.randn(classes, maps.shape[1]) / maps.shape[1], torch.randn(classes)
        self.update({f"{name}.weight": weight, f"{name}.bias": bias})
        return F.linear(maps.mean((2, 3)), weight, bias)


def test_the_wide_resnet_of_robustbench_loads():
    weights = RandomWeights()
    maps = weights.conv(IMAGES, "conv1", 16, 3)
    for block, width in enumerate([160, 320, 640], 1):
        for layer in range(4):
            name, stride = f"block{block}.layer.{layer}", 2 if layer == 0 and block > 1 else 1
            inner = weights.norm(maps, f"{name}.bn1").relu()
            if layer == 0:
                maps = weights.conv(inner, f"{name}.convShortcut", width, 1, stride)
            inner = weights.norm(
                weights.conv(inner, f"{name}.conv1", width, 3, stride), f"{name}.bn2"
            )
            maps = maps + weights.conv(inner.relu(), f"{name}.conv2", width, 3)
    expected = weights.head(weights.norm(maps, "bn1").relu(), "fc", 10)
    torch.save(
        {"state_dict": {f"model.{name}": tensor for name, tensor in weights.items()}}, "m.pt"
    )
    assert_close(logits("wrn-28-10", Path("m.pt")), expected)


def test_the_resnext_of_robustbench_loads_with_or_without_its_constants():
    weights = RandomWeights()
    maps = weights.norm(weights.conv(2 * IMAGES - 1, "conv_1_3x3", 64, 3), "bn_1").relu()
    for stage, width in enumerate([256, 512, 1024], 1):
        for block in range(3):
            name, stride = f"stage_{stage}.{block}", 2 if block == 0 and stage > 1 else 1
            inner = weights.conv(maps, f"{name}.conv_reduce", width // 2, 1)
            inner = weights.norm(inner, f"{name}.bn_reduce").relu()
            inner = weights.conv(inner, f"{name}.conv_conv", width // 2, 3, stride, groups=4)
            inner = weights.norm(inner, f"{name}.bn").relu()
            inner = weights.conv(inner, f"{name}.conv_expand", width, 1)
            if block == 0:
                maps = weights.conv(maps, f"{name}.downsample.0", width, 1, stride)
                maps = weights.norm(maps, f"{name}.downsample.1")
            maps = (maps + weights.norm(inner, f"{name}.bn_expand")).relu()
    expected = weights.head(maps, "classifier", 100)
    for constants in {}, dict.fromkeys(("mu", "sigma"), torch.full((1, 3, 1, 1), 0.5)):
        torch.save(weights | constants, "m.pt")
        assert_close(logits("resnext-29", Path("m.pt")), expected)


def test_timm_safetensors_use_the_constants_that_the_architecture_declares(tmp_path):
    network = timm.create_model("test_resnet", num_classes=5).eval()
    assert network.pretrained_cfg["mean"] == (0.5, 0.5, 0.5)
    safetensors.torch.save_file(network.state_dict(), "m.safetensors")
    assert_close(logits("timm/test_resnet", tmp_path / "m.safetensors"), network(IMAGES * 2 - 1))


def test_a_torchvision_state_dict_answers_with_a_subset_of_its_classes(tmp_path):
    network = torchvision.models.shufflenet_v2_x0_5().eval()
    torch.save(network.state_dict(), "m.pt")
    expected = network(imagenet_normalized(IMAGES))[:, [7, 3]]
    assert_close(logits("torchvision/shufflenet_v2_x0_5", tmp_path / "m.pt", (7, 3)), expected)


def test_our_own_checkpoint_is_enough_by_itself(tmp_path):
    save_tiny_model("m.pt", names=("a", "b", "c", "d"))
    assert open_model(Model(checkpoint="m.pt")).class_names == ("a", "b", "c", "d")
    assert_close(logits(None, tmp_path / "m.pt"), tiny_network().eval()(IMAGES))


def test_the_two_files_of_ucon_sfda_load(tmp_path):
    backbone, norm, head, expected = bottleneck_parts()
    trunk = nn.Sequential(*list(backbone.children())[:-1])
    weights = {k: v for k, v in backbone.state_dict().items() if k[:3] != "fc."}
    weights |= prefixed("feature_layers.", trunk) | prefixed("bottle.", backbone.fc)
    torch.save(weights | prefixed("bn.", norm), "source_F.pt")
    torch.save({"fc.weight": head.weight, "fc.bias": head.bias}, "source_C.pt")
    assert_close(logits("resnet18", tmp_path), expected)


@pytest.mark.parametrize("prefix", ["net.", "model.module.", "learner.net._orig_mod."])
def test_a_wrappers_prefix_and_training_state_are_dropped(prefix, caplog):
    network = small_cnn(3).eval()
    torch.save({"state_dict": prefixed(prefix, network) | {"loss.weight": torch.ones(3)}}, "m.pt")
    assert_close(opened()(IMAGES).logits, network(IMAGES))
    assert not caplog.text


def test_a_wrappers_other_weights_stop_until_they_are_left_out():
    network = small_cnn(3).eval()
    optimizer = {"state": {0: {"exp_avg": torch.ones(3)}}}
    best = prefixed("net.", network) | {"temperature": torch.ones(1)}
    torch.save({"best": best, "optimizer": optimizer}, "m.pt")
    with pytest.raises(InputError, match=r"holds best\.temperature, which .* `weights: best\.net`"):
        opened()
    assert_close(opened(weights="best.net")(IMAGES).logits, network(IMAGES))


@pytest.mark.parametrize(("prefix", "key"), [("net.", None), ("net.", "net"), ("", None)])
def test_a_wrappers_mean_stops_until_the_normalisation_is_stated(prefix, key, caplog):
    network = small_cnn(3).eval()
    constants = {"mean": torch.full((1, 3, 1, 1), 0.25), "std": torch.tensor(0.5)}
    torch.save(constants | prefixed(prefix, network), "m.pt")
    with pytest.raises(InputError, match=r"mean \[0.25, 0.25, 0.25\] and std \[0.5\].*`normalize`"):
        opened(weights=key)
    model = opened(weights=key, normalize={"mean": 0.25, "std": 0.5})
    assert_close(model(IMAGES).logits, network(2 * IMAGES - 0.5))
    assert not caplog.text


def test_the_normalisation_in_robustbenchs_imagenet_files_is_used(caplog):
    network, constants = small_cnn(3).eval(), torch.tensor([0.1, 0.2, 0.4]).view(1, 3, 1, 1)
    stored = {"normalize.mean": constants, "normalize.std": 2 * constants}
    torch.save(stored | prefixed("model.", network), "m.pt")
    for model in opened(), opened(weights="model"):
        assert_close(model(IMAGES).logits, network((IMAGES - constants) / (2 * constants)))
    assert not caplog.text


@pytest.mark.parametrize(("raw", "ema"), [("model", "ema"), ("state_dict", "state_dict_ema")])
def test_averaged_weights_stop_until_one_set_is_chosen(raw, ema, caplog):
    network, averaged = small_cnn(3).eval(), torch.optim.swa_utils.AveragedModel(small_cnn(3))
    torch.save({raw: network.state_dict(), ema: averaged.state_dict()}, "m.pt")
    assert_close(opened(weights=ema)(IMAGES).logits, averaged.eval()(IMAGES))
    assert_close(opened(weights=raw)(IMAGES).logits, network(IMAGES))
    assert not caplog.text
    with pytest.raises(InputError, match=f"`weights: {raw}` or `weights: {ema}`"):
        opened()
    with pytest.raises(InputError, match="no weights under 'best'"):
        opened(weights="best")


def test_two_prefixes_that_fit_need_a_choice():
    student, teacher = small_cnn(3), small_cnn(3).eval()
    torch.save(prefixed("student.", student) | prefixed("teacher.", teacher), "m.pt")
    with pytest.raises(InputError, match="several sets of weights that fit: student, teacher"):
        opened()
    assert_close(opened(weights="teacher")(IMAGES).logits, teacher(IMAGES))


def test_a_copy_under_a_prefix_needs_a_choice_too():
    network, averaged = small_cnn(3).eval(), small_cnn(3).eval()
    torch.save(network.state_dict() | prefixed("ema.", averaged), "m.pt")
    with pytest.raises(InputError, match=r"`weights: ema`; `\.` is the set without a prefix"):
        opened()
    assert_close(opened(weights=".")(IMAGES).logits, network(IMAGES))
    assert_close(opened(weights="ema")(IMAGES).logits, averaged(IMAGES))


def test_the_same_weights_under_two_keys_need_no_choice():
    network = small_cnn(3).eval()
    torch.save({"model": network.state_dict(), "best": network.state_dict()}, "m.pt")
    assert_close(opened()(IMAGES).logits, network(IMAGES))


def test_a_deeper_network_of_the_same_family_is_refused():
    torch.save(prefixed("net.", small_cnn(3).append(nn.Linear(3, 3))), "m.pt")
    with pytest.raises(InputError, match=r"does not fit small-cnn: it also holds 15\.weight"):
        opened()


def test_googlenet_loads_without_auxiliary_heads_once_transform_input_is_stated(caplog):
    options = {"aux_logits": False, "init_weights": False, "transform_input": True}
    network = torchvision.models.googlenet(num_classes=3, **options).eval()
    torch.save(network.state_dict(), "m.pt")
    given, model = [], opened(arch="googlenet", arguments={"transform_input": True}, resize=None)
    model.network.conv1.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    assert_close(model(IMAGES).logits, network(imagenet_normalized(IMAGES)))
    assert_close(given[0], IMAGES * 2 - 1)
    assert not caplog.text
    with pytest.raises(InputError, match="transform_input: true"):
        opened(arch="googlenet")


def test_a_grey_network_with_one_logit_loads():
    network, grey = small_cnn(1).eval(), IMAGES[:, :1]
    network[0] = nn.Conv2d(1, 16, 3, padding=1, bias=False)
    torch.save(network.state_dict(), "m.pt")
    model = opened(normalize={"mean": 0.1, "std": [0.3]})
    assert_close(model(grey.expand(-1, 3, -1, -1)).logits[:, 1:], network((grey - 0.1) / 0.3))


@pytest.fixture
def headless():
    """Register an architecture that has no head, save its weights, and return its builder."""

    @streamtta.register_architecture("headless", features="1")
    def build(classes, side):
        layers = nn.AdaptiveAvgPool2d(side), nn.Flatten(), nn.BatchNorm1d(3 * side * side)
        return nn.Sequential(*layers).eval()

    torch.save(build(12, 2).state_dict(), "m.pt")
    return build


def test_a_plugin_takes_arguments_and_names_its_features(headless):
    model = opened(arch="headless", arguments={"side": 2})
    assert_close(model(IMAGES).features, F.adaptive_avg_pool2d(IMAGES, 2).flatten(1))


def test_a_live_network_without_a_head_has_no_features(headless):
    assert not open_model(Model(), headless(12, 2)).classifier((32, 32)).has_features


def test_an_argument_that_a_plugin_does_not_take_is_refused(headless):
    with pytest.raises(InputError, match=r"cannot build headless: .*'size'"):
        opened(arch="headless", arguments={"size": 2})


def test_features_must_name_a_layer(headless):
    with pytest.raises(InputError, match="unknown layer 'pool'"):
        opened(arch="headless", arguments={"side": 2}, features="pool")


@pytest.mark.parametrize("version", [1, 2])
def test_a_vit_with_a_bottleneck_loads_from_an_older_format(version):
    network = BottleneckNet(timm.create_model("test_vit"), 3, heads=["head"]).eval()
    sizes = {"resize": 176, "crop": 160, "keep_aspect": False, "interpolation": "bilinear"}
    preprocessing = sizes | {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    content = {"arch": "test_vit", "preprocessing": preprocessing, "class_names": ("a", "b", "c")}
    content |= {"subset": (2, 0)} if version == 2 else {}
    torch.save({"streamtta_format": version, "state_dict": network.state_dict(), **content}, "m.pt")
    source, views = open_model(Model(checkpoint="m.pt")), torch.rand(2, 3, 160, 160)
    assert source.identity == {"arch": "test_vit", "subset": content.get("subset"), **preprocessing}
    expected = network(2 * views - 1)[:, [2, 0] if version == 2 else [0, 1, 2]]
    assert_close(source.classifier((176, 176))(views).logits, expected)


def test_an_older_googlenet_keeps_the_input_that_it_was_adapted_with():
    old = {"streamtta_format": 1, "arch": "googlenet", "state_dict": {}}
    assert upgrade_checkpoint(old)["arguments"] == {"transform_input": False}
    chosen = old | {"streamtta_format": 2, "arguments": {"transform_input": True}}
    assert upgrade_checkpoint(chosen)["arguments"] == {"transform_input": True}


def test_class_names_replace_the_checkpoints():
    save_tiny_model("m.pt", names=("a", "b", "c", "d"))
    model = open_model(Model(checkpoint="m.pt", class_names=["w", "x", "y", "z"]))
    assert model.class_names == ("w", "x", "y", "z")


@pytest.mark.parametrize(
    ("subset", "message"), [([1, 2, 1], "class 1 more than once"), ("data", "needs a stream")]
)
def test_a_bad_subset_is_refused(subset, message):
    save_tiny_model("m.pt")
    with pytest.raises(InputError, match=message):
        opened(subset=subset)


def test_our_checkpoint_has_no_second_set_of_weights_to_choose():
    save_tiny_model("m.pt")
    with pytest.raises(InputError, match="one set of weights, and none under 'ema'"):
        opened(weights="ema")


def test_our_checkpoint_carries_every_setting():
    save_tiny_model("m.pt")
    settings = {"resize": [40, 36], "crop": 32, "keep_aspect": True, "bgr": True, "subset": [2, 0]}
    source = open_model(Model(checkpoint="m.pt", features="encoder.0.13", **settings))
    write_checkpoint(Path("ours.pt"), source.checkpoint(source.network))
    assert torch.load("ours.pt")["streamtta_format"] == 3
    again = open_model(Model(checkpoint="ours.pt"))
    assert (again.identity, again.digest) == (source.identity, source.digest)
    seen = again.classifier((40, 36))(IMAGES)
    assert_close(seen.logits, tiny_network().eval()(IMAGES.flip(1))[:, [2, 0]])
    assert seen.features.shape == (2, 64)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_graphs_are_told_from_damaged_files():
    torch.jit.script(nn.Linear(2, 2)).save("m.pt")
    torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)), "m.pt2")
    for name, kind in ("m.pt", "TorchScript"), ("m.pt2", "torch.export"):
        with pytest.raises(InputError, match=f"{kind}.*model.state_dict"):
            opened(name)


class RunsCodeWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>Sign in</html>", "not a whole PyTorch .* starting b'<html>"),
        ({"state_dict": RunsCodeWhenUnpickled()}, "could run code"),
        ({"epoch": 3}, "holds epoch, but no state dict"),
        (
            {"0.weight": torch.zeros(1)},
            "does not fit small-cnn: it lacks .* shapes differ in 0.weight",
        ),
        ({"streamtta_format": 99}, "format version 99"),
    ],
    ids=range(5),
)
def test_bad_checkpoints_say_what_was_found(tmp_path, content, message):
    write("m.pt", content) if isinstance(content, bytes) else torch.save(content, "m.pt")
    with pytest.raises(InputError, match=message):
        open_model(Model(arch="small-cnn", checkpoint=tmp_path / "m.pt"))
    assert os.listdir() == ["m.pt"]
