"""A network so small that its stored runs take a few kilobytes."""

from torch import nn

import streamtta


@streamtta.register_architecture("tiny")
def tiny(classes):
    layers = nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, classes))
