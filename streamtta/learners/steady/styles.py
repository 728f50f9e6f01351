"""This module sums up an image in two ways: by its style, and by a hash of its layout.

Both functions take pixels from 0 to 1, in the shape (images, 3, height, width).
"""

import torch
from torch import Tensor
from torch.nn import functional as F

STYLE_WIDTH = 9
"""A style has this many numbers."""
HASH_GRID = 9
"""The hash is taken from a thumbnail with this many pixels on each side."""
HASH_BITS = (HASH_GRID - 1) ** 2


def measure_styles(pixels: Tensor) -> Tensor:
    """Return the style of each image, which describes its look and hardly its content.

    A style is the logarithm of nine amplitudes: the contrast, the colour, the detail at three
    scales, the grain's strength and typical size, and the darkest and the brightest level. Noise,
    blur, fog and lighting each move some of them.
    """
    grey = pixels.mean(1, keepdim=True)
    half, quarter = (F.avg_pool2d(grey, scale, ceil_mode=True) for scale in (2, 4))
    grain = _cross_difference(grey)
    signals = [grey - grey.mean((2, 3), keepdim=True), pixels - grey, grain]
    powers = [_mean(signal.square()) for signal in signals]
    for scaled in grey, half, quarter:
        powers.append(_mean(scaled.diff(dim=2).square()) + _mean(scaled.diff(dim=3).square()))
    # The small offsets keep the logarithms steady near zero.
    amplitudes = (torch.stack(powers, 1) + 1e-5).sqrt()
    # A mean of square roots discounts rare large values, and so tells specks from even noise.
    typical_grain = _mean(grain.abs().sqrt()).square() + 1e-3
    darkest, brightest = half.amin((1, 2, 3)) + 0.1, half.amax((1, 2, 3)) + 0.1
    return torch.cat([amplitudes, torch.stack([typical_grain, darkest, brightest], 1)], 1).log()


def hash_images(pixels: Tensor) -> Tensor:
    """Return a perceptual hash of each image, as `HASH_BITS` values of 0 or 1.

    Successive frames of a video share most bits, unless noise fills large flat areas. Unrelated
    images share about half.
    """
    block = [max(1, side // HASH_GRID) for side in pixels.shape[2:]]
    blocks = F.avg_pool2d(pixels.mean(1, keepdim=True), block)
    thumbnails = F.interpolate(blocks, HASH_GRID, mode="bilinear")
    # The threshold keeps rounding from setting bits in flat areas.
    return (_cross_difference(thumbnails) > 1e-5).flatten(1).to(pixels)


def _cross_difference(grey: Tensor) -> Tensor:
    """Return the difference between the two diagonals of each square of four pixels."""
    return grey.diff(dim=2).diff(dim=3)


def _mean(signal: Tensor) -> Tensor:
    """Return each image's mean, which is 0 if the image is too small to have any values."""
    return signal.mean((1, 2, 3)).nan_to_num()
