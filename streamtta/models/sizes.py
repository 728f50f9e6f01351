"""This module lets a network built for one size of image, such as a ViT, take another."""

import inspect
import math
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn

from streamtta.models.ensemble import members_of
from streamtta.vision.geometry import Size


def take_size(network: nn.Module, size: Size) -> bool:
    """Have the network's own library interpolate its position embeddings, if it can."""
    return all(_take_size(member, size) for member in members_of(network))


def _take_size(network: nn.Module, size: Size) -> bool:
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


def stored_size(network: nn.Module, weights: dict[str, Tensor]) -> Size | None:
    """Return the square size of image that the weights' position embeddings were made for."""
    patches = next((m for m in network.modules() if isinstance(m, nn.Conv2d)), None)
    for name, embeddings in weights.items():
        if patches and "pos" in name and embeddings.ndim == 3:
            side = math.isqrt(embeddings.shape[1]) * patches.stride[0]  # class tokens round off
            return side, side
    return None


def _resize_timm(network: Any, size: Size) -> None:
    kept = {}
    if "window_size" in inspect.signature(network.set_input_size).parameters:
        # Or Swin would choose other windows than those that it was trained with.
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
