"""This module finds the images that share a style, and so probably come from one domain."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.steady.recent_rows import RecentRows

REPEAT_BITS, REPEAT_AGE = 14, 64
"""An image repeats one of the last `REPEAT_AGE` if their hashes differ in at most so many bits."""
CLIP_BITS = 18
"""An image continues a clip if its hash is this near to that of one of the frames just before."""
LATER_FRAME_WORTH = 0.1
"""As evidence, an image that continues a clip is worth this share of an unrelated image."""

SEEDS = 10
"""A cluster starts from this many styles that are nearest to the image's own."""
GROWTH_STEPS = 4
RADIUS = 5
"""A cluster holds the styles within this many standard deviations of its centre."""
MIN_DEVIATION = 0.07
"""A cluster is at least this wide in every direction, even if its styles are all the same."""

CLOSENESS = 0.7
"""This sets how strongly `Neighbours.closest` favours a near style."""
LATEST = 128
"""`Neighbours.latest` gives most of the weight to about this many neighbours."""


@dataclass(frozen=True)
class Neighbours:
    """These are the neighbours of each image of a batch. An image is its own neighbour.

    Args:
        chosen: This is 1 for a neighbour, and 0 for any other image.
        weights: These sum to 1 over the neighbours, and fall slowly with their age.
        ages: An age counts the images since the other one, and is negative for a later one.
        distances: These are the distances between the styles.
        labelled: This is like `chosen`, but has a column for each kept label.
        is_new: This says of each image that it repeats no other. Only a new image is a neighbour of
            others, and is remembered.
    """

    chosen: Tensor
    weights: Tensor
    ages: Tensor
    distances: Tensor
    labelled: Tensor
    is_new: Tensor

    def closest(self) -> Tensor:
        """Return weights that favour near styles, in case a cluster spans two domains."""
        squares = self.distances.square()
        usual = (self.weights * squares).sum(1, keepdim=True) + 1e-6
        return F.normalize(self.weights * (-CLOSENESS * squares / usual).exp(), p=1)

    def latest(self) -> Tensor:
        """Return weights that forget quickly, in case the domain changed but the style did not."""
        order = self.ages[0].argsort()
        later = self.chosen[:, order].cumsum(1)[:, order.argsort()]
        return F.normalize(self.weights * (-later / LATEST).exp(), p=1)


def find_neighbours(
    memory: RecentRows, labelled: RecentRows, rows: dict[str, Tensor], find_domains: bool
) -> Neighbours:
    """Return the neighbours of the images whose styles and hashes are in `rows`."""
    own = rows["styles"]
    arrivals = memory.next_arrivals(len(own))
    ages = arrivals[:, None] - memory.followed_by("arrivals", arrivals)
    is_new = _find_new(memory, rows["hashes"])
    styles = memory.followed_by("styles", own)
    distances = (own[:, None] - styles).norm(dim=2)
    itself = ages == 0
    chosen = torch.cat([memory.filled, is_new]) & ~itself
    chosen_labels = labelled.filled.expand(len(own), -1)
    if find_domains:
        clusters = Clusters.grow(distances, styles, chosen)
        # The first image of a new domain is far from every cluster, and has no neighbours.
        belongs = clusters.contain(own, 2 * RADIUS).diagonal()[:, None]
        chosen = chosen & belongs & clusters.contain(styles)
        chosen_labels = chosen_labels & belongs & clusters.contain(labelled["styles"])
    chosen = (chosen | itself).to(own)
    weights = F.normalize(chosen * (-2 / len(memory) * ages.clamp(min=0).to(own)).exp(), p=1)
    return Neighbours(chosen, weights, ages, distances, chosen_labels.to(own), is_new)


def _find_new(memory: RecentRows, hashes: Tensor) -> Tensor:
    """Return whether each image differs from the recent images that were themselves new.

    A drifting video thus gives a new image whenever it has changed enough, at any batch size.
    """
    recent = memory.filled & (memory.arrivals >= memory.added - REPEAT_AGE)
    is_new = ~((_differing_bits(hashes, memory["hashes"]) <= REPEAT_BITS) & recent).any(1)
    unlike_later = ~(_differing_bits(hashes, hashes) <= REPEAT_BITS).triu(1).tril(REPEAT_AGE)
    for image in range(len(hashes) - 1):
        is_new &= unlike_later[image] | ~is_new[image]
    return is_new


def measure_worth(frames: RecentRows, hashes: Tensor) -> Tensor:
    """Return each image's worth as evidence, given the `frames` just before the batch.

    A clip can drift far enough to give several new images, but they all show one thing.
    """
    arrivals = frames.next_arrivals(len(hashes))
    ages = arrivals[:, None] - frames.followed_by("arrivals", arrivals)
    earlier = (
        F.pad(frames.filled, (0, len(hashes)), value=True) & (ages > 0) & (ages <= len(frames))
    )
    alike = _differing_bits(hashes, frames.followed_by("hashes", hashes)) <= CLIP_BITS
    return torch.where((alike & earlier).any(1), LATER_FRAME_WORTH, 1).to(hashes)


def _differing_bits(hashes: Tensor, others: Tensor) -> Tensor:
    """Return the number of bits in which each of `hashes` differs from each of `others`."""
    return hashes @ (1 - others).T + (1 - hashes) @ others.T


@dataclass(frozen=True)
class Clusters:
    """These are ellipsoids of styles, one around each image of a batch.

    Args:
        centres: These have the shape (images, numbers in a style).
        precisions: These are the inverses of the clusters' covariance matrices.
    """

    centres: Tensor
    precisions: Tensor

    @classmethod
    def grow(cls, distances: Tensor, styles: Tensor, known: Tensor) -> Self:
        """Grow a cluster around each image, given its `distances` to some `styles`.

        Only the styles that `known` marks for an image can join its cluster.

        Each step fits a Gaussian to a cluster's members, and takes in all the styles that fit it.
        So a cluster spreads over a whole domain, and stops at the gap to the next one. A fixed
        number of nearest styles would favour the image's own class, or reach into other domains.
        """
        distances = distances.masked_fill(~known, torch.inf)
        nearest = distances.topk(min(SEEDS, len(styles)), largest=False).values
        members = distances <= nearest[:, -1:]
        for _ in range(GROWTH_STEPS):
            clusters = cls._fit(styles, members & known)
            members = clusters.contain(styles)
        return clusters

    @classmethod
    def _fit(cls, styles: Tensor, members: Tensor) -> Self:
        weights = F.normalize(members.to(styles), p=1)
        centres = weights @ styles
        offsets = styles - centres[:, None]
        covariances = (weights[:, :, None] * offsets).mT @ offsets
        floor = MIN_DEVIATION**2 * torch.eye(styles.shape[1]).to(styles)
        return cls(centres, torch.linalg.inv_ex(covariances + floor).inverse)

    def contain(self, styles: Tensor, radius: float = RADIUS) -> Tensor:
        """Return whether each cluster contains each style, in the shape (clusters, styles)."""
        offsets = styles - self.centres[:, None]
        return (offsets @ self.precisions * offsets).sum(2) < radius**2
