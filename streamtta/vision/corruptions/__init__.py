"""The 15 kinds of ImageNet-C (Hendrycks and Dietterich, 2019), written from their definitions."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamtta.vision.corruptions import blur, digital, noise, weather
from streamtta.vision.corruptions.strength import Kind

KINDS: dict[str, Kind] = {
    kind.name: kind for family in (noise, blur, weather, digital) for kind in family.KINDS
}
"""In the order of the continual benchmarks."""


class Corruption(NamedTuple):
    kind: str
    severity: float
    scale: int | None = None
    """The image side whose strengths apply, if not the image's own."""


def corrupt(
    pixels: NDArray[np.uint8], corruptions: Iterable[Corruption], rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Apply corruptions, one after the other, to an image of shape (height, width, 3)."""
    image = pixels * np.float32(1 / 255)
    for kind, severity, scale in corruptions:
        image = KINDS[kind].apply(image, severity, scale or min(image.shape[:2]), rng)
    return (image * 255 + 0.5).astype(np.uint8)
