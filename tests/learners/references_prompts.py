"""These are FOA and DPCore, written slowly from their definitions, on a hand-written ViT."""

import math
from types import SimpleNamespace

import torch
from learners.plain import Adam, entropy, mean
from torch.nn import functional as F


class Vit:
    """This is timm's ViT with one attention head. It takes one image at a time."""

    def __init__(self, state):
        self.w = {name: value.detach().clone() for name, value in state.items()}

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].flatten(1).T + self.w[f"{name}.bias"]

    def norm(self, name, x):
        x = (x - x.mean(-1, True)) / (x.var(-1, correction=0, keepdim=True) + 1e-6).sqrt()
        return x * self.w[f"{name}.weight"] + self.w[f"{name}.bias"]

    def class_tokens(self, image, prompts):
        """Return the class token after each of the two blocks, from the next LayerNorm."""
        patches = [image[:, y : y + 2, x : x + 2].flatten() / 255 for y in (0, 2) for x in (0, 2)]
        x = torch.cat(
            [self.w["cls_token"][0], self.linear("patch_embed.proj", torch.stack(patches))]
        )
        x, found = torch.cat([x + self.w["pos_embed"][0], prompts]), []
        for block, after in ("blocks.0", "blocks.1.norm1"), ("blocks.1", "norm"):
            q, k, v = self.linear(f"{block}.attn.qkv", self.norm(f"{block}.norm1", x)).chunk(3, 1)
            attention = (q @ k.T / math.sqrt(q.shape[1])).softmax(1)
            x = x + self.linear(f"{block}.attn.proj", attention @ v)
            hidden = F.gelu(self.linear(f"{block}.mlp.fc1", self.norm(f"{block}.norm2", x)))
            x = x + self.linear(f"{block}.mlp.fc2", hidden)
            found.append(self.norm(after, x[0]))
        return torch.stack(found)

    def __call__(self, images, prompts):
        """Return the class tokens of a batch, (batch, blocks, width)."""
        return torch.stack([self.class_tokens(image, prompts) for image in images])


def statistics(rows):
    centre = mean(rows)
    return centre, (sum((row - centre) ** 2 for row in rows) / (len(rows) - 1)).sqrt()


class Cma:
    def __init__(self, size, population):
        self.n, self.population = size, population
        weights = [math.log(population / 2 + 0.5) - math.log(i + 1) for i in range(population // 2)]
        self.weights = [weight / sum(weights) for weight in weights]
        self.mean, self.path, self.covariance = torch.zeros(size), 0, torch.eye(size)
        self.sigma, self.trend, self.move = 1, 0, None

    def length(self, step):
        return (step @ self.covariance.inverse() @ step).sqrt()

    def ask(self):
        draws = torch.randn(self.population, self.n, dtype=torch.float32).double()
        steps = [torch.linalg.cholesky(self.covariance) @ draw for draw in draws]
        if self.move is not None:
            steps[:2] = [k * self.move * draws[0].norm() / self.length(self.move) for k in (1, -1)]
        return [self.mean + self.sigma * step for step in steps]

    def tell(self, candidates, losses):
        n, order = self.n, sorted(range(len(losses)), key=losses.__getitem__)
        steps = [(candidates[place] - self.mean) / self.sigma for place in order]
        steps = [y * min(1, (n**0.5 + 2 * n / (n + 2)) / self.length(y)) for y in steps]
        pairs = list(zip(self.weights, steps, strict=False))
        move, mass = sum(w * y for w, y in pairs), 1 / sum(w**2 for w in self.weights)
        self.mean = self.mean + self.sigma * move
        if self.move is not None:
            z = (order.index(1) - order.index(0)) / (len(order) - 1)
            self.trend += 0.3 * (z / abs(z) ** 0.5 - self.trend)
            self.sigma *= math.exp(self.trend / (0.7 + 2 * math.log(n)))
        self.move, c = move, (4 + mass / n) / (n + 4 + 2 * mass / n)
        self.path = (1 - c) * self.path + (c * (2 - c) * mass) ** 0.5 * move
        one, mu = 2 / ((n + 1.3) ** 2 + mass), 2 * (mass - 1.75 + 1 / mass) / ((n + 2) ** 2 + mass)
        self.covariance = (
            (1 - one - mu) * self.covariance
            + one * self.path.outer(self.path)
            + mu * sum(w * y.outer(y) for w, y in pairs)
        )


class Foa:
    def __init__(self, state, prompts, source, population):
        self.vit, self.best, self.cma = Vit(state), prompts, Cma(prompts.numel(), population)
        self.source, self.average = statistics(self.vit(source, prompts[:0])), None

    def answer_and_learn(self, images):
        candidates = [*self.cma.ask(), self.best.flatten()]
        tokens = [self.vit(images, each.view_as(self.best)) for each in candidates]
        losses = [self.loss(each).item() for each in tokens]
        self.cma.tell(candidates, losses)
        winner = losses.index(min(losses))
        self.best = candidates[winner].view_as(self.best)
        shift = 0 if self.average is None else self.source[0][-1] - self.average
        now = mean(mean(each[:, -1]) for each in tokens)
        self.average = now if self.average is None else 0.9 * self.average + 0.1 * now
        return self.vit.linear("head", tokens[winner][:, -1] + shift)

    def loss(self, tokens):
        gaps = [ours - theirs for ours, theirs in zip(statistics(tokens), self.source, strict=True)]
        entropies = map(entropy, self.vit.linear("head", tokens[:, -1]).softmax(1))
        return sum(entropies) + 0.4 * len(tokens) / 64 * sum((gap**2).sum() for gap in gaps)


def distance(one, other):
    return (one[0] - other[0]).norm() + (one[1] - other[1]).norm()


class DpCore:
    def __init__(self, state, prompts, source, new_steps, coreset_size):
        self.vit, self.first, self.coreset = Vit(state), prompts, []
        self.new_steps, self.capacity = new_steps, coreset_size
        tokens = self.vit(source, prompts[:0])[:, -1]
        prompted = self.vit.linear("head", self.vit(source, prompts)[:, -1])
        entropies = torch.stack(list(map(entropy, prompted.softmax(1))))
        sure = tokens[entropies < 0.355 * math.log(4)]
        assert 2 <= len(sure) < len(tokens)
        self.source = statistics(sure)

    def statistics(self, images, prompts):
        return statistics(self.vit(images, prompts)[:, -1])

    def answer_and_learn(self, images):
        own, start, self.known = self.statistics(images, self.first[:0]), self.first, False
        scores = [math.exp(-distance(own, (e.mean, e.spread)) / 3) for e in self.coreset]
        weights = [score / sum(scores) for score in scores]
        if self.coreset:
            mixed = sum(w * e.prompts for w, e in zip(weights, self.coreset, strict=True))
            left = distance(self.statistics(images, mixed), self.source)
            if left < 0.8 * distance(own, self.source):
                start, self.known = mixed, True

        prompts = start.clone().requires_grad_()
        adam = Adam({"prompts": prompts}, 0.1)
        for _ in range(1 if self.known else self.new_steps):
            tokens, decay = self.vit(images, prompts)[:, -1], 0.1 * 0.01 * prompts.detach()
            adam.step(distance(statistics(tokens), self.source))
            prompts.data -= decay
        prompts, tokens = prompts.detach(), tokens.detach()

        if self.known:
            centre, spread = statistics(tokens)
            for weight, entry in zip(weights, self.coreset, strict=True):
                entry.mean = entry.mean + 0.999 * weight * (centre - entry.mean)
                entry.spread = entry.spread + 0.999 * weight * (spread - entry.spread).relu()
                entry.prompts = entry.prompts + 0.999 * weight * (prompts - entry.prompts)
        else:
            entry = SimpleNamespace(mean=own[0], spread=own[1], prompts=prompts)
            self.coreset = [*self.coreset, entry][-self.capacity :]
        return self.vit.linear("head", tokens)
