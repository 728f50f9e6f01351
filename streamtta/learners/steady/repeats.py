"""This module recognises images that repeat each other, as the frames of a video do.

It compares perceptual hashes. Successive frames share most bits of theirs, unless noise fills large
flat areas, and unrelated images share about half.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.steady.recent_rows import RecentRows

HASH_GRID = 9
"""The hash is taken from a thumbnail with this many pixels on each side."""
HASH_BITS = (HASH_GRID - 1) ** 2

REPEAT_BITS, REPEAT_AGE = 14, 64
"""An image repeats one of the last `REPEAT_AGE` if their hashes differ in at most so many bits."""
CLIP_BITS, CLIP_AGE = 18, 16
"""An image continues a clip if its hash is this near to that of one of the last `CLIP_AGE`."""
LATER_FRAME_WORTH = 0.1
"""As evidence, an image that continues a clip is worth this share of an unrelated image."""


def hash_images(pixels: Tensor) -> Tensor:
    """Return each image's hash, as `HASH_BITS` values of 0 or 1. The pixels run from 0 to 1.

    A bit says which diagonal is the brighter one in a square of four pixels of the thumbnail.
    """
    block = [max(1, side // HASH_GRID) for side in pixels.shape[2:]]
    blocks = F.avg_pool2d(pixels.mean(1, keepdim=True), block)
    thumbnails = F.interpolate(blocks, HASH_GRID, mode="bilinear")
    # The threshold keeps rounding from setting bits in flat areas.
    return (thumbnails.diff(dim=2).diff(dim=3) > 1e-5).flatten(1).to(pixels)


def find_new(memory: RecentRows, hashes: Tensor) -> Tensor:
    """Return whether each image differs from the recent images that were themselves new.

    A drifting video thus gives a new image whenever it has changed enough.
    """
    recent = memory.filled & (memory.arrivals >= memory.added - REPEAT_AGE)
    is_new = ~((_differing_bits(hashes, memory["hashes"]) <= REPEAT_BITS) & recent).any(1)
    repeated_by = (_differing_bits(hashes, hashes) <= REPEAT_BITS).triu(1).tril(REPEAT_AGE)
    for image in range(len(hashes) - 1):
        is_new &= ~(repeated_by[image] & is_new[image])
    return is_new


def measure_worth(frames: RecentRows, hashes: Tensor) -> Tensor:
    """Return each image's worth as evidence, given the `frames` just before the batch.

    A clip can drift far enough to give several new images, but they all show one thing.
    """
    ages = frames.ages(len(hashes))
    exists = F.pad(frames.filled, (0, len(hashes)), value=True)
    alike = _differing_bits(hashes, frames.followed_by("hashes", hashes)) <= CLIP_BITS
    continues_clip = (alike & exists & (ages > 0) & (ages <= CLIP_AGE)).any(1)
    return torch.where(continues_clip, LATER_FRAME_WORTH, 1).to(hashes)


def _differing_bits(hashes: Tensor, others: Tensor) -> Tensor:
    """Return the number of bits in which each of `hashes` differs from each of `others`."""
    return hashes @ (1 - others).T + (1 - hashes) @ others.T
