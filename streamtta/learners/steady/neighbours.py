"""This module finds the images that share a style, and so probably come from one domain."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from streamtta.learners.steady.recent_rows import RecentRows
from streamtta.learners.steady.repeats import find_new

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
        ages: An age counts the rows of the memory and of the batch since the other image. It is
            negative for a later image.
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
        # The newest neighbour has the rank 1.
        rank = self.chosen[:, order].cumsum(1)[:, order.argsort()]
        return F.normalize(self.weights * (-rank / LATEST).exp(), p=1)

    def chance_of_same_class(self, classes: Tensor, count: int) -> Tensor:
        """Return the chance that two neighbours, drawn by weight, share one of `count` classes."""
        shares = self.weights.new_zeros(len(self.weights), count)
        return shares.index_add_(1, classes, self.weights).square().sum(1)


def find_neighbours(
    memory: RecentRows, labelled: RecentRows, rows: dict[str, Tensor], find_domains: bool
) -> Neighbours:
    """Return the neighbours of the images whose styles and hashes are in `rows`."""
    own = rows["styles"]
    ages = memory.ages(len(own))
    is_new = find_new(memory, rows["hashes"])
    styles = memory.followed_by("styles", own)
    distances = (own[:, None] - styles).norm(dim=2)
    itself = ages == 0
    chosen = torch.cat([memory.filled, is_new]) & ~itself
    chosen_labels = labelled.filled.expand(len(own), -1)
    if find_domains:
        clusters = Clusters.grow(distances, styles, chosen)
        # The first image of a new domain is far from every cluster, and has no neighbours. The
        # test is lenient, since the cluster grew without the image itself.
        belongs = clusters.contain(own, 2 * RADIUS).diagonal()[:, None]
        chosen = chosen & belongs & clusters.contain(styles)
        chosen_labels = chosen_labels & belongs & clusters.contain(labelled["styles"])
    chosen = (chosen | itself).to(own)
    weights = F.normalize(chosen * (-2 / len(memory) * ages.clamp(min=0).to(own)).exp(), p=1)
    return Neighbours(chosen, weights, ages, distances, chosen_labels.to(own), is_new)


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
