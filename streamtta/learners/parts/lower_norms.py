"""SAR and DeYO train only a network's lower normalisation layers, at a rate that suits its kind.

Each library names the layers of ResNets and ViTs differently. timm's names work for them all.
"""

import re
from typing import Literal

from pydantic import NonNegativeFloat
from torch import nn

from streamtta.errors import InputError
from streamtta.learners.parts.optimizer import OptimizerOptions, norm_parameters
from streamtta.models.classifier import Classifier

TOP_LAYERS = ("layer4", "blocks.9", "blocks.10", "blocks.11", "norm")
"""The authors' code leaves these layers of a ResNet and of a ViT alone."""
RESNET_RATE, VIT_RATE = 2.5e-4, 1e-3

_WRAPPERS = r"^(encoder\.0\.)?((model|backbone|module|net)\.)*"  # the first is the bottleneck's
_VIT = r"(vit|deit|beit|dinov2|vision_model)"
_TO_TIMM = {
    r"^encoder\.layers\.encoder_layer_(\d+)\.": r"blocks.\1.",  # torchvision's ViT
    r"^encoder\.ln\.": "norm.",
    rf"^{_VIT}\.(encoder\.)?layers?\.(\d+)\.": r"blocks.\3.",  # transformers' ViTs
    rf"^{_VIT}\.(post_)?layernorm\.": "norm.",
    **{rf"^resnet\.encoder\.stages\.{n}\.": f"layer{n + 1}." for n in range(4)},
}


class LowerNormOptions(OptimizerOptions):
    lr: NonNegativeFloat | Literal["auto"] = "auto"  # type: ignore[assignment]
    """`auto` is the authors' rate at a batch of 64: 1e-3 for a network with LayerNorm, such as a
    ViT, and 2.5e-4 for any other."""
    nesterov: bool = False
    frozen_layers: tuple[str, ...] = TOP_LAYERS
    """These layers are left alone. They go by timm's names or by the model's own."""


def with_rate_for(model: Classifier, options: LowerNormOptions) -> LowerNormOptions:
    """Return the options with a number for `lr`. The first normalisation layer decides `auto`."""
    if options.lr != "auto":
        return options
    first = next(iter(norm_parameters(model))).rpartition(".")[0]
    layer_norm = isinstance(model.network.get_submodule(first), nn.LayerNorm)
    return options.model_copy(update={"lr": VIT_RATE if layer_norm else RESNET_RATE})


def lower_norms(model: Classifier, frozen_layers: tuple[str, ...]) -> list[nn.Parameter]:
    """Return the normalisation's parameters outside `frozen_layers`.

    A network that has none of the default layers trains them all, as in the authors' code. Any
    other name must match a layer.
    """
    norms = norm_parameters(model)
    unmatched = [name for name in frozen_layers if not any(is_in(each, (name,)) for each in norms)]
    if unmatched and frozen_layers != TOP_LAYERS:
        last = list(norms)[-1].rpartition(".")[0]
        raise InputError(
            f"{', '.join(unmatched)} in `frozen_layers` matches no normalisation layer. Name this "
            f"model's top layers (its last is {last}), or give [] to train them all"
        )
    trained = [parameter for name, parameter in norms.items() if not is_in(name, frozen_layers)]
    if not trained:
        raise InputError("`frozen_layers` leaves it no normalisation layer to train")
    return trained


def timm_name(name: str) -> str:
    """Return a parameter's name with its start as timm would have it."""
    name = re.sub(_WRAPPERS, "", name)
    for pattern, replacement in _TO_TIMM.items():
        name = re.sub(pattern, replacement, name)
    return name


def is_in(name: str, layers: tuple[str, ...]) -> bool:
    """Return whether a parameter is in one of these layers, by the model's names or by timm's."""
    starts = tuple(f"{layer}." for layer in layers)
    spellings = name, name.removeprefix("encoder.0."), timm_name(name)
    return any(spelling.startswith(starts) for spelling in spellings)
