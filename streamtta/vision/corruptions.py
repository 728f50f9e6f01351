"""This module corrupts images in the ways of ImageNet-C (Hendrycks and Dietterich, 2019).

Each kind is a function of an image, a random generator and its own parameters, written from the
published definition. Lengths are in pixels, unless a docstring gives another unit. The tables
at the end give the parameters for each severity.
"""

import io
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from streamtta.vision.filters import (
    Pixels,
    directional_blur,
    draw_lines,
    filter_columns,
    fractal_noise,
    gaussian_filter,
    grey_to_rgb,
    sample_bilinear,
    split_channels,
    swap_rows_and_columns,
    zoom_matrix,
    zoom_plane,
)

_SMALL_SIDE = 32
_LARGE_SIDE = 224

_ICE_COLOUR = np.array([0.85, 0.93, 1.0])
_WATER_COLOUR = (175 / 255, 238 / 255, 238 / 255)
_MUD_COLOUR = (63 / 255, 42 / 255, 20 / 255)
_FROST_CANVAS = 192
# A frost needle is 11 lines: its stem, and five pairs of barbs. These give each line's start and
# extent, as complex multiples of the stem.
_NEEDLE_STARTS = np.repeat([0, 0.15, 0.3, 0.45, 0.6, 0.75], [1, 2, 2, 2, 2, 2])
_NEEDLE_EXTENTS = np.append(
    1, 0.4 * (1 - _NEEDLE_STARTS[1:]) * np.tile([0.5 - 0.87j, 0.5 + 0.87j], 5)
)


class Corruption(NamedTuple):
    """A corruption is one kind at one severity, from 0 to 5."""

    kind: str
    severity: float
    scale: int | None = None
    """The parameters are chosen for this side length. The default is the image's shorter side."""


def corrupt(
    pixels: NDArray[np.uint8], corruptions: Iterable[Corruption], rng: Generator
) -> NDArray[np.uint8]:
    """Apply corruptions, one after the other, to an image of shape (height, width, 3)."""
    image = pixels * np.float32(1 / 255)
    for kind, severity, scale in corruptions:
        image = ALL_CORRUPTIONS[kind].apply(image, severity, scale or min(image.shape[:2]), rng)
    return (image * 255 + 0.5).astype(np.uint8)


@dataclass(frozen=True, eq=False)
class Kind:
    """A kind of corruption is a function, with tables of its parameters.

    Each table has a row for each parameter, with its values at severities 1 to 5. `small` is for
    images of 32 px, like CIFAR-10-C's, and `large` is for 224 px, like ImageNet-C's.
    """

    function: Callable[..., Pixels]
    small: Sequence[Sequence[float]]
    large: Sequence[Sequence[float]]

    @property
    def name(self) -> str:
        return self.function.__name__

    def apply(self, image: Pixels, severity: float, side: int, rng: Generator) -> Pixels:
        """Corrupt the image with the parameters for this severity and this side in pixels."""
        parameters = _parameters(self, max(severity, 1), side)
        changed = self.function(image, rng, *parameters).clip(0, 1)
        # Below severity 1 the corruption fades out, so a ramp can start from the clean image.
        return changed if severity >= 1 else image + severity * (changed - image)


@lru_cache(maxsize=256)
def _parameters(kind: Kind, severity: float, side: int) -> list[float]:
    """Interpolate a kind's parameters between the two image sizes, and between severities."""
    log_scale = math.log(side / _SMALL_SIDE) / math.log(_LARGE_SIDE / _SMALL_SIDE)
    large_weight = min(max(log_scale, 0), 1)
    table = (1 - large_weight) * np.array(kind.small) + large_weight * np.array(kind.large)
    return [float(np.interp(severity, range(1, 6), values)) for values in table]


def gaussian_noise(image: Pixels, rng: Generator, sigma: float) -> Pixels:
    return image + sigma * rng.standard_normal(image.shape, np.float32)


def shot_noise(image: Pixels, rng: Generator, photons: float) -> Pixels:
    return rng.poisson(image * photons) / photons


def impulse_noise(image: Pixels, rng: Generator, share: float) -> Pixels:
    """Set a `share` of the values to black or white, half of them to each."""
    draw = rng.random(image.shape, np.float32)
    return image * (draw >= share) + (draw < share / 2)


def defocus_blur(image: Pixels, rng: Generator, radius: float) -> Pixels:
    """Convolve the image with a disk of this radius."""
    from scipy import fft  # SciPy is slow to import, and many runs corrupt nothing.

    height, width = image.shape[:2]
    reach = int(radius) + 1
    planes = np.pad(np.moveaxis(image, 2, 0), ((0, 0), (reach, reach), (reach, reach)), "symmetric")
    shape = tuple(fft.next_fast_len(side, real=True) for side in planes.shape[1:])
    blurred = fft.irfft2(fft.rfft2(planes, shape) * _disk_spectrum(radius, reach, shape), shape)
    return np.stack(blurred[:, 2 * reach :, 2 * reach :][:, :height, :width], axis=2)


def glass_blur(image: Pixels, rng: Generator, sigma: float, scatter: float) -> Pixels:
    """Blur the image, move each pixel by about `scatter`, and blur it again."""
    height, width = image.shape[:2]
    row_shifts, column_shifts = rng.normal(0, scatter, (2, height, width))
    rows = (np.arange(height)[:, None] + row_shifts).round().clip(0, height - 1)
    columns = (np.arange(width) + column_shifts).round().clip(0, width - 1)
    sources = (rows * width + columns).astype(int)
    return gaussian_filter(gaussian_filter(image, sigma).reshape(-1, 3).take(sources, 0), sigma)


def motion_blur(image: Pixels, rng: Generator, length: float, sigma: float) -> Pixels:
    return directional_blur(image, length, sigma, rng.uniform(-45, 45))


def zoom_blur(image: Pixels, rng: Generator, zoom: float) -> Pixels:
    """Average 12 copies of the image, zoomed by factors from 1 to `zoom`."""
    height, width = image.shape[:2]
    factors = np.linspace(1, zoom, 12).tolist()
    sideways, total = swap_rows_and_columns(image), image.copy()
    for factor in factors[1:]:
        wider = swap_rows_and_columns(filter_columns(zoom_matrix(width, factor), sideways))
        total += filter_columns(zoom_matrix(height, factor), wider)
    return total / len(factors)


def snow(
    image: Pixels, rng: Generator, cover: float, flake: float, fall: float, whiteness: float
) -> Pixels:
    """Whiten the image, and add flakes of size `flake`, smeared by their `fall`."""
    field = zoom_plane(rng.standard_normal(image.shape[:2]), flake)
    field = cover + 0.3 * field / (field.std() + 1e-6)
    flakes = np.where(field > 0.55, field, 0)
    flakes = directional_blur(flakes, 3 * fall, fall, rng.uniform(-135, -45))
    whitened = np.maximum(image, grey_to_rgb(reduce(np.add, split_channels(image)) / 3 * 1.5 + 0.5))
    return image + whiteness * (whitened - image) + grey_to_rgb(flakes + flakes[::-1, ::-1])


def frost(image: Pixels, rng: Generator, kept: float, ice: float) -> Pixels:
    """Overlay feathered needles of ice on a haze. ImageNet-C uses photographs instead."""
    # Each of 60 needles has a place, a direction, a length and a brightness.
    x, y, turn, size, glint = rng.random((60, 5)).T[..., None]
    needle = np.exp(2j * np.pi * turn) * (15 + 45 * size)
    roots = (x + 1j * y) * _FROST_CANVAS + _NEEDLE_STARTS * needle
    tips, shades = roots + _NEEDLE_EXTENTS * needle, np.broadcast_to(120 + 135 * glint, roots.shape)
    canvas = Image.fromarray(draw_lines(_FROST_CANVAS, roots.ravel(), tips.ravel(), shades.ravel()))
    needles = np.asarray(canvas.resize(image.shape[1::-1], Image.Resampling.BILINEAR)) / 255
    layer = 0.25 + 0.45 * fractal_noise(rng, image.shape, 1.2) + 0.6 * needles
    overlay = np.stack([ice * layer * tint for tint in _ICE_COLOUR], axis=2, dtype=image.dtype)
    return kept * image + overlay


def fog(image: Pixels, rng: Generator, thickness: float, roughness: float) -> Pixels:
    """Add fractal mist, and scale the image back to its former peak."""
    peak, mist = float(image.max()), fractal_noise(rng, image.shape, roughness)
    return (image + grey_to_rgb(thickness * mist)) * (peak / (peak + thickness))


def brightness(image: Pixels, rng: Generator, gain: float) -> Pixels:
    """Raise HSV's value, keeping hue and saturation."""
    value = grey_to_rgb(reduce(np.maximum, split_channels(image)))
    return np.minimum(value + gain, 1) * (image + 1e-6) / (value + 1e-6)


def contrast(image: Pixels, rng: Generator, factor: float) -> Pixels:
    mean: Pixels = image.mean((0, 1))
    return mean + factor * (image - mean)


def elastic_transform(image: Pixels, rng: Generator, shift: float, grain: float) -> Pixels:
    """Warp the image smoothly at random.

    `shift` is the typical displacement, and `grain` the distance over which it varies. Both are
    shares of the image's side.
    """
    side = min(image.shape[:2])
    noise = rng.standard_normal((*image.shape[:2], 2)).astype(np.float32)
    field = gaussian_filter(noise, grain * side)
    field *= shift * side / field.std()
    rows, columns = np.indices(image.shape[:2], np.float32)
    return sample_bilinear(image, rows + field[..., 0], columns + field[..., 1])


def pixelate(image: Pixels, rng: Generator, scale: float) -> Pixels:
    whole = _to_pillow(image)
    coarse = (max(int(whole.width * scale), 1), max(int(whole.height * scale), 1))
    box = Image.Resampling.BOX
    return np.asarray(whole.resize(coarse, box).resize(whole.size, box)) / 255


def jpeg_compression(image: Pixels, rng: Generator, quality: float) -> Pixels:
    buffer = io.BytesIO()
    _to_pillow(image).save(buffer, "JPEG", quality=round(quality))
    return np.asarray(Image.open(buffer, formats=["JPEG"])) / 255


def speckle_noise(image: Pixels, rng: Generator, sigma: float) -> Pixels:
    return image * (1 + sigma * rng.standard_normal(image.shape, np.float32))


def gaussian_blur(image: Pixels, rng: Generator, sigma: float) -> Pixels:
    return gaussian_filter(image, sigma)


def spatter(image: Pixels, rng: Generator, cover: float, drop: float, mud: float) -> Pixels:
    """Put drops on a share `cover` of the image: glinting water if `mud` is 0, opaque mud if 1."""
    field = gaussian_filter(rng.standard_normal((*image.shape[:2], 1)), drop)
    drops = gaussian_filter((field > np.quantile(field, 1 - cover)).astype(float), 0.3 * drop)
    alpha, planes = drops[..., 0].astype(image.dtype), []
    for plane, water, dirt in zip(split_channels(image), _WATER_COLOUR, _MUD_COLOUR, strict=True):
        wet, muddy = plane + 0.4 * water * alpha, plane + alpha * (dirt - plane)
        planes.append(wet + mud * (muddy - wet))
    return np.stack(planes, axis=2)


def saturate(image: Pixels, rng: Generator, factor: float, offset: float) -> Pixels:
    """Change HSV's saturation, keeping hue and value. Grey pixels count as having a red hue."""
    value = reduce(np.maximum, split_channels(image))
    chroma = value - reduce(np.minimum, split_channels(image))
    saturation = np.minimum(factor * chroma / (value + 1e-12) + offset, 1)
    # Each channel's shortfall from the brightest, as a share of the chroma, encodes the hue.
    shortfalls = (
        np.where(chroma > 1e-6, (value - channel) / (chroma + 1e-12), in_red)
        for channel, in_red in zip(split_channels(image), (0, 1, 1), strict=True)
    )
    return np.stack([value * (1 - saturation * each) for each in shortfalls], axis=2)


@lru_cache(maxsize=1)
def _disk_spectrum(radius: float, reach: int, shape: tuple[int, int]) -> NDArray[np.complex64]:
    offsets = np.arange(-reach, reach + 1)
    disk = (radius + 0.5 - np.hypot(offsets[:, None], offsets)).clip(0, 1)
    return np.fft.rfft2(disk / disk.sum(), shape).astype(np.complex64)


def _to_pillow(image: Pixels) -> Image.Image:
    return Image.fromarray((image * 255 + 0.5).astype(np.uint8))


_BENCHMARK_KINDS = (
    Kind(gaussian_noise, [[0.04, 0.06, 0.08, 0.09, 0.10]], [[0.08, 0.12, 0.18, 0.26, 0.38]]),
    Kind(shot_noise, [[500, 250, 100, 75, 50]], [[60, 25, 12, 5, 3]]),
    Kind(impulse_noise, [[0.01, 0.02, 0.03, 0.05, 0.07]], [[0.03, 0.06, 0.09, 0.17, 0.27]]),
    Kind(defocus_blur, [[0.6, 0.75, 0.95, 1.2, 1.7]], [[3, 4, 6, 8, 10]]),
    Kind(
        glass_blur,
        [[0.05, 0.25, 0.4, 0.4, 0.45], [0.45, 0.55, 0.65, 0.8, 0.95]],
        [[0.7, 0.9, 1.0, 1.1, 1.5], [1.0, 1.3, 2.1, 2.6, 3.3]],
    ),
    Kind(
        motion_blur,
        [[6, 6, 6, 8, 9], [1, 1.5, 2, 2.25, 2.5]],
        [[20, 30, 30, 30, 40], [3, 5, 8, 12, 15]],
    ),
    Kind(zoom_blur, [[1.06, 1.11, 1.16, 1.21, 1.26]], [[1.11, 1.16, 1.21, 1.26, 1.31]]),
    Kind(
        snow,
        [
            [0.05, 0.1, 0.12, 0.15, 0.2],
            [1, 1, 1.3, 1.5, 1.5],
            [1, 1.3, 2, 2.5, 3],
            [0.05, 0.1, 0.1, 0.15, 0.2],
        ],
        [
            [0.1, 0.2, 0.22, 0.25, 0.3],
            [3, 2.5, 4, 4.5, 3],
            [4, 4, 6, 7, 9],
            [0.2, 0.3, 0.3, 0.35, 0.45],
        ],
    ),
    Kind(
        frost,
        [[0.95, 0.9, 0.85, 0.8, 0.75], [0.15, 0.25, 0.35, 0.43, 0.5]],
        [[0.9, 0.8, 0.7, 0.62, 0.55], [0.3, 0.45, 0.6, 0.7, 0.8]],
    ),
    Kind(
        fog,
        [[0.2, 0.5, 0.75, 1, 1.5], [2.6, 2.6, 2.3, 2, 1.8]],
        [[1.5, 2, 2.5, 2.75, 3], [2, 2, 1.95, 1.9, 1.9]],
    ),
    Kind(brightness, [[0.05, 0.1, 0.15, 0.2, 0.3]], [[0.1, 0.2, 0.3, 0.4, 0.5]]),
    Kind(contrast, [[0.75, 0.5, 0.4, 0.3, 0.15]], [[0.4, 0.3, 0.2, 0.1, 0.05]]),
    Kind(
        elastic_transform,
        [[0.012, 0.018, 0.024, 0.03, 0.036], [0.12, 0.1, 0.08, 0.07, 0.06]],
        [[0.004, 0.006, 0.008, 0.011, 0.014], [0.03, 0.025, 0.02, 0.015, 0.012]],
    ),
    Kind(pixelate, [[0.95, 0.9, 0.85, 0.75, 0.65]], [[0.6, 0.5, 0.4, 0.3, 0.25]]),
    Kind(jpeg_compression, [[80, 65, 58, 50, 40]], [[25, 18, 15, 10, 7]]),
)
_HELD_OUT_KINDS = (
    Kind(speckle_noise, [[0.06, 0.1, 0.12, 0.16, 0.2]], [[0.15, 0.2, 0.35, 0.45, 0.6]]),
    Kind(gaussian_blur, [[0.4, 0.6, 0.7, 0.8, 1]], [[1, 2, 3, 4, 6]]),
    Kind(
        spatter,
        [[0.02, 0.08, 0.2, 0.17, 0.3], [0.7, 0.8, 1, 0.7, 0.5], [0, 0, 0, 1, 1]],
        [[0.03, 0.14, 0.24, 0.2, 0.3], [4, 3, 2, 2, 2], [0, 0, 0, 1, 1]],
    ),
    Kind(
        saturate,
        [[0.3, 0.1, 1.5, 2, 2.5], [0, 0, 0, 0.1, 0.2]],
        [[0.3, 0.1, 2, 5, 20], [0, 0, 0, 0.1, 0.2]],
    ),
)
BENCHMARK_CORRUPTIONS = {kind.name: kind for kind in _BENCHMARK_KINDS}
"""These are ImageNet-C's 15 kinds, in the order of the continual benchmarks."""
HELD_OUT_CORRUPTIONS = {kind.name: kind for kind in _HELD_OUT_KINDS}
"""These are the four kinds that ImageNet-C keeps out of its benchmark, for tuning."""
ALL_CORRUPTIONS = BENCHMARK_CORRUPTIONS | HELD_OUT_CORRUPTIONS
