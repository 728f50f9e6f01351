"""Learners by the name that a scenario calls them."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from streamtta.errors import InputError, unknown
from streamtta.learners.base import Learner

Method = TypeVar("Method", bound=type[Learner])

_METHODS: dict[str, type[Learner]] = {}


def register_learner(name: str) -> Callable[[Method], Method]:
    """Decorate a `Learner` subclass, so that scenarios can use it as `method: name`."""

    def register(method: Method) -> Method:
        # Results under one of our names must come from our method.
        if name in _METHODS and _METHODS[name].__module__.startswith("streamtta."):
            raise InputError(f"there is a built-in learner {name!r}; give yours another name")
        _METHODS[name] = method
        return method

    return register


def methods() -> Mapping[str, type[Learner]]:
    return _METHODS


def method_named(name: str) -> type[Learner]:
    if name not in _METHODS:
        raise InputError(unknown("learner", name, _METHODS))
    return _METHODS[name]
