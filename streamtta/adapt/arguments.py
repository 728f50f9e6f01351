"""This module checks the arguments of `Adapter` as a scenario's keys are checked."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from streamtta.adapt.recipe import Recipe, options_of, with_needed_source_data
from streamtta.errors import InputError, under
from streamtta.files import PathLike
from streamtta.models.settings import Model
from streamtta.models.source import SourceModel
from streamtta.scenario.document import read_arguments_tree
from streamtta.scenario.messages import located
from streamtta.scenario.schema import Arithmetic, LearnerEntry, Rules, Seed

ModelLike = PathLike | Mapping[str, Any] | nn.Module


class Arguments(Arithmetic):
    model: Model
    learner: LearnerEntry
    seed: Seed
    pixel_range: tuple[float, float] | None = None


def read_arguments(
    model: ModelLike,
    learner: str | Mapping[str, Any],
    seed: int,
    settings: Mapping[str, Any],
    has_source_data: bool,
) -> Arguments:
    if not isinstance(model, Mapping):
        model = {} if isinstance(model, nn.Module) else {"checkpoint": model}
    entry = dict(learner) if isinstance(learner, Mapping) else {"method": learner}
    own = {*Arithmetic.model_fields, "pixel_range"}
    values = {key: value for key, value in settings.items() if key in own}
    values |= {
        "model": {**model, **{key: settings[key] for key in settings if key not in values}},
        "learner": {"source_data": True} | entry if has_source_data else entry,
        "seed": seed,
    }
    tree = read_arguments_tree(values, "Adapter")
    with located(tree):
        given = Arguments.model_validate(tree.plain())
        if given.pixel_range and given.pixel_range[0] >= given.pixel_range[1]:
            raise InputError("give black first, and then a higher white", at=("pixel_range",))
    with located(tree, "learner"):
        options_of(given.learner)
        _refuse_what_needs_the_simulator(given.learner.rules_over(Rules()))
        if given.learner.source_data and not has_source_data:
            raise InputError("give the images as `source_data=`", at=("source_data",))
        if has_source_data and not given.learner.source_data:
            raise InputError("this contradicts the `source_data=` given", at=("source_data",))
        with_needed_source_data(given.learner, "give them as `source_data=`")
    return given


def read_recipe(given: Arguments, model: SourceModel, device: torch.device) -> Recipe:
    rules = given.learner.rules_over(Rules())
    return Recipe(model, given.learner, rules, given.arithmetic, given.seed, device)


def _refuse_what_needs_the_simulator(rules: Rules) -> None:
    if rules.contradiction:
        raise InputError(rules.contradiction)
    problems = {
        "epochs": (rules.epochs, "an adapter sees each image once; use `run` for offline epochs"),
        "score": (rules.score == "frozen", "for frozen answers, call `predict` after the steps"),
        "reset": (rules.reset == "segment", "an adapter sees no segments; call `reset` at each"),
    }
    for key, (applies, problem) in problems.items():
        if applies:
            with under(key):
                raise InputError(problem)
