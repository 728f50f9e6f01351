"""This module describes an image by its style, which tells one domain from another."""

import torch
from torch import Tensor
from torch.nn import functional as F

STYLE_WIDTH = 9
"""A style has this many numbers."""


def measure_styles(pixels: Tensor) -> Tensor:
    """Return the style of each image, which describes its look and hardly its content.

    A style is the logarithm of nine amplitudes: the contrast, the colour, the detail at three
    scales, the grain's strength and typical size, and the darkest and the brightest level. Noise,
    blur, fog and lighting each move some of them. The pixels run from 0 to 1.
    """
    grey = pixels.mean(1, keepdim=True)
    half, quarter = (F.avg_pool2d(grey, scale, ceil_mode=True) for scale in (2, 4))
    grain = grey.diff(dim=2).diff(dim=3)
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


def _mean(signal: Tensor) -> Tensor:
    """Return each image's mean, which is 0 if the image is too small to have any values."""
    return signal.mean((1, 2, 3)).nan_to_num()
