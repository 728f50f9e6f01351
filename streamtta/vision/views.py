"""The views that learners train on: uint8 images in, floats from 0 to 1 out."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# MERGED draws.py: One random number for each image of a batch.
#
# They are drawn on the CPU and in single precision, so a seed gives the same views on every device,
# whatever torch's default dtype is.


def uniform(images: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    draws = torch.empty(len(images), dtype=torch.float32).uniform_(low, high)
    return to_device(draws, images.device)


def chance(images: Tensor, probability: float) -> Tensor:
    return uniform(images) < probability


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Only CUDA may copy without waiting: MPS would read a temporary after it is freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


# MERGED colour.py: Colour changes, each with its own strength for every image of a batch.
#
# Every change is a 3 x 3 matrix and an offset, so images that take their changes in different
# orders still share one matrix product per round.


_LUMA = torch.tensor([0.299, 0.587, 0.114], dtype=torch.float32)
_KEEP = torch.eye(3, dtype=torch.float32)
_TO_GREY = _LUMA.expand(3, 3)
_QUARTER_TURN = _LUMA.new_tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)


class Jitter(NamedTuple):
    """The largest changes: factors of 1 ± these, and a share of the hue circle."""

    brightness: float
    contrast: float
    saturation: float
    hue: float


def jitter_colours(images: Tensor, jitter: Jitter, probability: float = 1.0) -> Tensor:
    """Make the four changes, in a random order, to a share of the float images."""
    count = len(images)
    applied = torch.rand(count, 1, dtype=torch.float32) < probability
    changes = _LUMA.new_empty(count, 4).uniform_(-1, 1) * _LUMA.new_tensor(jitter) * applied
    brightness, contrast, saturation, hue = changes.T.reshape(4, count, 1, 1)
    matrices = torch.stack(
        [
            (1 + brightness) * _KEEP,
            (1 + contrast) * _KEEP,
            (1 + saturation) * _KEEP - saturation * _TO_GREY,
            _hue_rotation(2 * math.pi * hue),
        ]
    )
    pull_to_mean = matrices.new_zeros(4, count, 1, 3)
    pull_to_mean[1] = -contrast * _LUMA

    order = torch.rand(4, count, dtype=torch.float32).argsort(0), torch.arange(count)
    rounds = (to_device(part[order], images.device) for part in (matrices, pull_to_mean))
    pixels = images.flatten(2)
    for matrix, pull in zip(*rounds, strict=True):
        pixels = torch.baddbmm(pull @ pixels.mean(2, keepdim=True), matrix, pixels).clamp_(0, 1)
    return pixels.view(images.shape)


def random_grey(images: Tensor, probability: float) -> Tensor:
    grey = to_device(_LUMA, images.device) @ images.flatten(2)
    chosen = chance(images, probability).view(-1, 1, 1, 1)
    return torch.where(chosen, grey.view(-1, 1, *images.shape[2:]), images)


def random_equalise(images: Tensor, probability: float) -> Tensor:
    """Flatten each channel's histogram, in a share of the float images."""
    from torchvision.transforms.v2.functional import equalize  # slow to import, and seldom needed

    chosen = chance(images, probability).view(-1, 1, 1, 1)
    return torch.where(chosen, equalize(images.clamp(0, 1)), images)


def random_gamma(images: Tensor, spread: float) -> Tensor:
    return images.clamp(min=1e-8) ** uniform(images, 1 - spread, 1 + spread).view(-1, 1, 1, 1)


def _hue_rotation(angle: Tensor) -> Tensor:
    """A turn about the grey axis: close to a shift of HSV's hue, at a fraction of the cost."""
    return angle.cos() * _KEEP + angle.sin() * _QUARTER_TURN + (1 - angle.cos()) / 3


# MERGED geometry.py: Crops, flips, blurs and warps, each with its own parameters for every imag ...
#
# A crop, a resize, a flip and a Gaussian blur all act on rows and columns separately. So each
# is a pair of small matrices per image, and a whole batch takes two matrix products.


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


MOCO_JITTER = Jitter(0.4, 0.4, 0.4, 0.1)


@dataclass(frozen=True)
class Views:
    """Random views of a batch of uint8 images, as floats from 0 to 1, which a model takes too.

    Each image gets its own draws, from torch's default generator. The views are `plain`, `weak`,
    `strong`, `warped` and `warped_noisy`.

    Args:
        size: The (height, width) of the views, which is `model.size`.
        flip: Whether they may be mirrored.

    >>> import torch
    >>> images = torch.zeros(4, 3, 32, 32, dtype=torch.uint8)
    >>> streamtta.learners.Views((28, 28)).strong(images).shape
    torch.Size([4, 3, 28, 28])
    """

    size: Size
    flip: bool = True

    def plain(self, images: Tensor) -> Tensor:
        """The centre crop."""
        return _as_floats(center_crop(images, self.size))

    def weak(self, images: Tensor) -> Tensor:
        """A random crop and a flip."""
        return _as_floats(self._flipped(random_crop(images, self.size)))

    def strong(
        self,
        images: Tensor,
        light: bool = False,
        jitter: tuple[float, float, float, float] = MOCO_JITTER,
        *,
        equalise: bool = False,
    ) -> Tensor:
        """MoCo v2's view: a flip, a resized crop, colour jitter, grey and blur.

        Args:
            images: uint8, (batch, 3, height, width).
            light: Crop the centre instead, as is usual on corruption benchmarks.
            jitter: The largest changes of brightness, contrast, saturation and hue.
            equalise: Also turn by up to 2 degrees and equalise a fifth, as UCon-SFDA does.
        """
        images = self._flipped(images)
        if light:
            view = self.plain(images)
        else:
            view = random_resized_crop(_as_floats(images), self.size, 0.2)
        view = random_grey(jitter_colours(view, Jitter(*jitter), 0.8), 0.2)
        if equalise:
            view = random_affine(view, degrees=2, shift=0, zoom=0, fill="zeros")
            view = random_equalise(view, 0.2)
        return gaussian_blur(view, uniform(view, 0.1, 2.0) * chance(view, 0.5))

    def warped(self, images: Tensor, fill: str = "reflection") -> Tensor:
        """ROID's view: colour jitter and a small affine warp."""
        view = self.plain(self._flipped(images))
        view = random_gamma(jitter_colours(view, Jitter(0.4, 0.3, 0.5, 0.06)), 0.3)
        return random_affine(view, degrees=15, shift=1 / 8, zoom=0.1, fill=fill)

    def warped_noisy(self, images: Tensor) -> Tensor:
        """CoTTA's view, which RMT and RoTTA share: the warp, a slight blur and a little noise."""
        view = gaussian_blur(self.warped(images, "border"), uniform(images, 0.001, 0.5))
        return view.add_(torch.randn_like(view), alpha=0.005).clamp_(0, 1)

    def _flipped(self, images: Tensor) -> Tensor:
        return random_flip(images) if self.flip else images


def _as_floats(images: Tensor) -> Tensor:
    return images.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
