"""This is `steady`, written slowly from its description in docs/steady.md."""

import math

import torch
from learners.plain import LAST_NORM, NORM, Network, Sgd, entropy, gradients, mean, symmetric
from learners.references import CLASSES, Rotta


class Drifting(Network):
    rates = blended = ()

    def drift(self, images, mode, rate, *layers):
        self.rates = dict.fromkeys(layers, rate)
        seen, self.rates = self.frozen(images, mode), ()
        return seen

    def blend(self, images, *layers):
        self.blended = layers
        seen, self.blended = self.frozen(images, "eval"), ()
        return seen

    def _normalise(self, x, layer, mode):
        if layer in self.blended:
            keys = "running_mean", "running_var", "weight", "bias"
            centre, variance, scale, shift = (
                self.state[f"{layer}.{k}"][:, None, None] for k in keys
            )
            centre = 0.3 * centre + 0.7 * x.mean((2, 3), keepdim=True)
            variance = 0.3 * variance + 0.7 * x.var((2, 3), keepdim=True, correction=0)
            return (x - centre) / (variance + 1e-5).sqrt() * scale + shift
        if layer in self.rates:
            rate, rows = self.rates[layer], x.movedim(1, -1).reshape(-1, x.shape[1])
            centre, variance = (self.state[f"{layer}.running_{key}"] for key in ("mean", "var"))
            square = (1 - rate) * (variance + centre**2) + rate * (rows**2).mean(0)
            centre = (1 - rate) * centre + rate * rows.mean(0)
            self._store(layer, centre, square - centre**2)
        return super()._normalise(x, layer, mode)


def alignments(logits, features):
    pairs = zip(logits, features, strict=True)
    return torch.stack([(z.max() - z.mean()) / f.norm() for z, f in pairs])


class Steady(Rotta):
    class_quotas = 1

    def start(self, bank_size, update_every, lr):
        self.model, self.quick = Drifting(self.source.state), Drifting(self.source.state)
        self.sgd = Sgd(self.model.named(NORM), lr)
        self.capacity, self.every, self.bank, self.count = bank_size, update_every, [], 0
        self.records = [(0, 0, torch.full([CLASSES], 1 / CLASSES))] * 4

    def predict(self, images):
        quick, rate = Drifting(self.quick.state), 1 - math.exp(-len(images) / 16)
        members = [
            self.source.frozen(images, "eval"),
            quick.drift(images, "eval", rate, NORM),
            quick.blend(images, NORM),
            self.model.frozen(images, "eval"),
        ]
        keep, records = math.exp(-len(images) / 64), []
        for old, seen in zip(self.records, members, strict=True):
            fit, counts = alignments(*seen), seen[0].argmax(1).bincount(minlength=CLASSES)
            new = mean(fit), mean(fit**2), counts / len(images)
            records.append([keep * a + (1 - keep) * b for a, b in zip(old, new, strict=True)])
        self.pending = quick, records
        spread = math.sqrt(mean(square - usual**2 for usual, square, _ in records))
        weights = []
        for place, (seen, (usual, _, shares)) in enumerate(zip(members, records, strict=True)):
            skew = math.sqrt((CLASSES * (shares**2).sum() - 1) / (CLASSES - 1))
            handicap = [0, 2 * skew, 2 * skew + 0.2, 2 * skew][place]
            score = (alignments(*seen) + 3 * usual) / 4 / spread - handicap
            weights.append((10 * score).exp()[:, None])
        votes = [w * logits.softmax(1) for w, (logits, _) in zip(weights, members, strict=True)]
        return (sum(votes) / sum(weights)).log()

    def step(self, images, ids):
        labels = self.predict(images).argmax(1)
        self.quick, self.records = self.pending
        for image, label in zip(images, labels, strict=True):
            self.offer(image, label, entropy=0)

    def learn(self):
        images = torch.stack([entry.image for entry in self.bank])
        own = self.model.drift(images, "batch", 0.5, NORM, LAST_NORM)[0]
        chosen = torch.randperm(len(images))[: math.ceil(self.capacity / 2)]
        targets = ((own[chosen] + self.source.frozen(images[chosen], "batch")[0]) / 2).softmax(1)
        p = self.model(self.views.warped_noisy(images[chosen]), "batch")[0].softmax(1)
        loss = mean(map(symmetric, p, targets)) - entropy(mean(p))
        slopes = gradients(loss, self.sgd.weights)
        length = math.sqrt(sum((slope**2).sum() for slope in slopes.values()))
        self.sgd.apply({name: slope * min(1, 5 / length) for name, slope in slopes.items()})
        self.model.move_towards(self.source, 0.995, self.sgd.weights)
