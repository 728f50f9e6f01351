"""Blurs. Lengths are in pixels."""

import numpy as np
from numpy.random import Generator

from streamtta.vision.corruptions.filters import magnify, smooth, streak
from streamtta.vision.corruptions.strength import Kind, Pixels


def defocus_blur(image: Pixels, rng: Generator, radius: float) -> Pixels:
    from scipy import signal

    reach = int(radius) + 1
    offsets = np.arange(-reach, reach + 1)
    disk = (radius + 0.5 - np.hypot(offsets[:, None], offsets)).clip(0, 1)
    padded = np.pad(image, ((reach, reach), (reach, reach), (0, 0)), "symmetric")
    blurred: Pixels = signal.fftconvolve(padded, disk[..., None] / disk.sum(), "valid", (0, 1))
    return blurred


def glass_blur(image: Pixels, rng: Generator, sigma: float, scatter: float) -> Pixels:
    height, width = image.shape[:2]
    rows, columns = np.indices((height, width)) + rng.normal(0, scatter, (2, height, width))
    rows, columns = rows.round().clip(0, height - 1), columns.round().clip(0, width - 1)
    return smooth(smooth(image, sigma)[rows.astype(int), columns.astype(int)], sigma)


def motion_blur(image: Pixels, rng: Generator, length: float, sigma: float) -> Pixels:
    return streak(image, length, sigma, rng.uniform(-45, 45))


def zoom_blur(image: Pixels, rng: Generator, zoom: float) -> Pixels:
    factors = np.linspace(1, zoom, 12)
    planes = [sum(magnify(image[..., plane], factor) for factor in factors) for plane in range(3)]
    return np.stack(planes, axis=2) / len(factors)


KINDS = (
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
)
