"""Image operations that several corruptions share."""

import math
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike, NDArray
from PIL import Image

# MERGED lines.py: Filters along one side of an image, as sparse matrices.
#
# Their products move whole rows at a time. Unlike dense ones, they use no threads, whose number
# could change a pixel. SciPy is imported late, as it is slow to.


Pixels = NDArray[np.floating]
"""These have the shape (height, width, 3), and values from 0 to 1."""

Matrix: TypeAlias = Any


@lru_cache(maxsize=16)
def gaussian(length: int, sigma: float, dtype: DTypeLike) -> Matrix:
    """It reaches four sigmas, and mirrors the ends."""
    reach = int(4 * sigma + 0.5)
    offsets = np.arange(-reach, reach + 1)
    weights = np.exp(-0.5 * (offsets / sigma) ** 2)
    mirrored = np.pad(np.arange(length), reach, "symmetric")
    sources = mirrored[np.arange(length)[:, None] + reach + offsets]
    return _matrix(sources, np.tile(weights / weights.sum(), (length, 1)).astype(dtype))


@lru_cache(maxsize=64)
def zoom_matrix(length: int, factor: float) -> Matrix:
    """In on the centre, with linear interpolation."""
    centre = (length - 1) / 2
    before, share = np.divmod(centre + (np.arange(length) - centre) / factor, 1)
    sources = np.stack([before, before + 1], 1).clip(0, length - 1)
    return _matrix(sources, np.stack([1 - share, share], 1, dtype=np.float32))


def down(matrix: Matrix, image: Pixels) -> Pixels:
    """Filter each column."""
    filtered: Pixels = matrix @ image.reshape(len(image), -1)
    return filtered.reshape(image.shape)


def transposed(image: Pixels) -> Pixels:
    """A copy with rows for columns. NumPy is faster with whole pixels than with their channels."""
    pixels = np.ascontiguousarray(image).view(f"V{image.itemsize * image.shape[2]}")
    return pixels.swapaxes(0, 1).copy().view(image.dtype)


def _matrix(sources: NDArray[Any], weights: Pixels) -> Matrix:
    from scipy import sparse

    length, taps = sources.shape
    starts = np.arange(length + 1, dtype=np.int32) * taps
    entries = weights.ravel(), sources.astype(np.int32).ravel(), starts
    return sparse.csr_array(entries, (length, length))


_PART = 1 << 15


def smooth(image: Pixels, sigma: float) -> Pixels:
    for length in image.shape[:2]:
        image = transposed(down(gaussian(length, sigma, image.dtype), image))
    return image


def streak(image: Pixels, length: float, sigma: float, degrees: float) -> Pixels:
    """Smear in one direction, with weights that fall like a Gaussian's."""
    height, width = image.shape[:2]
    distances = np.arange(int(min(length, 3 * sigma)) + 1)
    weights = np.exp(-0.5 * (distances / sigma) ** 2)
    direction = math.sin(math.radians(degrees)), math.cos(math.radians(degrees))
    shifts = np.outer(distances, direction).round().astype(int)
    before, after = -shifts.min(0), shifts.max(0)
    padded = image.take(np.arange(-before[0], height + after[0] + 1), 0, mode="clip")
    padded = padded.take(np.arange(-before[1], width + after[1]), 1, mode="clip")

    # In the flat image a shift is a slice, and a part of it stays in the processor's cache.
    starts = ((shifts + before) @ padded.strides[:2] // padded.itemsize).tolist()
    flat, total = padded.ravel(), np.zeros_like(padded[:height])
    for first in range(0, total.size, _PART):
        part = total.ravel()[first : first + _PART]
        for start, weight in zip(starts, (weights / weights.sum()).tolist(), strict=True):
            part += weight * flat[first + start : first + start + len(part)]
    return total[:, :width]


def warp(image: Pixels, rows: Pixels, columns: Pixels) -> Pixels:
    """The image at these places, with linear interpolation. It is mirrored beyond its edges."""
    height, width = image.shape[:2]
    top, left = np.floor(rows), np.floor(columns)
    reach = int(max(-top.min(), -left.min(), top.max() + 2 - height, left.max() + 2 - width, 0))
    planes = np.pad(np.moveaxis(image, 2, 0), ((0, 0), (reach, reach), (reach, reach)), "symmetric")
    stride, down, right = planes.shape[2], rows - top, columns - left
    corner = (top.astype(int) + reach) * stride + left.astype(int) + reach

    def between(plane: Pixels) -> Pixels:
        a, b, c, d = (plane.ravel()[step:].take(corner) for step in (0, 1, stride, stride + 1))
        upper, lower = a + right * (b - a), c + right * (d - c)
        return upper + down * (lower - upper)

    return np.stack([between(plane) for plane in planes], axis=2)


def channels(image: Pixels) -> list[Pixels]:
    """NumPy is several times slower to reduce or broadcast along a last axis of three."""
    return [image[..., channel] for channel in range(3)]


def grey(plane: Pixels) -> Pixels:
    return np.stack([plane] * 3, axis=2)


def magnify(plane: Pixels, factor: float) -> Pixels:
    """Zoom in on the centre of one channel."""
    height, width = plane.shape
    left, top = (side * (1 - 1 / factor) / 2 for side in (width, height))
    box = (left, top, width - left, height - top)
    channel = Image.fromarray(plane.astype(np.float32))
    return np.asarray(channel.resize((width, height), Image.Resampling.BILINEAR, box))


def drawn(
    side: int, roots: NDArray[np.complex128], tips: NDArray[np.complex128], shades: Pixels
) -> NDArray[np.uint8]:
    """A black square with these lines, in order, as Pillow would draw them with a call for each."""
    first, last = (np.stack([ends.imag, ends.real]).astype(np.int32) for ends in (roots, tips))
    counts = np.abs(last - first).max(0) + 1
    steps = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    # The nudge rounds a half away from the root, as Bresenham's rule does.
    slopes = (last - first) / np.maximum(counts - 1, 1) * (1 + 1e-9)
    places = first.repeat(counts, 1) + np.rint(steps * slopes.repeat(counts, 1)).astype(np.int32)
    rows, columns = places.clip(-1, side) + 1
    framed = np.zeros((side + 2, side + 2), np.uint8)
    framed.put(rows * (side + 2) + columns, shades.astype(np.uint8).repeat(counts))
    return framed[1:-1, 1:-1]


def clouds(rng: Generator, shape: tuple[int, ...], roughness: float) -> Pixels:
    """A fractal from 0 to 1, whose amplitude falls with frequency to the power `roughness`."""
    damping = _damping(shape[0], shape[1], roughness)
    spectrum = rng.standard_normal((*damping.shape, 2)).view(complex)[..., 0]
    field = np.fft.irfft2(spectrum / damping, shape[:2])
    stretched: Pixels = (field - field.min()) / (np.ptp(field) + 1e-12)
    return stretched


@lru_cache(maxsize=2)
def _damping(height: int, width: int, roughness: float) -> Pixels:
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    frequency[0, 0] = np.inf
    return frequency**roughness
