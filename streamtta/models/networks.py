"""This module defines the networks that neither timm nor torchvision has."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def small_cnn(classes: int) -> nn.Module:
    """Four convolutions, for images of about 32 px."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in (3, 16, 1), (16, 32, 2), (32, 64, 2), (64, 64, 1):
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def wide_resnet_28_10(classes: int) -> nn.Module:
    """WRN-28-10 (Zagoruyko and Komodakis, 2016), with the names of RobustBench's checkpoints."""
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


def resnext_29(classes: int) -> nn.Module:
    """AugMix's ResNeXt-29 (Xie et al., 2017), with the names of RobustBench's checkpoint."""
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


class _Centred(nn.Sequential):
    """It takes pixels from 0 to 1. A checkpoint may hold its two constants, or leave them out."""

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
