"""Crops, flips, blurs and warps, each with its own parameters for every image of a batch.

A crop, a resize, a flip and a Gaussian blur all act on rows and columns separately. So each
is a pair of small matrices per image, and a whole batch takes two matrix products.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from streamtta.vision.draws import chance, uniform

Size = tuple[int, int]


def center_crop(images: Tensor, size: Size) -> Tensor:
    top, left = round((images.shape[2] - size[0]) / 2), round((images.shape[3] - size[1]) / 2)
    return images[:, :, top : top + size[0], left : left + size[1]]


def random_crop(images: Tensor, size: Size) -> Tensor:
    if images.shape[2:] == size:
        return images
    windows = images.unfold(2, size[0], 1).unfold(3, size[1], 1)  # (B, 3, tops, lefts, *size)
    tops, lefts = (uniform(images, 0, count).long() for count in windows.shape[2:4])
    return windows[torch.arange(len(images), device=images.device), :, tops, lefts]


def random_flip(images: Tensor) -> Tensor:
    return torch.where(chance(images, 0.5).view(-1, 1, 1, 1), images.flip(3), images)


def random_resized_crop(images: Tensor, size: Size, min_area: float) -> Tensor:
    """Cut a box of `min_area` to all of the image, with sides from 3:4 to 4:3, and resize it."""
    height, width = images.shape[2:]
    box_height, box_width = _random_box(images, min_area)
    rows = _resampling(uniform(images) * (height - box_height), box_height, height, size[0])
    columns = _resampling(uniform(images) * (width - box_width), box_width, width, size[1])
    return _transform(images, rows, columns)


def gaussian_blur(images: Tensor, sigma: Tensor) -> Tensor:
    """Blur each image by its own sigma, in pixels. A sigma of 0 changes nothing."""
    height, width = images.shape[2:]
    rows = _blurring(sigma, height)
    return _transform(images, rows, rows if width == height else _blurring(sigma, width))


def random_affine(images: Tensor, degrees: float, shift: float, zoom: float, fill: str) -> Tensor:
    """Turn, shift and zoom, each by up to that much. `fill` is a `grid_sample` padding mode."""
    angle = uniform(images, -degrees, degrees).deg2rad()
    scale = uniform(images, 1 - zoom, 1 + zoom)
    cos, sin, aspect = angle.cos() / scale, angle.sin() / scale, images.shape[2] / images.shape[3]
    right, down = (uniform(images, -2 * shift, 2 * shift) for _ in "xy")  # the grid spans 2
    matrices = torch.stack([cos, -sin * aspect, right, sin / aspect, cos, down], 1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode=fill, align_corners=False)


def _random_box(images: Tensor, min_area: float) -> tuple[Tensor, Tensor]:
    """Draw a box as torchvision does, in ten attempts, so that large ones are rarer."""
    height, width = images.shape[2:]
    box_height = images.new_full((len(images),), min(height, width * 4 / 3))
    box_width = images.new_full((len(images),), min(width, height * 4 / 3))
    for _ in range(10):  # the last that fits is as random as the first
        area = uniform(images, min_area, 1) * height * width
        aspect = uniform(images, math.log(3 / 4), math.log(4 / 3)).exp()
        tall, wide = (area / aspect).sqrt().round(), (area * aspect).sqrt().round()
        fits = (tall <= height) & (wide <= width)
        box_height, box_width = tall.where(fits, box_height), wide.where(fits, box_width)
    return box_height, box_width


def _transform(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    batch, channels, height, _ = images.shape
    across = images.reshape(batch, channels * height, -1) @ columns.mT
    return rows[:, None] @ across.view(batch, channels, height, -1)


def _resampling(start: Tensor, length: Tensor, pixels_in: int, pixels_out: int) -> Tensor:
    """Antialiased bilinear weights, (B, pixels_out, pixels_in)."""
    step = (length / pixels_out).view(-1, 1, 1)
    centres_in = torch.arange(pixels_in, dtype=start.dtype, device=start.device) + 0.5
    centres_out = torch.arange(pixels_out, dtype=start.dtype, device=start.device)[:, None] + 0.5
    distance = (start.view(-1, 1, 1) + step * centres_out - centres_in).abs_()
    weights = (1 - distance / step.clamp(min=1)).clamp_(min=0)
    return weights / weights.sum(2, keepdim=True)


def _blurring(sigma: Tensor, pixels: int) -> Tensor:
    offsets = torch.arange(pixels, device=sigma.device)
    kernel = torch.exp(-0.5 * (offsets / sigma.clamp(min=1e-3)[:, None]) ** 2)
    kernel = F.threshold(kernel, 1e-6, 0.0)  # denormal numbers would slow the product manyfold
    weights = kernel[:, (offsets[:, None] - offsets).abs()]
    return weights / weights.sum(2, keepdim=True)
