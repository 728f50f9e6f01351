"""The checks that every learner must pass, ours and yours."""

import copy
import io
from collections import OrderedDict
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from streamtta.learners.base import Batch, Learner
from streamtta.learners.registry import method_named
from streamtta.models.classifier import Classifier
from streamtta.vision.preprocessing import Preprocessing

_CLASSES, _SIDE, _BATCH = 4, 16, 8


def check_learner(
    method: str | type[Learner], *, norm: str = "batch", steps: int = 12, **options: Any
) -> None:
    """Raise `AssertionError` if a learner breaks the contract that the engine relies on.

    It runs on a tiny network whose `norm` is `batch` or `layer`, with batches of 8. Give `options`
    that fill any queue within `steps` steps.
    """
    kind = method_named(method) if isinstance(method, str) else method

    def fresh() -> Learner:
        torch.manual_seed(0)
        model = Classifier(_tiny_network(norm), Preprocessing(), (_SIDE, _SIDE))
        return kind(model, kind.Options.model_validate(options))

    with torch.random.fork_rng([]):
        learner, first, later = fresh(), range(steps), range(steps, 2 * steps)
        initial = copy.deepcopy(learner.state_dict())
        early = _feed(learner, first)
        saved = _through_a_file(learner.state_dict())

        with torch.no_grad():
            learner.predict(_batch(-1, _BATCH).images)
        _require(_same(saved, learner.state_dict()), "`predict` changed the learner's state")
        expected = _feed(learner, later)
        grown = _size(learner.state_dict()) - _size(saved)
        _require(
            grown <= 0, f"the state grew by {grown} values in {steps} steps; it must be bounded"
        )

        resumed = fresh()
        resumed.load_state_dict(saved)
        lost = "some of what it learns is not in its state dict"
        _require(
            _same(expected, _feed(resumed, later)), f"it predicts otherwise once resumed: {lost}"
        )
        learner.load_state_dict(initial)
        _require(_same(early, _feed(learner, first)), f"it predicts otherwise once reset: {lost}")

        for subject in learner, fresh():
            singles = torch.cat(_feed(subject, range(3), size=1))
            _require(bool(singles.isfinite().all()), "a batch of one gave non-finite logits")


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _tiny_network(norm: str) -> nn.Module:
    normalisation = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}[norm](16)
    stem = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 16))
    head = nn.Linear(16, _CLASSES)
    nn.init.normal_(head.weight)  # confident enough for methods that pass over uncertain samples
    network = nn.Sequential(OrderedDict(stem=stem, middle=normalisation, head=head))
    for step in range(100):  # with statistics that fit the images, it predicts every class
        network(_batch(step, _BATCH).images / 255)
    return network


def _batch(step: int, size: int) -> Batch:
    generator = torch.Generator().manual_seed(step)
    images = torch.randint(256, (size, 3, _SIDE, _SIDE), generator=generator, dtype=torch.uint8)
    return Batch(images, torch.arange(size) + step * size)


def _feed(learner: Learner, steps: range, size: int = _BATCH) -> list[Tensor]:
    logits = []
    for step in steps:
        torch.default_generator.manual_seed(step)
        batch = _batch(step, size)
        current = cache(partial(learner.predict, batch.images))
        logits.append(current().logits.detach().clone())
        _require(logits[-1].shape == (size, _CLASSES), "logits must be (batch, classes)")
        learner.adapt(batch, current)
    return logits


def _through_a_file(state: dict[str, Any]) -> Any:
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def _size(state: Any) -> int:
    return sum(leaf.numel() if isinstance(leaf, Tensor) else 1 for leaf in _leaves(state))


def _same(first: Any, second: Any) -> bool:
    ours, theirs = list(_leaves(first)), list(_leaves(second))
    return len(ours) == len(theirs) and all(
        torch.equal(one, other) if isinstance(one, Tensor) else one == other
        for one, other in zip(ours, theirs, strict=True)
    )
