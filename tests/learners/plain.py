"""This module writes out a network, optimisers and losses by hand, one sample at a time.

Nothing here or in references.py comes from streamtta, so that the two can check each other.
"""

import math
from collections import Counter
from statistics import fmean, pvariance

import torch
from torch.nn import functional as F

CONV, NORM, BOTTLENECK, LAST_NORM = "encoder.0.0", "encoder.0.1", "encoder.0.4", "encoder.1"


class Network:
    """The layers are a convolution, BatchNorm, tanh, a bottleneck and a weight-normalised head."""

    def __init__(self, state):
        self.state = {
            name: value.detach().clone() for name, value in state.items() if "tracked" not in name
        }
        self.weights = {
            name: value.requires_grad_()
            for name, value in self.state.items()
            if "running" not in name
        }

    def __call__(self, images, mode):
        """Return the logits and the features. `robust` is RoTTA's mode."""
        w = self.weights
        x = images / 255 if images.dtype == torch.uint8 else images
        x = F.conv2d(x, w[f"{CONV}.weight"], w[f"{CONV}.bias"], stride=2)
        x = self._normalise(x, NORM, mode).tanh().flatten(1)
        x = x @ w[f"{BOTTLENECK}.weight"].T + w[f"{BOTTLENECK}.bias"]
        features = self._normalise(x, LAST_NORM, mode)
        return features @ self.class_weights().T + w["fc.bias"], features

    @torch.no_grad()
    def frozen(self, images, mode):
        return self(images, mode)

    def class_weights(self):
        directions = self.weights["fc.weight_v"]
        return self.weights["fc.weight_g"] * directions / directions.norm(dim=1, keepdim=True)

    def named(self, *prefixes):
        return {name: w for name, w in self.weights.items() if name.startswith(prefixes)}

    @torch.no_grad()
    def move_towards(self, other, keep, names=None):
        for name in names or self.weights:
            self.weights[name].copy_(keep * self.weights[name] + (1 - keep) * other.weights[name])

    def _normalise(self, x, layer, mode):
        channels = x.movedim(1, -1)
        rows = channels.reshape(-1, x.shape[1])
        old_mean, old_variance = (self.state[f"{layer}.running_{key}"] for key in ("mean", "var"))
        mean, variance = rows.mean(0), rows.var(0, correction=0)
        if mode == "eval":
            mean, variance = old_mean, old_variance
        elif mode == "train":
            self._store(layer, 0.9 * old_mean + 0.1 * mean, 0.9 * old_variance + 0.1 * rows.var(0))
        elif mode == "robust":
            mean, variance = 0.95 * old_mean + 0.05 * mean, 0.95 * old_variance + 0.05 * variance
            self._store(layer, mean, variance)
        scale, shift = self.weights[f"{layer}.weight"], self.weights[f"{layer}.bias"]
        return ((channels - mean) / (variance + 1e-5).sqrt() * scale + shift).movedim(-1, 1)

    def _store(self, layer, mean, variance):
        self.state[f"{layer}.running_mean"] = mean.detach()
        self.state[f"{layer}.running_var"] = variance.detach()


def gradients(loss, weights):
    found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, found, strict=True))


class Sgd:
    def __init__(self, weights, lr, head_factor=1, decay=0, nesterov=True):
        self.weights, self.decay, self.nesterov = weights, decay, nesterov
        self.rates = {
            name: lr if name.startswith((CONV, NORM)) else lr * head_factor for name in weights
        }
        self.velocity = dict.fromkeys(weights, 0)

    def step(self, loss, schedule=1):
        self.apply(gradients(loss, self.weights), schedule)

    @torch.no_grad()
    def apply(self, slopes, schedule=1):
        for name, weight in self.weights.items():
            slope = slopes[name] + self.decay * weight
            velocity = self.velocity[name] = 0.9 * self.velocity[name] + slope
            direction = slope + 0.9 * velocity if self.nesterov else velocity
            weight -= schedule * self.rates[name] * direction


class Adam:
    def __init__(self, weights, lr):
        self.weights, self.lr, self.steps = weights, lr, 0
        self.first, self.second = dict.fromkeys(weights, 0), dict.fromkeys(weights, 0)

    def step(self, loss):
        self.steps += 1
        for name, slope in gradients(loss, self.weights).items():
            self.first[name] = 0.9 * self.first[name] + 0.1 * slope
            self.second[name] = 0.999 * self.second[name] + 0.001 * slope**2
            first = self.first[name] / (1 - 0.9**self.steps)
            second = self.second[name] / (1 - 0.999**self.steps)
            self.weights[name].data -= self.lr * first / (second.sqrt() + 1e-8)


class FixedViews:
    """Each call gives another view, and the nth view of a kind is always the same."""

    def __init__(self):
        self.calls = Counter()

    def _view(self, images, kind, strength):
        self.calls[kind] += 1
        pattern = torch.arange(images.numel()).view(images.shape)
        return images / 255 + strength * (pattern * (self.calls[kind] + len(kind) / 7)).sin()

    def plain(self, images):
        return images / 255

    def weak(self, images):
        return self._view(images, "weak", 0.03)

    def strong(self, images, *_, **__):
        return self._view(images, "strong", 0.2)

    def warped(self, images):
        return self._view(images, "warped", 0.1)

    def warped_noisy(self, images):
        return self._view(images, "warped and noisy", 0.15)


def mean(values):
    values = list(values)
    return sum(values) / max(len(values), 1)


def unit(vector):
    return vector / vector.norm()


def cosine(one, other):
    return unit(one) @ unit(other)


def cross_entropy(target, probabilities):
    return -(target * probabilities.log()).sum()


def entropy(probabilities):
    return cross_entropy(probabilities, probabilities)


def symmetric(one, other):
    return (cross_entropy(one, other) + cross_entropy(other, one)) / 2


def info_nce(query, positive, negatives, temperature):
    scores = [(cosine(query, key) / temperature).exp() for key in [positive, *negatives]]
    return -(scores[0] / sum(scores)).log()


def nearest(query, entries, count, closeness=cosine):
    """Return the indices of the nearest entries."""
    return sorted(range(len(entries)), key=lambda n: -closeness(query, entries[n]).item())[:count]


def min_max(values):
    return [(value - min(values)) / (max(values) - min(values)) for value in values]


def two_gaussians(values):
    """Fit two Gaussians as scikit-learn does, and return the posterior of the higher one."""
    threshold = fmean(values)
    for _ in range(10):  # k-means
        groups = [[x for x in values if (x >= threshold) == high] for high in (False, True)]
        threshold = fmean(map(fmean, groups))
    parts = [(len(group) / len(values), fmean(group), pvariance(group) + 1e-6) for group in groups]

    def densities(x):
        return [
            share * math.exp(-((x - centre) ** 2) / (2 * spread)) / math.sqrt(2 * math.pi * spread)
            for share, centre, spread in parts
        ]

    previous, likelihood = math.inf, -math.inf
    while abs(likelihood - previous) >= 1e-3:
        table = [densities(x) for x in values]
        previous, likelihood = likelihood, fmean(math.log(sum(row)) for row in table)
        for part in 0, 1:
            weights = [row[part] / sum(row) for row in table]
            centre = fmean(values, weights)
            spread = fmean([(x - centre) ** 2 for x in values], weights) + 1e-6
            parts[part] = fmean(weights), centre, spread
    high = int(parts[1][1] >= parts[0][1])
    return lambda x: densities(x)[high] / sum(densities(x))
