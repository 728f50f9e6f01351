"""This module turns the images that a caller has into one uint8 batch."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from streamtta.errors import InputError
from streamtta.files import PathLike
from streamtta.vision.decode import PixelRange, UnreadableImageError, as_rgb, decode
from streamtta.vision.preprocessing import Preprocessing

OneImage = Image.Image | PathLike | bytes
Images = Tensor | Sequence[OneImage] | OneImage

ONE_IMAGE = (Image.Image, str, os.PathLike, bytes, bytearray, memoryview)


def to_batch(
    images: Images, preprocessing: Preprocessing, pixel_range: PixelRange | None = None
) -> Tensor:
    """Return the images as (batch, 3, height, width), resized as the model asks."""
    if isinstance(images, Tensor):
        if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] != 3:
            raise InputError(
                f"got a {images.dtype} tensor of shape {tuple(images.shape)}; give uint8 pixels "
                "of shape (batch, 3, height, width), neither scaled nor normalised"
            )
        if images.numel() and preprocessing.size in (None, images.shape[2:]):
            return images
        images = [Image.fromarray(pixels) for pixels in images.permute(0, 2, 3, 1).cpu().numpy()]
    listed = images if isinstance(images, list | tuple) else [images]
    opened = (_open(number, image, pixel_range) for number, image in enumerate(listed))
    arrays = [np.asarray(preprocessing.resized(image)) for image in opened]
    if not arrays:
        raise InputError("there are no images in this batch")
    for array in arrays:
        require_size(array.shape[:2], arrays[0].shape[:2])
    return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)


def require_size(found: Sequence[int], usual: Sequence[int]) -> None:
    if tuple(found) != tuple(usual):
        raise InputError(
            f"an image is {found[1]} x {found[0]}, where others are {usual[1]} x {usual[0]}; "
            "give the model a `resize`"
        )


def _open(number: int, image: object, pixel_range: PixelRange | None) -> Image.Image:
    try:
        if isinstance(image, Image.Image):
            return as_rgb(image, pixel_range)
        if isinstance(image, str | os.PathLike):
            return decode(Path(image).read_bytes(), pixel_range)
        if isinstance(image, bytes | bytearray | memoryview):
            return decode(bytes(image), pixel_range)
    except (OSError, ValueError, UnreadableImageError) as error:
        name = f" ({os.fspath(image)})" if isinstance(image, str | os.PathLike) else ""
        raise InputError(f"image {number} of the batch{name} is unreadable: {error}") from None
    raise InputError(
        f"image {number} of the batch is a {type(image).__name__}; give Pillow images, paths or "
        "encoded bytes, or the whole batch as one uint8 tensor"
    )
