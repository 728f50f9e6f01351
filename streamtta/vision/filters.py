"""This module holds the image filters that the corruptions are built from.

A filter along one side of an image is a sparse matrix, which is applied to whole rows at a time.
Unlike dense products, sparse ones use no threads, so the thread count cannot change a pixel.
"""

import math
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike, NDArray
from PIL import Image

Pixels = NDArray[np.floating]
"""An image has the shape (height, width, 3), and values from 0 to 1. A plane is one channel."""

Matrix: TypeAlias = Any
"""A filter along one side of an image is a SciPy sparse matrix."""
_CHUNK_VALUES = 1 << 15


def gaussian_filter(image: Pixels, sigma: float) -> Pixels:
    """Blur the image with a Gaussian of `sigma` pixels."""
    for length in image.shape[:2]:
        matrix = _gaussian_matrix(length, sigma, image.dtype)
        image = swap_rows_and_columns(filter_columns(matrix, image))
    return image


def directional_blur(image: Pixels, length: float, sigma: float, degrees: float) -> Pixels:
    """Smear the image in one direction, with weights that fall off like a Gaussian."""
    height, width = image.shape[:2]
    distances = np.arange(int(min(length, 3 * sigma)) + 1)
    weights = np.exp(-0.5 * (distances / sigma) ** 2)
    direction = math.sin(math.radians(degrees)), math.cos(math.radians(degrees))
    shifts = np.outer(distances, direction).round().astype(int)
    before, after = -shifts.min(0), shifts.max(0)
    padded = image.take(np.arange(-before[0], height + after[0] + 1), 0, mode="clip")
    padded = padded.take(np.arange(-before[1], width + after[1]), 1, mode="clip")

    # In the flattened image, a shift is just a slice. Summing it chunk by chunk keeps the work in
    # the processor's cache.
    starts = ((shifts + before) @ padded.strides[:2] // padded.itemsize).tolist()
    flat, total = padded.ravel(), np.zeros_like(padded[:height])
    for first in range(0, total.size, _CHUNK_VALUES):
        chunk = total.ravel()[first : first + _CHUNK_VALUES]
        for start, weight in zip(starts, (weights / weights.sum()).tolist(), strict=True):
            chunk += weight * flat[first + start : first + start + len(chunk)]
    return total[:, :width]


def sample_bilinear(image: Pixels, rows: Pixels, columns: Pixels) -> Pixels:
    """Sample the image at fractional coordinates, mirroring it beyond its edges."""
    height, width = image.shape[:2]
    top, left = np.floor(rows), np.floor(columns)
    reach = int(max(-top.min(), -left.min(), top.max() + 2 - height, left.max() + 2 - width, 0))
    planes = np.pad(np.moveaxis(image, 2, 0), ((0, 0), (reach, reach), (reach, reach)), "symmetric")
    stride, row_share, column_share = planes.shape[2], rows - top, columns - left
    corner = (top.astype(int) + reach) * stride + left.astype(int) + reach

    def interpolate(plane: Pixels) -> Pixels:
        # These are the top left, top right, bottom left and bottom right neighbours.
        a, b, c, d = (plane.ravel()[step:].take(corner) for step in (0, 1, stride, stride + 1))
        upper, lower = a + column_share * (b - a), c + column_share * (d - c)
        return upper + row_share * (lower - upper)

    return np.stack([interpolate(plane) for plane in planes], axis=2)


@lru_cache(maxsize=64)
def zoom_matrix(length: int, factor: float) -> Matrix:
    """Return the matrix that zooms in on the centre along one side, with linear interpolation."""
    centre = (length - 1) / 2
    before, share = np.divmod(centre + (np.arange(length) - centre) / factor, 1)
    sources = np.stack([before, before + 1], 1).clip(0, length - 1)
    return _sparse_matrix(sources, np.stack([1 - share, share], 1, dtype=np.float32))


def filter_columns(matrix: Matrix, image: Pixels) -> Pixels:
    """Apply a filter's matrix to each column of the image."""
    return (matrix @ image.reshape(len(image), -1)).reshape(image.shape)


def swap_rows_and_columns(image: Pixels) -> Pixels:
    """Return a transposed copy of the image.

    Each pixel is viewed as one item, since NumPy moves those faster than separate channels.
    """
    pixels = np.ascontiguousarray(image).view(f"V{image.itemsize * image.shape[2]}")
    return pixels.swapaxes(0, 1).copy().view(image.dtype)


def split_channels(image: Pixels) -> list[Pixels]:
    """Return the image's three planes.

    NumPy works on them several times faster than along a last axis of length three.
    """
    return [image[..., channel] for channel in range(3)]


def grey_to_rgb(plane: Pixels) -> Pixels:
    return np.stack([plane] * 3, axis=2)


def zoom_plane(plane: Pixels, factor: float) -> Pixels:
    """Zoom in on the centre of one plane, keeping its size."""
    height, width = plane.shape
    left, top = (side * (1 - 1 / factor) / 2 for side in (width, height))
    box = (left, top, width - left, height - top)
    channel = Image.fromarray(plane.astype(np.float32))
    return np.asarray(channel.resize((width, height), Image.Resampling.BILINEAR, box))


def draw_lines(
    side: int, roots: NDArray[np.complex128], tips: NDArray[np.complex128], shades: Pixels
) -> NDArray[np.uint8]:
    """Draw lines from `roots` to `tips` on a black square. Points are complex numbers, x + iy.

    The pixels are those that Pillow would draw with one call for each line, in order.
    """
    first, last = (np.stack([ends.imag, ends.real]).astype(np.int32) for ends in (roots, tips))
    counts = np.abs(last - first).max(0) + 1
    steps = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    # The factor 1 + 1e-9 rounds halves away from the line's root, as Bresenham's algorithm does.
    slopes = (last - first) / np.maximum(counts - 1, 1) * (1 + 1e-9)
    places = first.repeat(counts, 1) + np.rint(steps * slopes.repeat(counts, 1)).astype(np.int32)
    rows, columns = places.clip(-1, side) + 1
    # Points outside the square land on a frame of one pixel, which is then cut off.
    framed = np.zeros((side + 2, side + 2), np.uint8)
    framed.put(rows * (side + 2) + columns, shades.astype(np.uint8).repeat(counts))
    return framed[1:-1, 1:-1]


def fractal_noise(rng: Generator, shape: tuple[int, ...], roughness: float) -> Pixels:
    """Return a cloud-like plane of noise, from 0 to 1.

    Its amplitude falls with the frequency to the power `roughness`.
    """
    damping = _damping(shape[0], shape[1], roughness)
    spectrum = rng.standard_normal((*damping.shape, 2)).view(complex)[..., 0]
    field = np.fft.irfft2(spectrum / damping, shape[:2])
    return (field - field.min()) / (np.ptp(field) + 1e-12)


@lru_cache(maxsize=16)
def _gaussian_matrix(length: int, sigma: float, dtype: DTypeLike) -> Matrix:
    """Return the matrix of a Gaussian blur that reaches four sigmas and mirrors the ends."""
    reach = int(4 * sigma + 0.5)
    offsets = np.arange(-reach, reach + 1)
    weights = np.exp(-0.5 * (offsets / sigma) ** 2)
    mirrored = np.pad(np.arange(length), reach, "symmetric")
    sources = mirrored[np.arange(length)[:, None] + reach + offsets]
    return _sparse_matrix(sources, np.tile(weights / weights.sum(), (length, 1)).astype(dtype))


def _sparse_matrix(sources: NDArray[Any], weights: Pixels) -> Matrix:
    """Return the matrix whose output `i` is the sum of inputs `sources[i]` times `weights[i]`."""
    from scipy import sparse  # SciPy is slow to import, and many runs corrupt nothing.

    length, taps = sources.shape
    starts = np.arange(length + 1, dtype=np.int32) * taps
    entries = weights.ravel(), sources.astype(np.int32).ravel(), starts
    return sparse.csr_array(entries, (length, length))


@lru_cache(maxsize=2)
def _damping(height: int, width: int, roughness: float) -> Pixels:
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    frequency[0, 0] = np.inf
    return frequency**roughness
