"""From an image's file to the pixels that a learner gets: decoded, resized and corrupted."""

import hashlib
import platform
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image, features

from streamtta.vision.corruptions import Corruption, corrupt
from streamtta.vision.decode import PixelRange, UnreadableImageError, decode
from streamtta.vision.preprocessing import Preprocessing

Rendered = NDArray[np.uint8] | UnreadableImageError

# Read on import, since a file that is edited later is not the code that runs.
_HERE = Path(__file__).parent
_FILES = (
    "render.py",
    "decode.py",
    "preprocessing.py",
    "corruptions.py",
    "filters.py",
    "../seeding.py",
)
_CODE = hashlib.sha256(
    b"".join(path.read_bytes() for files in _FILES for path in sorted(_HERE.glob(files)))
).hexdigest()


class Original(NamedTuple):
    data: bytes
    pixel_range: PixelRange | None
    corruptions: list[Corruption]
    seed: int


def render(
    originals: Iterable[Original], preprocessing: Preprocessing, size: tuple[int, int]
) -> Iterator[Rendered]:
    """Each one's pixels, or why it has none. Without a `resize`, they may not be of `size`."""
    for original in originals:
        try:
            yield _pixels(original, preprocessing, size)
        except UnreadableImageError as error:
            yield error


def _pixels(
    original: Original, preprocessing: Preprocessing, size: tuple[int, int]
) -> NDArray[np.uint8]:
    image = decode(original.data, original.pixel_range)
    if original.corruptions:
        # Corrupt at the lower of the two sizes: shrinking afterwards would average noise away.
        if min(image.size) > min(size):
            image = preprocessing.resized(image)
        rng = np.random.default_rng(original.seed)
        pixels = corrupt(np.asarray(image), original.corruptions, rng)
        if pixels.shape[:2] == size:
            return pixels
        image = Image.fromarray(pixels)
    return np.asarray(preprocessing.resized(image))


@cache
def renderer_version() -> str:
    """A digest of what the last bit of a pixel depends on: code, libraries and instruction set."""
    import scipy

    libraries = np.__version__, scipy.__version__, PIL.__version__, features.version("jpg")
    processor = platform.machine(), np.show_config("dicts").get("SIMD Extensions")
    return hashlib.sha256(repr((_CODE, libraries, processor)).encode()).hexdigest()
