"""This module describes the input that a model expects, and resizes images to it."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

Triple = tuple[float, float, float]
Sides = int | tuple[int, int]
"""A size is the side of a square, or (height, width)."""

NORMALIZATIONS: dict[str, tuple[Triple, Triple]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "none": ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
}
_MAX_RESIZED_PIXELS = 50_000_000


@dataclass(frozen=True)
class Preprocessing:
    """These settings say how an image becomes a network's input.

    The loader only resizes. The classifier crops and normalises later, so that a learner can cut
    its augmented views from the whole resized image.
    """

    resize: Sides | None = None
    crop: Sides | None = None
    keep_aspect: bool = False
    """If true, the short side is resized and the excess is cut off the long side."""
    interpolation: str = "bilinear"
    mean: Triple = NORMALIZATIONS["none"][0]
    std: Triple = NORMALIZATIONS["none"][1]
    bgr: bool = False
    """If true, the network takes channels in BGR order, and `mean` and `std` are in that order."""
    truncate_crop: bool = False
    """If true, crops follow `transformers`, which rounds odd margins down and pads small images."""
    if_crop_size: Literal["resize", "keep", "pad"] = "resize"
    """This decides what happens to an image that already has the crop's size, as ImageNet-C's do.

    `resize` treats it like any other. `keep` leaves it alone, and crops all other images right
    after resizing them, so that the sizes match. `pad` mirrors its edges out to the resized size,
    so that its centre crop is the image itself. Use `pad` if the sizes are not known beforehand.
    """

    @property
    def size(self) -> tuple[int, int] | None:
        """Return the (height, width) that `resized` gives, or None if each image keeps its own."""
        size, crop = pair(self.resize), pair(self.crop)
        if self.if_crop_size == "keep":
            return crop
        if size and crop and self.truncate_crop:
            return max(size[0], crop[0]), max(size[1], crop[1])
        return size

    def resized(self, image: Image.Image) -> Image.Image:
        """Resize an image so that its centre crop matches the model's library, pixel for pixel."""
        if (target := pair(self.resize)) is None or (size := self.size) is None:
            return image
        if self.if_crop_size != "resize" and image.size[::-1] == pair(self.crop):
            return self._mirror_padded(image, size)
        method = Image.Resampling[self.interpolation.upper()]
        height, width = _covering_size(image, target) if self.keep_aspect else target
        if self.keep_aspect and height * width > _MAX_RESIZED_PIXELS:
            # Enlarging a very thin image would fill the memory, so it is cropped first.
            return ImageOps.fit(image, size[::-1], method)
        if image.size != (width, height):
            image = image.resize((width, height), method)
        if (height, width) == size:
            return image
        # Cut so that a later centre crop of the result is the centre crop of the whole image.
        crop_height, crop_width = pair(self.crop) or size
        top = self.margin(height, crop_height) - self.margin(size[0], crop_height)
        left = self.margin(width, crop_width) - self.margin(size[1], crop_width)
        return image.crop((left, top, left + size[1], top + size[0]))

    def margin(self, side: int, crop: int) -> int:
        """Return the number of pixels before a centre crop, along one side."""
        return int((side - crop) / 2) if self.truncate_crop else round((side - crop) / 2)

    def as_dict(self) -> dict[str, Any]:
        """Return the settings as plain values. The last three fields appear only if changed."""
        defaults = {"bgr": False, "truncate_crop": False, "if_crop_size": "resize"}
        return {
            key: value
            for key, value in asdict(self).items()
            if (key, value) not in defaults.items()
        }

    def _mirror_padded(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        height, width = size
        top, left = self.margin(height, image.height), self.margin(width, image.width)
        margins = (top, height - image.height - top), (left, width - image.width - left), (0, 0)
        return Image.fromarray(np.pad(np.asarray(image), margins, "reflect"))


def pair(sides: Sides | None) -> tuple[int, int] | None:
    """Return a size as (height, width). None stays None."""
    return (sides, sides) if isinstance(sides, int) else sides


def _covering_size(image: Image.Image, target: tuple[int, int]) -> tuple[int, int]:
    """Return the smallest (height, width) with the image's aspect ratio that covers `target`.

    It is rounded as torchvision and timm round it.
    """
    if target[0] == target[1]:
        side, short = target[0], min(image.size)
        return int(side * image.height / short), int(side * image.width / short)
    ratio = min(image.height / target[0], image.width / target[1])
    return round(image.height / ratio), round(image.width / ratio)
