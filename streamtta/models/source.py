"""The source model that every run starts from."""

import copy
import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from streamtta.errors import InputError, some, under
from streamtta.models import architectures
from streamtta.models.checkpoints import Weights, read_checkpoint
from streamtta.models.classifier import Classifier
from streamtta.models.heads import BottleneckNet
from streamtta.vision.geometry import Size
from streamtta.vision.preprocessing import Preprocessing

_TRIAL_CLASSES = 1000


@dataclass(frozen=True)
class SourceModel:
    network: nn.Module
    preprocessing: Preprocessing
    arch: str | None = None
    class_names: tuple[str, ...] | None = None

    def classifier(self, image_size: Size, subset: tuple[int, ...] | None = None) -> Classifier:
        """A copy for one run to change."""
        return Classifier(copy.deepcopy(self.network).cpu(), self.preprocessing, image_size, subset)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, tensor in sorted(self.network.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()


def load_source_model(arch: str | None, path: Path | None) -> SourceModel:
    """The weights at `path`, or without one the published weights of `arch`."""
    if path is None:
        if arch is None:
            raise InputError("give the model's `checkpoint`, its `arch`, or both")
        with under("arch"):
            return SourceModel(*architectures.published(arch), arch)

    with under("checkpoint"):
        checkpoint = read_checkpoint(path)
    if (arch := arch or checkpoint.arch) is None:
        raise InputError(f"{path} does not name its architecture; set `arch`, such as resnet50")
    with under("arch"):
        network, usual = _network_for(arch, checkpoint.weights)
    weights = _without_wrapper(checkpoint.weights, network)
    if differences := _differences(network.state_dict(), weights):
        raise InputError(
            f"{path} does not fit {arch}: {'; '.join(differences)}. Check `arch`; where the two "
            "libraries share a name, choose with timm/NAME or torchvision/NAME",
            at=("checkpoint",),
        )
    network.load_state_dict(weights)
    return SourceModel(network, checkpoint.preprocessing or usual, arch, checkpoint.class_names)


def _network_for(arch: str, weights: Weights) -> tuple[nn.Module, Preprocessing]:
    """Build `arch` with the head and the number of classes that the weights have."""
    network, usual = architectures.untrained(arch, _TRIAL_CLASSES)
    weights = _without_wrapper(weights, network)
    if "fc.weight_v" in weights and "encoder.1.weight" in weights:
        return BottleneckNet(network, *weights["fc.weight_v"].shape), usual
    for name, expected in reversed(network.state_dict().items()):
        if expected.shape[:1] == (_TRIAL_CLASSES,) and name in weights:
            if len(weights[name]) == _TRIAL_CLASSES:
                break
            return architectures.untrained(arch, len(weights[name]))
    return network, usual


def _without_wrapper(weights: Weights, network: nn.Module) -> Weights:
    """Drop the `model.` that RobustBench and Lightning put before every name."""
    if not weights.keys().isdisjoint(network.state_dict()):
        return weights
    return {re.sub(r"^model\.(module\.)?", "", name): tensor for name, tensor in weights.items()}


def _differences(expected: Weights, found: Weights) -> list[str]:
    missing = [
        name for name in expected if name not in found and not name.endswith("batches_tracked")
    ]
    extra = [name for name in found if name not in expected]
    reshaped = [
        f"{name} ({list(found[name].shape)}, not {list(tensor.shape)})"
        for name, tensor in expected.items()
        if name in found and found[name].shape != tensor.shape
    ]
    kinds = {"it lacks": missing, "it also holds": extra, "shapes differ in": reshaped}
    return [f"{kind} {some(names, 3)}" for kind, names in kinds.items() if names]
