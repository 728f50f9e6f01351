"""These are the methods that also have an offline form, written slowly from their definitions.

A bank is a list of (features, probabilities). Offline, a sample's id is its place in it.
"""

import math

import numpy as np
import torch
from learners.plain import (
    Sgd,
    cosine,
    cross_entropy,
    entropy,
    info_nce,
    mean,
    min_max,
    nearest,
    two_gaussians,
    unit,
)
from learners.references import CLASSES, Source


def entries(logits, features):
    return list(zip(features.detach(), logits.detach().softmax(1), strict=True))


class SourceFree(Source):
    offline, bank, steps_taken = False, (), 0

    def frozen_pass(self, images):
        return entries(*self.model.frozen(images, "eval"))

    def survey(self, images, epoch, steps):
        if epoch == 0:
            self.offline, self.steps, self.bank = True, steps, self.frozen_pass(images)

    def remember(self, ids, new):
        """Store new entries in the bank, and return their indices."""
        if not self.offline:
            self.bank = [*self.bank, *new][-self.capacity :]
            return range(len(self.bank) - len(new), len(self.bank))
        for place, entry in zip(ids, new, strict=True):
            self.bank[place] = entry
        return ids

    def neighbours(self, features, count):
        return nearest(features, [entry[0] for entry in self.bank], count)


class Shot(SourceFree):
    def start(self):
        self.steps_taken = 1
        self.sgd = Sgd(self.model.named("encoder"), 1e-3, head_factor=10, decay=1e-3)

    def survey(self, images, epoch, steps):
        super().survey(images, epoch, steps)
        self.labels = self.cluster(self.frozen_pass(images))

    def cluster(self, bank):
        points, shares = [unit(features) for features, _ in bank], [p for _, p in bank]
        for _ in range(2):
            centres = {
                label: sum(p[label] * point for p, point in zip(shares, points, strict=True))
                for label in {p.argmax().item() for p in shares}
            }
            labels = [max(centres, key=lambda c: cosine(point, centres[c])) for point in points]
            shares = torch.eye(CLASSES)[labels]
        return labels

    def step(self, images, ids):
        logits, features = self.model(self.views.weak(images), "train")
        p, schedule = logits.softmax(1), 1
        if self.offline:
            labels = [self.labels[n] for n in ids]
            schedule = (1 + 10 * self.steps_taken / self.steps) ** -0.75
            self.steps_taken += 1
        else:
            labels = self.cluster(entries(logits, features))
        supervised = mean(-p[n, label].log() for n, label in enumerate(labels))
        self.sgd.step(mean(map(entropy, p)) - entropy(mean(p)) + 0.3 * supervised, schedule)
        return {"pseudo_labels": labels}


class Aad(SourceFree):
    def start(self, lr, queue_size=None, horizon=None, dispersion_weight=1):
        self.push = dispersion_weight
        self.sgd = Sgd(self.model.weights, lr, head_factor=10, decay=1e-3)
        self.capacity, self.steps = queue_size, horizon

    def step(self, images, ids):
        logits, features = self.model(self.views.weak(images), "train")
        p, lr_clock = logits.softmax(1), self.clock(1)
        clock = lr_clock if isinstance(self, UconSfda) else self.clock(0)
        self.steps_taken += 1
        loss = 0
        for n, place in enumerate(self.remember(ids, entries(logits, features))):
            near = [other for other in self.neighbours(features[n], 3) if other != place]
            loss -= sum(p[n] @ self.bank[other][1] for other in near)
            loss += self.push * clock**-0.75 * sum(p[n] @ p[m] for m in range(len(p)) if m != n)
        self.sgd.step(loss / len(p) + self.further_losses(images, ids, p), lr_clock**-0.3)

    def clock(self, first_step):
        return 1 + 10 * min((self.steps_taken + first_step) / self.steps, 1)

    def further_losses(self, images, ids, p):
        return 0


def ratio(p):
    first, second = sorted(p.tolist(), reverse=True)[:2]
    return first / second


class UconSfda(Aad):
    def start(self, uncertain_ratio, consistency_weight=0.5, partial_classes=2, **options):
        self.automatic = {}
        super().start(**options)
        self.rule, self.weight, self.count = uncertain_ratio, consistency_weight, partial_classes
        self.candidates, self.uncertain = {}, set()

    def survey(self, images, epoch, steps):
        super().survey(images, epoch, steps)
        self.settle(images.split(8), [p for _, p in self.bank])
        for sample, (_, p) in enumerate(self.bank if epoch == 0 else ()):
            self.mark(sample, p)
        self.measure()

    def measure(self):
        rows = [sorted(p.tolist(), reverse=True) for _, p in self.bank]
        best = [max(1, 2, 3, 4, key=lambda k: (sum(row[:k]) - 0.1) / k) for row in rows]
        close = [p[0] / p[1] for p in rows if p[0] - max(p[1], 1 / CLASSES) < 1 / CLASSES]
        self.automatic = {
            "auto_classes": mean(best),
            "auto_ratio": max(close, default=1),
            "auto_ratio_percentile": np.percentile([p[0] / p[1] for p in rows], 10),
        }

    def step(self, images, ids):
        self.settle([images], None)
        super().step(images, ids)
        if self.offline and self.steps_taken == self.steps:
            self.measure()
        uncertain = [sample in self.uncertain for sample in ids]
        return {"uncertain": uncertain, "consistency_weight": self.weight, **self.automatic}

    def settle(self, batches, probabilities):
        """Replace `auto` and `percentile` by numbers, as soon as they can be measured."""
        if self.weight == "auto":
            views = [(self.views.weak(part), self.views.strong(part)) for part in batches]
            weak, strong = (self.predict(torch.cat(x)).argmax(1) for x in zip(*views, strict=True))
            self.weight = mean((weak != strong).tolist())
        if self.rule == "percentile" and probabilities is not None:
            self.rule = np.percentile(list(map(ratio, probabilities)), 10)

    def mark(self, sample, p):
        order = p.argsort(descending=True).tolist()
        count = self.count
        if count == "auto":
            count = max(1, 2, key=lambda k: (p[order[:k]].sum() - 0.1) / k)
        self.candidates[sample] = {*self.candidates.get(sample, ()), *order[:count]}
        if self.rule == "margin":
            uncertain = p[order[0]] - max(p[order[1]], 1 / CLASSES) < 1 / CLASSES
        else:
            uncertain = ratio(p) < self.rule
        if uncertain:
            self.uncertain.add(sample)

    def further_losses(self, images, ids, p):
        self.settle([], p)
        partial = []
        for sample, row in zip(ids, p, strict=True):
            self.mark(sample, row)
            if sample in self.uncertain:
                members = [0.9 * (label in self.candidates[sample]) for label in range(CLASSES)]
                target = torch.tensor(members) + 0.1 / CLASSES
                partial.append(cross_entropy(target / target.sum(), row))
        strong = self.model(self.views.strong(images), "train")[0].softmax(1)
        consistency = mean(map(cross_entropy, 0.9 * p.detach() + 0.1 / CLASSES, strong))
        return self.weight * consistency + 0.1 * mean(partial)


class AdaContrast(SourceFree):
    head_factor = 10

    def start(self, lr, queue_size, warmup, neighbours, key_neighbours=1):
        self.sgd = Sgd(self.model.weights, lr, self.head_factor, decay=1e-4)
        self.capacity, self.warmup, self.voters = queue_size, warmup, neighbours
        self.keys, self.key_neighbours = [], key_neighbours

    def step(self, images, ids):
        self.voting = self.offline or len(self.bank) >= self.warmup
        weak, strong, second = self.views.weak(images), *map(self.views.strong, [images] * 2)
        logits, weak_features = self.model.frozen(weak, "train")
        labels = list(map(self.vote, weak_features)) if self.voting else logits.argmax(1).tolist()
        keys = self.teacher.frozen(second, "train")[1]
        logits, features = self.model(strong, "train")
        p = logits.softmax(1)

        queued = [key for key, _ in self.keys]
        marks = [
            {self.keys[n][1] for n in nearest(key, queued, self.key_neighbours)} for key in queued
        ]
        instance = mean(
            info_nce(own, key, [k for n, k in enumerate(queued) if label not in marks[n]], 0.07)
            for own, key, label in zip(features, keys, labels, strict=True)
        )
        loss, reported = self.label_losses(ids, labels, weak_features, p, features, weak, strong)
        self.sgd.step(loss + instance - entropy(mean(p)))

        self.teacher.move_towards(self.model, 0.999)
        self.remember(ids, entries(*self.teacher.frozen(weak, "train")))
        self.keys = [*self.keys, *zip(keys, labels, strict=True)][-self.capacity :]
        return {"voting": self.voting, **reported}

    def vote(self, features):
        return mean(self.bank[n][1] for n in self.neighbours(features, self.voters)).argmax().item()

    def label_losses(self, ids, labels, weak_features, p, *_):
        return mean(-p[n, label].log() for n, label in enumerate(labels)), {"pseudo_labels": labels}


class CngSfda(AdaContrast):
    head_factor = 1

    def start(self, clean_probability="mixture", mixup_weighting="exponential", **options):
        super().start(**options)
        self.literal = clean_probability == "paper"
        self.weigh = {"exponential": math.exp, "linear": float}[mixup_weighting]

    def survey(self, images, epoch, steps):
        super().survey(images, epoch, steps)
        self.bank = self.frozen_pass(images)
        self.fit([])
        self.voting = True
        self.fixed = self.clean_probabilities([(f, p.argmax()) for f, p in self.bank])

    def prototypes(self):
        return torch.stack([unit(sum(p[c] * f for f, p in self.bank)) for c in range(CLASSES)])

    def scores(self, pairs):
        prototypes = self.prototypes()
        return [(prototypes @ f / 0.25).softmax(0)[label].item() for f, label in pairs]

    def fit(self, pairs):
        scores = self.scores([(f, p.argmax()) for f, p in self.bank] + pairs)
        self.low, self.high = min(scores), max(scores)
        self.posterior = two_gaussians(min_max(scores))

    def clean_probabilities(self, pairs):
        if not self.voting:
            return [1.0] * len(pairs)
        if self.literal:  # Eq. 5 to 7
            centres = self.prototypes()
            distances = sum(p * (unit(f) - centres).square().sum(1) for f, p in self.bank)
            spreads = distances / sum(p for _, p in self.bank)
            return [(centres @ unit(f) / spreads).softmax(0)[label].item() for f, label in pairs]
        if not self.offline:
            self.fit(pairs)
        scaled = (np.array(self.scores(pairs)) - self.low) / (self.high - self.low)
        return list(map(self.posterior, scaled.clip(0, 1).tolist()))

    def label_losses(self, ids, labels, weak_features, p, features, weak, strong):
        trust = self.clean_probabilities(list(zip(weak_features, labels, strict=True)))
        if self.offline:
            trust = [self.fixed[sample] for sample in ids]
        clean = [value >= 0.5 for value in trust]
        loss = mean(-trust[n] * p[n, labels[n]].log() for n in range(len(p)) if clean[n])
        loss += self.mix_up(weak, labels, trust)
        if self.voting:
            centres = list(self.prototypes())
            loss += self.mix_up(strong, labels, trust) + mean(
                info_nce(own, centres[label], centres[:label] + centres[label + 1 :], 0.07)
                for own, label in zip(features, labels, strict=True)
            )
        return loss, {"pseudo_labels": labels, "clean": clean, "clean_probability": trust}

    def mix_up(self, view, labels, trust):
        own = torch.distributions.Beta(torch.ones((), dtype=torch.float32), 1.0).sample().item()
        partners = torch.randperm(len(view))
        logs = self.model(own * view + (1 - own) * view[partners], "train")[0].log_softmax(1)
        return mean(
            (self.weigh(own * trust[n] + (1 - own) * trust[m]) if self.voting else 1)
            * -(own * logs[n, labels[n]] + (1 - own) * logs[n, labels[m]])
            for n, m in enumerate(partners)
        )
