"""This module describes the input that a model expects, and resizes images to it."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageOps

Triple = tuple[float, float, float]
Sides = int | tuple[int, int]
"""The side of a square, or (height, width)."""

NORMALIZATIONS: dict[str, tuple[Triple, Triple]] = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "none": ((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)),
}
_MOST_PIXELS = 50_000_000


@dataclass(frozen=True)
class Preprocessing:
    """The loader resizes. Crops and normalisation follow later, after a learner's views."""

    resize: Sides | None = None
    crop: Sides | None = None
    keep_aspect: bool = False
    """Resize the short side, and cut off what the long one has too much."""
    interpolation: str = "bilinear"
    mean: Triple = NORMALIZATIONS["none"][0]
    std: Triple = NORMALIZATIONS["none"][1]
    bgr: bool = False
    """The network takes blue first. `mean` and `std` are in its order too."""
    truncate_crop: bool = False
    """Crop as `transformers` does: round an odd margin down, and pad what is too small."""
    if_crop_size: Literal["resize", "keep", "pad"] = "resize"
    """What happens to an image that already has the crop's size, as ImageNet-C's do.

    `keep` leaves it alone, and crops all other images at once to match. `pad` mirrors its edges
    out to the resized size, so that its centre crop is the image itself. That serves where the
    images are not known beforehand.
    """

    @property
    def size(self) -> tuple[int, int] | None:
        """The (height, width) of what `resized` returns, unless each image keeps its own."""
        size, crop = pair(self.resize), pair(self.crop)
        if self.if_crop_size == "keep":
            return crop
        if size and crop and self.truncate_crop:
            return max(size[0], crop[0]), max(size[1], crop[1])
        return size

    def resized(self, image: Image.Image) -> Image.Image:
        """The centre crop of this has the very pixels that the model's library would give."""
        if (target := pair(self.resize)) is None or (size := self.size) is None:
            return image
        if self.if_crop_size != "resize" and image.size[::-1] == pair(self.crop):
            return self._padded(image, size)
        method = Image.Resampling[self.interpolation.upper()]
        height, width = _covering(image, target) if self.keep_aspect else target
        if self.keep_aspect and height * width > _MOST_PIXELS:  # a sliver would fill the memory
            return ImageOps.fit(image, size[::-1], method)
        if image.size != (width, height):
            image = image.resize((width, height), method)
        if (height, width) == size:
            return image
        top, left = (
            self.margin(whole, cropped) - self.margin(kept, cropped)
            for whole, kept, cropped in zip(
                (height, width), size, pair(self.crop) or size, strict=True
            )
        )
        return image.crop((left, top, left + size[1], top + size[0]))

    def margin(self, side: int, crop: int) -> int:
        """Return the number of pixels before the centre crop."""
        return int((side - crop) / 2) if self.truncate_crop else round((side - crop) / 2)

    def as_dict(self) -> dict[str, Any]:
        """Return it as plain values, without the flags that are at their defaults."""
        defaults = {"bgr": False, "truncate_crop": False, "if_crop_size": "resize"}
        return {
            key: value
            for key, value in asdict(self).items()
            if (key, value) not in defaults.items()
        }

    def _padded(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        margins = [
            (before := self.margin(whole, side), whole - side - before)
            for whole, side in zip(size, image.size[::-1], strict=True)
        ]
        return Image.fromarray(np.pad(np.asarray(image), [*margins, (0, 0)], "reflect"))


def pair(sides: Sides | None) -> tuple[int, int] | None:
    return (sides, sides) if isinstance(sides, int) else sides


def _covering(image: Image.Image, target: tuple[int, int]) -> tuple[int, int]:
    """Return the least (height, width) that covers `target`, rounded as torchvision and timm do."""
    if target[0] == target[1]:
        side, short = target[0], min(image.size)
        return int(side * image.height / short), int(side * image.width / short)
    ratio = min(image.height / target[0], image.width / target[1])
    return round(image.height / ratio), round(image.width / ratio)
