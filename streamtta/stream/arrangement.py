"""This module computes how many samples of each domain and class a segment has, and in what order.

Its functions take only numbers and arrays, and no shards or settings.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

IntArray = NDArray[np.integer]

_MAX_SLOTS = 100


def apportion(total: int, weights: Sequence[float] | NDArray[np.floating]) -> IntArray:
    """Split `total` into whole numbers in proportion to `weights`, by largest remainder."""
    exact = total * np.divide(weights, np.sum(weights))
    counts: IntArray = exact.astype(np.int64)
    counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    return counts


def ramp(samples: int) -> IntArray:
    """Return the domain of each sample, 0 or 1, so that the share of 1s rises linearly.

    The counts are exact, and not drawn at random.
    """
    ones_so_far = (np.arange(samples + 1) ** 2 + samples) // (2 * samples)
    return np.diff(ones_so_far)


def markov_walk(samples: int, states: int, stay: float, dwell: int, rng: Generator) -> IntArray:
    """Return the state of each sample in a Markov walk that starts in state 0.

    After each block of `dwell` samples, the walk keeps its state with probability `stay`. If it
    moves, all other states are equally likely.
    """
    blocks = math.ceil(samples / dwell)
    moves = rng.integers(1, states, blocks) * (rng.random(blocks) >= stay)
    moves[0] = 0
    return (moves.cumsum() % states)[np.arange(samples) // dwell]


def dirichlet_visits(
    counts: Sequence[int], dwell: int, delta: float, slots: int, rng: Generator
) -> IntArray:
    """Return the domain of each sample, with each domain split into `slots` visits.

    Domain `d` has `counts[d]` samples, in blocks of `dwell`. The blocks are divided among the
    domain's visits, in shares drawn from a Dirichlet distribution.
    """
    sizes = [np.diff(np.r_[0:count:dwell, count]) for count in counts]
    domains = np.repeat(np.arange(len(counts)), list(map(len, sizes)))
    order = dirichlet_sort_keys(domains, delta, rng, slots).argsort(kind="stable")
    return np.repeat(domains[order], np.concatenate(sizes)[order])


def uniform_visits(counts: Sequence[int], dwell: int, rng: Generator) -> IntArray:
    """Return the domain of each sample, in visits of uniformly random length.

    Each visit picks a domain that has blocks of `dwell` samples left, and plays a random number of
    those blocks.
    """
    left, domains, lengths = np.array(counts), [], []
    while left.any():
        domain = rng.choice(np.flatnonzero(left))
        blocks = rng.integers(math.ceil(left[domain] / dwell)) + 1
        domains.append(domain)
        lengths.append(min(blocks * dwell, left[domain]))
        left[domain] -= lengths[-1]
    return np.repeat(domains, lengths)


def markov_classes(samples: int, leave: NDArray[np.floating], rng: Generator) -> IntArray:
    """Return the class of each sample in a Markov chain over the classes.

    The chain leaves class `c` with probability `leave[c]`, and all other classes are then equally
    likely.
    """
    parts, state, total = [], rng.integers(len(leave)), 0
    while total < samples:  # Draw 1,024 runs of one class at a time.
        states = (state + rng.integers(1, len(leave), 1024).cumsum()) % len(leave)
        ends = rng.geometric(leave[states]).clip(max=samples).cumsum().clip(max=samples - total)
        parts.append(np.repeat(states, np.diff(ends, prepend=0)))
        state, total = states[-1], total + ends[-1]
    return np.concatenate(parts)


def class_shares(classes: int, ratio: float) -> NDArray[np.floating]:
    """Return relative class sizes, which fall geometrically from 1 to 1 / `ratio`."""
    return np.geomspace(1, 1 / ratio, classes)


def rank_in_class(labels: IntArray) -> IntArray:
    """Return, for each sample, the number of earlier samples that have its label."""
    order = labels.argsort(kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def dirichlet_sort_keys(labels: IntArray, delta: float, rng: Generator, slots: int = 0) -> IntArray:
    """Return keys that sort the samples into runs of one class.

    Each class is split over `slots` time slots, in shares drawn from a Dirichlet distribution.
    Within a slot, the classes come in random order. By default there are as many slots as classes,
    up to `_MAX_SLOTS`.
    """
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    slots = slots or min(len(sizes), _MAX_SLOTS)
    shape = len(sizes), slots
    # Dirichlet shares are normalised Gamma(δ) draws. For a small δ those underflow to 0, so we draw
    # δ times their logarithms instead.
    scale = min(delta, 1.0)
    scaled = scale * np.log(rng.gamma(delta + 1, size=shape))
    scaled += scale / delta * np.log1p(-rng.random(shape))
    with np.errstate(over="ignore"):
        shares = np.exp((scaled - scaled.max(1, keepdims=True)) / scale)
    in_slots = [
        np.repeat(np.arange(slots), apportion(size, class_row))
        for size, class_row in zip(sizes, shares, strict=True)
    ]
    slot = np.empty_like(classes)
    slot[classes.argsort(kind="stable")] = np.concatenate(in_slots)
    place_in_slot = rng.random(shape).argsort(0)
    return slot * len(sizes) + place_in_slot[classes, slot]
