"""The views that learners train on: uint8 images in, floats from 0 to 1 out."""

from dataclasses import dataclass

import torch
from torch import Tensor

from streamtta.vision import colour, geometry
from streamtta.vision.colour import Jitter
from streamtta.vision.draws import chance, uniform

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

    size: geometry.Size
    flip: bool = True

    def plain(self, images: Tensor) -> Tensor:
        """The centre crop."""
        return _as_floats(geometry.center_crop(images, self.size))

    def weak(self, images: Tensor) -> Tensor:
        """A random crop and a flip."""
        return _as_floats(self._flipped(geometry.random_crop(images, self.size)))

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
            view = geometry.random_resized_crop(_as_floats(images), self.size, 0.2)
        view = colour.random_grey(colour.jitter_colours(view, Jitter(*jitter), 0.8), 0.2)
        if equalise:
            view = geometry.random_affine(view, degrees=2, shift=0, zoom=0, fill="zeros")
            view = colour.random_equalise(view, 0.2)
        return geometry.gaussian_blur(view, uniform(view, 0.1, 2.0) * chance(view, 0.5))

    def warped(self, images: Tensor, fill: str = "reflection") -> Tensor:
        """ROID's view: colour jitter and a small affine warp."""
        view = self.plain(self._flipped(images))
        view = colour.random_gamma(colour.jitter_colours(view, Jitter(0.4, 0.3, 0.5, 0.06)), 0.3)
        return geometry.random_affine(view, degrees=15, shift=1 / 8, zoom=0.1, fill=fill)

    def warped_noisy(self, images: Tensor) -> Tensor:
        """CoTTA's view, which RMT and RoTTA share: the warp, a slight blur and a little noise."""
        view = geometry.gaussian_blur(self.warped(images, "border"), uniform(images, 0.001, 0.5))
        return view.add_(torch.randn_like(view), alpha=0.005).clamp_(0, 1)

    def _flipped(self, images: Tensor) -> Tensor:
        return geometry.random_flip(images) if self.flip else images


def _as_floats(images: Tensor) -> Tensor:
    return images.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
