"""This module chooses the lower normalisation layers that SAR and DeYO train, and their `lr`.

Each library names the layers of ResNets and ViTs differently, so the names are mapped to timm's.
"""

import re
from typing import Literal

from pydantic import NonNegativeFloat
from torch import nn

from streamtta.errors import InputError
from streamtta.learners.parts.optimizer import OptimizerOptions, norm_parameters
from streamtta.models.classifier import Classifier

TOP_LAYERS = ("layer4", "blocks.9", "blocks.10", "blocks.11", "norm")
"""The authors' code does not train these layers of a ResNet and of a ViT."""
_RESNET_LR, _VIT_LR = 2.5e-4, 1e-3

# These prefixes come from wrappers around a network. `encoder.0.` is `BottleneckNet`'s.
_WRAPPERS = r"^(encoder\.0\.)?((model|backbone|module|net)\.)*"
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
    """This is the learning rate. `auto` is the authors' rate for batches of 64, which is 1e-3 for a
    network with LayerNorm, such as a ViT, and 2.5e-4 for any other."""
    nesterov: bool = False
    """This makes SGD use Nesterov's momentum, and has no effect on Adam."""
    frozen_layers: tuple[str, ...] = TOP_LAYERS
    """These layers are not trained. Name them as timm does, or as the model itself does."""


def resolve_auto_lr(model: Classifier, options: LowerNormOptions) -> LowerNormOptions:
    """Return the options with a number for `lr`. `auto` depends on the first norm layer's type."""
    if options.lr != "auto":
        return options
    first = next(iter(norm_parameters(model))).rpartition(".")[0]
    layer_norm = isinstance(model.network.get_submodule(first), nn.LayerNorm)
    return options.model_copy(update={"lr": _VIT_LR if layer_norm else _RESNET_LR})


def lower_norms(model: Classifier, frozen_layers: tuple[str, ...]) -> list[nn.Parameter]:
    """Return the parameters of the normalisation layers outside `frozen_layers`.

    If the default `frozen_layers` matches no layer, all layers are trained, as in the authors'
    code. In any other list, a name that matches no layer is an error.
    """
    norms = norm_parameters(model)
    unmatched = [name for name in frozen_layers if not any(_is_in(each, (name,)) for each in norms)]
    if unmatched and frozen_layers != TOP_LAYERS:
        last = list(norms)[-1].rpartition(".")[0]
        raise InputError(
            f"{', '.join(unmatched)} in `frozen_layers` matches no normalisation layer. Name this "
            f"model's top layers (its last is {last}), or give [] to train them all"
        )
    trained = [parameter for name, parameter in norms.items() if not _is_in(name, frozen_layers)]
    if not trained:
        raise InputError("`frozen_layers` leaves it no normalisation layer to train")
    return trained


def _is_in(name: str, layers: tuple[str, ...]) -> bool:
    """Return whether a parameter is in one of these layers, by the model's names or by timm's."""
    starts = tuple(f"{layer}." for layer in layers)
    spellings = name, name.removeprefix("encoder.0."), _timm_name(name)
    return any(spelling.startswith(starts) for spelling in spellings)


def _timm_name(name: str) -> str:
    """Return the name that timm would give to a parameter's block or stage."""
    name = re.sub(_WRAPPERS, "", name)
    for pattern, replacement in _TO_TIMM.items():
        name = re.sub(pattern, replacement, name)
    return name
