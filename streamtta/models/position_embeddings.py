"""This module adapts a network with a fixed image size, such as a ViT, to another size."""

import inspect
import math
from collections import OrderedDict
from typing import Any

from torch import nn

from streamtta.models.copies import Weights
from streamtta.models.ensemble import members_of
from streamtta.vision.views import Size


def adapt_to_image_size(network: nn.Module, size: Size) -> bool:
    """Interpolate the position embeddings to `size`. Return False if the library cannot."""
    return all(_adapt_member(member, size) for member in members_of(network))


def stored_image_size(network: nn.Module, weights: Weights) -> Size | None:
    """Return the square image size that the weights' position embeddings were made for, if any."""
    patches = next((m for m in network.modules() if isinstance(m, nn.Conv2d)), None)
    for name, embeddings in weights.items():
        if patches and "pos" in name and embeddings.ndim == 3:
            # Rounding the square root down leaves out the class tokens.
            side = math.isqrt(embeddings.shape[1]) * patches.stride[0]
            return side, side
    return None


def _adapt_member(network: nn.Module, size: Size) -> bool:
    for module in network.modules():
        if hasattr(module, "set_input_size"):
            _resize_timm(module, size)
        elif type(module).__module__ == "torchvision.models.vision_transformer":
            _resize_torchvision(module, size)
        elif "interpolate_pos_encoding" in inspect.signature(type(module).forward).parameters:
            module.register_forward_pre_hook(_ask_to_interpolate, with_kwargs=True)
        else:
            continue
        return True
    return False


def _resize_timm(network: Any, size: Size) -> None:
    kept = {}
    if "window_size" in inspect.signature(network.set_input_size).parameters:
        # Swin would otherwise choose a window size that it was not trained with.
        windows = (m.window_size for m in network.modules() if hasattr(m, "window_size"))
        kept["window_size"] = next(windows)
    network.set_input_size(img_size=size, **kept)


def _resize_torchvision(network: Any, size: Size) -> None:
    from torchvision.models.vision_transformer import interpolate_embeddings

    name = "encoder.pos_embedding"
    old = OrderedDict({name: network.encoder.pos_embedding.detach()})
    new = interpolate_embeddings(size[0], network.patch_size, old)[name]
    network.encoder.pos_embedding = nn.Parameter(new.contiguous())
    network.image_size = size[0]


def _ask_to_interpolate(
    network: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return args, kwargs | {"interpolate_pos_encoding": True}
