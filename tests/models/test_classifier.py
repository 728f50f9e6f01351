import copy

import pytest
import timm
import torch
import torchvision
from helpers import random_images, tiny_classifier
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torchvision.transforms.functional import to_tensor

from streamtta import InputError
from streamtta.models.config import Model
from streamtta.models.source_model import open_model

IMAGES = random_images(5)
VIEWS = IMAGES / 255
close = torch.testing.assert_close


def wrapped(network, size=12, **settings):
    return open_model(Model(**settings), network).classifier((size, size))


class Cosine(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(6, 4))

    def forward(self, features):
        return 8 * F.normalize(features) @ F.normalize(self.centres, dim=0)


class Net(nn.Module):
    """This network defines its head first, among other linear layers that resemble a head."""

    def __init__(self, finish=lambda net, f: net.fc(f), classes=4):
        super().__init__()
        self.fc, self.cosine, self.finish = nn.Linear(6, classes), Cosine(), finish
        layers = nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.AdaptiveMaxPool2d(1), nn.Flatten()
        self.body = nn.Sequential(*layers, nn.Linear(5, 4), nn.Linear(4, 6), nn.Tanh())
        self.other, self.warmth = nn.Linear(6, classes), nn.Linear(6, 1)
        self.eval()

    def forward(self, images):
        return self.finish(self, self.body(images))


HEADS = {
    "plain": lambda net, f: net.fc(f),
    "log_softmax": lambda net, f: net.fc(f).log_softmax(1),
    "temperature": lambda net, f: net.fc(f) / (1 + net.warmth(f).sigmoid()),
    "a later layer": lambda net, f: (net.fc(f), net.other(f))[0] * 2,
    "some classes": lambda net, f: net.fc(f)[:, [3, 1]],
    "inline cosine": lambda net, f: F.linear(f, F.normalize(net.fc.weight)),
}


@pytest.mark.parametrize("name", HEADS)
def test_the_head_is_found_by_running_the_network(name):
    network = Net(HEADS[name])
    if name == "inline cosine":
        del network.other, network.cosine
    model = copy.deepcopy(wrapped(network))
    close(model(IMAGES).logits, network(VIEWS))
    close(model(IMAGES).features, network.body(VIEWS))
    assert model.head is model.network.fc
    close(model.class_weights(), network.fc.weight[[3, 1] if name == "some classes" else ...])


def test_a_cosine_head_is_found():
    network = Net(lambda net, f: net.cosine(f))
    model = wrapped(network)
    close(model(IMAGES).features, network.body(VIEWS))
    close(model.class_weights(), network.cosine.centres.T)


@pytest.mark.parametrize(
    "finish",
    [
        lambda net, f: (f, net.fc(f)),
        lambda net, f: [net.fc(f), net.other(f)],
        lambda net, f: {"features": f, "logits": net.fc(f)},
        lambda net, f: net.fc(f)[..., None, None],
        lambda net, f: net.fc(f).softmax(1),
        lambda net, f: (net.fc(f).argmax(1), net.fc(f)),
    ],
    ids=["features first", "list", "dict", "maps", "probabilities", "classes first"],
)
def test_every_form_of_output_gives_the_logits(finish):
    network = Net(finish)
    seen, features = wrapped(network)(IMAGES), network.body(VIEWS)
    close(seen.logits.softmax(1), network.fc(features).softmax(1))
    close(seen.features, features)


@pytest.mark.parametrize(
    ("evaluating", "training"),
    [
        (lambda f, z: (z.softmax(1), z), lambda f, z: z),
        (lambda f, z: z.softmax(1), lambda f, z: z),
        (lambda f, z: z, lambda f, z: (f, z)),
    ],
    ids=["both, then logits", "softmax, then logits", "logits, then features first"],
)
def test_each_mode_has_its_own_form_of_output(evaluating, training):
    network = Net(lambda net, f: (training if net.training else evaluating)(f, net.fc(f)))
    plain = copy.deepcopy(network)
    plain.finish = HEADS["plain"]
    before = torch.get_rng_state()
    model, expected = wrapped(network), wrapped(plain)
    close(model.network.state_dict(), network.state_dict(), atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), before)
    for mode in "eval", "batch":
        close(model(IMAGES, mode).logits.softmax(1), expected(IMAGES, mode).logits.softmax(1))
    close(model(IMAGES, "train").logits, expected(IMAGES, "train").logits, atol=0, rtol=0)


def test_plain_tensor_attributes_follow_the_model():
    network = Net(lambda net, f: net.fc(f * net.scale) + net.shifts[0]["all"]).half()
    network.scale, network.shifts = torch.full((6,), 2.0).half(), [{"all": torch.ones(4).double()}]
    model = wrapped(network)
    assert (model.network.scale.dtype, model.network.shifts[0]["all"].dtype) == (torch.float32,) * 2
    assert model.to("meta")(IMAGES.to("meta")).logits.shape == (5, 4)
    assert model.network.scale.is_meta and model.network.shifts[0]["all"].is_meta
    assert network.scale.is_cpu and network.shifts[0]["all"].is_cpu


@pytest.mark.parametrize("finish", [torch.clone, torch.squeeze, torch.sigmoid])
def test_one_logit_is_two_classes(finish):
    network = Net(lambda net, f: finish(net.fc(f)), classes=1)
    model = wrapped(network)
    assert (model.classes, model.class_weights().shape) == (2, (2, 6))
    for count in 1, 5:
        expected = network.fc(network.body(VIEWS[:count])).sigmoid()
        close(model(IMAGES[:count]).logits.softmax(1)[:, 1:], expected)


def test_a_distilled_network_has_two_heads():
    options = {"img_size": 12, "patch_size": 4, "depth": 1, "embed_dim": 12, "num_classes": 5}
    network = timm.create_model("deit_tiny_distilled_patch16_224", **options).eval()
    model = wrapped(network, normalize="none", resize=None)
    seen = model(IMAGES)
    close(seen.features, network.forward_features(VIEWS)[:, :2].flatten(1))
    close(seen.features @ model.class_weights().T, network(VIEWS))
    assert len(model.head_parameters()) == 4


def test_the_features_of_a_convolutional_head_are_pooled():
    network = torchvision.models.squeezenet1_1(num_classes=3).eval()
    views = torch.rand(2, 3, 48, 48)
    model = wrapped(network, 48, normalize="none", resize=None)
    close(model(views).features, network.features(views).mean((2, 3)))


def test_one_input_channel_gets_the_grey_of_pillow():
    network = nn.Sequential(nn.Flatten(), nn.Linear(144, 3))
    photos = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in IMAGES]
    greys = torch.stack([to_tensor(photo.convert("L")) for photo in photos])
    close(wrapped(network)(IMAGES).logits, network(greys), atol=1e-3, rtol=0)


@pytest.mark.parametrize("passes_it_on", [True, False])
def test_a_network_that_overrides_train_keeps_its_frozen_layers(passes_it_on):
    class Frozen(Net):
        def train(self, mode=True):
            if passes_it_on:
                super().train(mode).body[1].eval()
            return self

    source = open_model(Model(), Frozen())
    model = source.classifier((12, 12))
    assert not torch.allclose(model(IMAGES, "batch").logits, model(IMAGES).logits)
    close(model(IMAGES, "train").logits, model(IMAGES).logits)
    assert model.network.body[1].num_batches_tracked == 0


@pytest.mark.parametrize("head", ["plain", "inline cosine"])
def test_a_classifier_can_be_exported_for_any_batch_size(head):
    model = wrapped(Net(HEADS[head]), crop=10, bgr=True, subset=[2, 0])

    class Logits(nn.Sequential):
        def forward(self, images):
            return self[0](images).logits

    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(Logits(model), (IMAGES[:2],), dynamic_shapes=any_batch)
    close(program.module()(IMAGES), model(IMAGES).logits)


def weight_normed(network):
    nn.utils.weight_norm(network.fc)
    return network


@pytest.mark.filterwarnings("ignore:.*is deprecated")
@pytest.mark.parametrize(
    "change",
    [Net.half, Net.bfloat16, Net.double, Net.train, nn.DataParallel, torch.compile, weight_normed],
)
def test_a_live_model_in_any_state_works_and_is_left_alone(change):
    network = Net()
    expected = network(VIEWS)
    live = change(network)
    before, training = copy.deepcopy(live.state_dict()), network.training
    model = wrapped(live)
    close(model(IMAGES).logits, expected, atol=0.02, rtol=0)
    assert (model.width, list(model.network.state_dict())) == (6, list(before))
    model(IMAGES, "train")
    close(live.state_dict(), before, atol=0, rtol=0)
    assert network.training == training
    assert all(parameter.requires_grad for parameter in live.parameters())
    assert not any(module._forward_hooks for module in live.modules())


def test_a_classifier_uses_float64_if_that_is_torchs_default():
    network = Net()
    expected = network(VIEWS)
    torch.set_default_dtype(torch.float64)
    try:
        close(wrapped(network)(IMAGES).logits, expected.double(), atol=1e-5, rtol=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_narrow_strided_shortcut_learns_without_crashing_torch():
    layers = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 16, 1, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = wrapped(nn.Sequential(*layers, nn.Linear(16, 2)), 56).requires_grad_()
    for _ in range(5):
        model(torch.rand(2, 3, 56, 56)).logits.sum().backward()
    assert model.network[1].weight.grad.isfinite().all()


def test_the_channels_come_first_on_mps(monkeypatch):
    model, strides = tiny_classifier(), []
    convolution = model.network.encoder[0][0]
    convolution.register_forward_pre_hook(lambda _, inputs: strides.append(inputs[0].stride(1)))
    model(IMAGES)
    with monkeypatch.context() as patch:
        patch.setattr(type(model), "device", torch.device("mps"))
        model.cpu()
    model(IMAGES)
    assert strides == [1, 144]
    assert convolution.weight.is_contiguous()


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (nn.Conv2d(3, 4, 3), r"one logit per class, but returns \[4, 10, 10\]"),
        (nn.Conv2d(4, 4, 3), "cannot take images of 12 x 12 .* 4 channels, but got 3"),
        (nn.Linear(4, 4, device="meta"), "meta device"),
        (Net(lambda net, f: {"out": f}), "returns out, but no `logits`"),
        (Net(lambda net, f: f.argmax(1)), "must return logits"),
    ],
    ids=range(5),
)
def test_a_network_that_is_not_a_classifier_is_refused(network, message):
    with pytest.raises(InputError, match=message):
        wrapped(network)
