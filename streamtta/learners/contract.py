"""`check_learner` makes the checks that every learner must pass, ours and yours."""

import copy
import io
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from streamtta import bundled
from streamtta.errors import InputError, some
from streamtta.files import PathLike
from streamtta.learners.base import Learner, studies_source
from streamtta.learners.parts.state import differing, saved_checksums, unsaved_checksums
from streamtta.learners.registry import method_named
from streamtta.learners.trial import TINY_SIDE, Trial, random_batch, require, tiny_network
from streamtta.models.settings import Model
from streamtta.models.source import SourceModel, open_model
from streamtta.vision.preprocessing import pair


def check_learner(
    method: str | type[Learner],
    *,
    norm: str = "batch",
    steps: int = 12,
    model: nn.Module | PathLike | Mapping[str, Any] | None = None,
    image_size: int = 32,
    **options: Any,
) -> None:
    """Raise `AssertionError` if a learner breaks the contract that the engine relies on.

    It feeds the learner random images, 8 at a time, on the CPU. It does so again after it
    has studied source data, and in epochs with `survey`, if the learner does those.

    Args:
        method: A registered name, or a `Learner` subclass.
        norm: `batch` or `layer`: the normalisation of the tiny network that is the default model.
            `vit` makes it a vision transformer, and `zero-shot` gives its features unit length.
        steps: After this many steps, the learner's state must have stopped growing.
        model: An `nn.Module`, which is copied, a checkpoint's path, or a mapping like a
            scenario's `model`.
        image_size: The side of the images, for a `model` that declares none.
        **options: The learner's own. Choose them so that any queue fills within `steps` steps.

    >>> streamtta.check_learner("tent", norm="layer", lr=0.01)
    """
    kind = method_named(method) if isinstance(method, str) else method
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        source = _open(tiny_network(norm) if model is None else model)
        side, declared = TINY_SIDE if model is None else image_size, source.preprocessing
        size = declared.size or pair(declared.crop) or (side, side)
        settings = kind.Options.model_validate(options)
        trial = Trial(kind, settings, source, size, kind.needs_source_data)

        _check(trial, steps, "")
        if studies_source(kind) and not trial.studies_source:
            _check(replace(trial, studies_source=True), steps, "after `study_source`, ")
        if kind.survey is not Learner.survey:
            _check(replace(trial, offline_steps=2 * steps), steps, "offline, with `survey`, ")
    for name in kind.sample_outputs:
        require(name in trial.returned, f"`adapt` never returned `{name}`, of its `sample_outputs`")


def _open(model: nn.Module | PathLike | Mapping[str, Any]) -> SourceModel:
    if isinstance(model, nn.Module):
        return open_model(Model(resize=None, normalize="none"), copy.deepcopy(model))
    given = dict(model) if isinstance(model, Mapping) else {"checkpoint": model}
    if isinstance(path := given.get("checkpoint"), str):
        inside = path.removeprefix(bundled.DATA_PREFIX)
        given["checkpoint"] = Path(path).expanduser() if inside == path else bundled.DATA / inside
    try:
        settings = Model.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(first["msg"], at=("model", *first["loc"])) from None
    return open_model(settings)


def _check(trial: Trial, steps: int, when: str) -> None:
    learner, first, later = trial.new_learner(), range(steps), range(steps, 2 * steps)
    initial, unsaved = copy.deepcopy(learner.state_dict()), unsaved_checksums(learner)
    early = trial.feed(learner, first)
    saved = _through_a_file(learner.state_dict())

    for gradients in True, False:
        before = saved_checksums(learner)
        with torch.set_grad_enabled(gradients):
            learner.predict(random_batch(-1, trial.size).images)
        changed = some(differing(before, saved_checksums(learner)), 3)
        require(not changed, f"{when}`predict` changed the learner's state: {changed}")
    expected = trial.feed(learner, later)
    grown = _size(learner.state_dict()) - _size(saved)
    require(
        grown <= 0, f"{when}the state grew by {grown} values in {steps} steps; it must be bounded"
    )

    hidden = some(differing(unsaved, unsaved_checksums(learner)))
    lost = f"{hidden or 'some of what it learns'} is not in its state dict"
    for subject, state, span, answers, event in (
        (trial.new_learner(), saved, later, expected, "resumed"),
        (learner, initial, first, early, "reset"),
    ):
        try:
            subject.load_state_dict(state)
        except InputError as error:
            raise AssertionError(f"{when}{error}") from None
        same = all(map(torch.equal, answers, trial.feed(subject, span)))
        require(same, f"{when}it predicts otherwise once {event}: {lost}")
    require(not hidden, f"{when}{hidden} changed, and is neither saved nor reset")

    for subject in learner, trial.new_learner():
        singles = torch.cat(trial.feed(subject, range(3), count=1))
        require(bool(singles.isfinite().all()), f"{when}a batch of one gave non-finite logits")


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
