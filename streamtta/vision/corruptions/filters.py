"""Image operations that several corruptions share. SciPy is imported late, as it is slow to."""

import math

import numpy as np
from numpy.random import Generator
from PIL import Image

from streamtta.vision.corruptions.strength import Pixels


def smooth(image: Pixels, sigma: float) -> Pixels:
    from scipy import ndimage

    smoothed: Pixels = ndimage.gaussian_filter(image, sigma, axes=(0, 1))
    return smoothed


def streak(image: Pixels, length: float, sigma: float, degrees: float) -> Pixels:
    """Smear in one direction, with weights that fall like a Gaussian's."""
    height, width = image.shape[:2]
    distances = np.arange(int(min(length, 3 * sigma)) + 1)
    weights = np.exp(-0.5 * (distances / sigma) ** 2)
    down, right = math.sin(math.radians(degrees)), math.cos(math.radians(degrees))
    rows, columns = np.arange(height), np.arange(width)
    total = np.zeros_like(image)
    for distance, weight in enumerate((weights / weights.sum()).tolist()):
        shifted = image.take(rows + round(distance * down), 0, mode="clip")
        total += weight * shifted.take(columns + round(distance * right), 1, mode="clip")
    return total


def magnify(plane: Pixels, factor: float) -> Pixels:
    """Zoom in on the centre of one channel."""
    height, width = plane.shape
    left, top = (side * (1 - 1 / factor) / 2 for side in (width, height))
    box = (left, top, width - left, height - top)
    channel = Image.fromarray(plane.astype(np.float32))
    return np.asarray(channel.resize((width, height), Image.Resampling.BILINEAR, box))


def clouds(rng: Generator, shape: tuple[int, ...], roughness: float) -> Pixels:
    """A fractal from 0 to 1, whose amplitude falls with frequency to the power `roughness`."""
    frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1]))
    frequency[0, 0] = np.inf
    spectrum = rng.standard_normal((*frequency.shape, 2)).view(complex)[..., 0]
    field = np.fft.irfft2(spectrum / frequency**roughness, shape[:2])
    stretched: Pixels = (field - field.min()) / (np.ptp(field) + 1e-12)
    return stretched
