"""This module defines the networks that neither timm nor torchvision has.

They are three small architectures for CIFAR-sized images, and the bottleneck head that source-free
methods put on any backbone.
"""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from streamtta.errors import InputError
from streamtta.models.dry_run import DryRun, class_scores, dummy_images

BOTTLENECK_WIDTH = 256


def small_cnn(classes: int) -> nn.Module:
    """Build a network of four convolutions, for images of about 32 px."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in (3, 16, 1), (16, 32, 2), (32, 64, 2), (64, 64, 1):
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def wide_resnet_28_10(classes: int) -> nn.Module:
    """Build WRN-28-10 (Zagoruyko and Komodakis, 2016), with RobustBench's layer names."""
    parts = OrderedDict[str, nn.Module](conv1=nn.Conv2d(3, 16, 3, padding=1, bias=False))
    stages = (16, 160, 1), (160, 320, 2), (320, 640, 2)
    for number, (inputs, width, stride) in enumerate(stages, 1):
        blocks = [_WideBlock(inputs, width, stride), *(_WideBlock(width, width) for _ in range(3))]
        parts[f"block{number}"] = nn.Sequential(OrderedDict(layer=nn.Sequential(*blocks)))
    parts.update(
        bn1=nn.BatchNorm2d(640),
        relu=nn.ReLU(inplace=True),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(640, classes),
    )
    return nn.Sequential(parts)


def resnext_29(classes: int) -> nn.Module:
    """Build AugMix's ResNeXt-29 (Xie et al., 2017), with RobustBench's layer names."""
    parts = OrderedDict[str, nn.Module](
        conv_1_3x3=nn.Conv2d(3, 64, 3, padding=1, bias=False),
        bn_1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
    )
    for number, (inputs, width, stride) in enumerate([(64, 256, 1), (256, 512, 2), (512, 1024, 2)]):
        parts[f"stage_{number + 1}"] = nn.Sequential(
            _GroupedBlock(inputs, width, stride),
            _GroupedBlock(width, width),
            _GroupedBlock(width, width),
        )
    parts.update(
        pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), classifier=nn.Linear(1024, classes)
    )
    return _Centred(parts)


class BottleneckNet(nn.Module):
    """This network is a backbone, a linear bottleneck with BatchNorm, and a classifier.

    The bottleneck replaces the backbone's own head. `heads` names the layers of that head; by
    default they are found by a dry run. The parts are named as in AdaContrast's checkpoints.
    """

    def __init__(
        self,
        backbone: nn.Module,
        classes: int,
        width: int = BOTTLENECK_WIDTH,
        heads: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.heads = tuple(heads or _find_head_names(backbone))
        for name in self.heads:
            replace_head(backbone, name, width, add_bias=True)
        self.encoder = nn.Sequential(backbone, nn.BatchNorm1d(width))
        self.fc = WeightNormLinear(width, classes)
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        backbone, norm = self.encoder
        return self.fc(norm(class_scores(backbone(images), images.shape[0])))

    def bottleneck(self) -> nn.Module:
        backbone, norm = self.encoder
        return nn.ModuleList([*map(backbone.get_submodule, self.heads), norm])


class WeightNormLinear(nn.Module):
    """This linear layer has weight normalisation.

    Unlike a layer under either of torch's `weight_norm` functions, it can be deep-copied into an
    independent layer.
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        plain = nn.Linear(width, classes)
        self.bias = plain.bias
        self.weight_g = nn.Parameter(plain.weight.detach().norm(dim=1, keepdim=True))
        self.weight_v = plain.weight

    @property
    def weight(self) -> Tensor:
        return self.weight_g * F.normalize(self.weight_v)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias)


def head_names(dry_run: DryRun) -> list[str]:
    """Return the names of the layers that `replace_head` must replace."""
    names = {layer: name for name, layer in dry_run.network.named_modules()}
    layers = [call.layer for call in dry_run.heads()]
    if not layers or not all(isinstance(layer, nn.Linear | nn.Conv2d) for layer in layers):
        raise InputError(
            "this architecture has no linear head to replace; train it from scratch, with "
            "--head plain"
        )
    return [names[layer] for layer in layers]


def replace_head(network: nn.Module, name: str, outputs: int, add_bias: bool = False) -> None:
    """Replace a layer by an untrained layer of the same kind, with this many outputs."""
    old = network.get_submodule(name)
    bias = add_bias or old.bias is not None
    inputs = network.get_parameter(f"{name}.weight").shape[1]
    network.set_submodule(
        name,
        nn.Conv2d(inputs, outputs, old.kernel_size, padding=old.padding, bias=bias)  # type: ignore[arg-type]
        if isinstance(old, nn.Conv2d)
        else nn.Linear(inputs, outputs, bias),
    )


def _find_head_names(network: nn.Module) -> list[str]:
    """Return the names of the head's layers, when the size of the images is not known."""
    if type(network) is nn.Sequential and isinstance(network[-1], nn.Linear):
        return [*network._modules][-1:]  # The layers run in order, so the last one is the head.
    return head_names(DryRun(network.eval(), dummy_images(3, (224, 224))))


class _WideBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int = 1) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(inputs)
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.convShortcut = (
            None if inputs == width else nn.Conv2d(inputs, width, 1, stride, bias=False)
        )

    def forward(self, maps: Tensor) -> Tensor:
        activated = F.relu(self.bn1(maps))
        residual: Tensor = self.conv2(F.relu(self.bn2(self.conv1(activated))))
        shortcut: Tensor = self.convShortcut(activated) if self.convShortcut else maps
        return shortcut + residual


class _Centred(nn.Sequential):
    """This sequence of layers first rescales pixels from [0, 1] to [-1, 1].

    The two constants are not saved, so a checkpoint may hold them or leave them out.
    """

    mu: Tensor
    sigma: Tensor

    def __init__(self, parts: OrderedDict[str, nn.Module]) -> None:
        super().__init__(parts)
        for name in "mu", "sigma":
            self.register_buffer(name, torch.full((1, 3, 1, 1), 0.5), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        maps = (images - self.mu) / self.sigma
        for layer in self:
            maps = layer(maps)
        return maps


class _GroupedBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int = 1) -> None:
        super().__init__()
        inner = width // 2
        self.conv_reduce = nn.Conv2d(inputs, inner, 1, bias=False)
        self.bn_reduce = nn.BatchNorm2d(inner)
        self.conv_conv = nn.Conv2d(inner, inner, 3, stride, padding=1, groups=4, bias=False)
        self.bn = nn.BatchNorm2d(inner)
        self.conv_expand = nn.Conv2d(inner, width, 1, bias=False)
        self.bn_expand = nn.BatchNorm2d(width)
        self.downsample = nn.Sequential()
        if inputs != width:
            self.downsample.append(nn.Conv2d(inputs, width, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(width))

    def forward(self, maps: Tensor) -> Tensor:
        inner = F.relu(self.bn_reduce(self.conv_reduce(maps)))
        inner = F.relu(self.bn(self.conv_conv(inner)))
        return F.relu(self.downsample(maps) + self.bn_expand(self.conv_expand(inner)))
