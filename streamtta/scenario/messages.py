"""Errors in settings, told with the file and line that they were written on."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from streamtta.errors import InputError, KeyPath
from streamtta.scenario.tree import Node
from streamtta.shards.urls import public

_MAX_SHOWN = 10
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "string": "text",
    "path": "a path",
    "tuple": "a list",
    "model": "keys and values",
    "dict": "keys and values",
}


@contextmanager
def located(tree: Node, *keys: str | int) -> Iterator[None]:
    """Tell the errors raised inside as errors under these keys of the scenario."""
    try:
        yield
    except ValidationError as error:
        raise InputError(_explain(tree, keys, error.errors())) from None
    except InputError as error:
        if not (at := (*keys, *error.at)):
            if (message := tree.without_secrets(str(error))) != str(error):
                raise InputError(message) from None
            raise
        raise InputError(_line(tree, at, str(error))) from None


def _line(tree: Node, at: KeyPath, message: str) -> str:
    node, found = tree.follow(at)
    keys = ".".join(public(str(key)) for key in found)
    return ": ".join(filter(None, [node.where, keys, tree.without_secrets(message)]))


def _explain(tree: Node, keys: KeyPath, errors: list[ErrorDetails]) -> str:
    """A union fails once for each of its members, so errors are grouped by what they blame."""
    by_place: dict[KeyPath, list[ErrorDetails]] = {}
    for error in errors:
        at = (*keys, *error["loc"], *error.get("ctx", {}).get("keys", ()))
        by_place.setdefault(tree.follow(at)[1], []).append(error)
    lines = [
        _line(tree, at, _message(group))
        for at, group in by_place.items()
        if not any(other[: len(at)] == at and other != at for other in by_place)
    ]
    return "\n".join(lines[:_MAX_SHOWN])


def _message(errors: list[ErrorDetails]) -> str:
    if ours := [error["msg"] for error in errors if error["type"] == "mistake"]:
        return ours[0]
    if missing := [error["loc"][-1] for error in errors if error["type"] == "missing"]:
        names = [f"`{key}`" if isinstance(key, str) else "a value" for key in missing]
        return f"it lacks {' and '.join(dict.fromkeys(names))}"
    found = errors[0]["input"]
    found = public(found) if isinstance(found, str) else found  # before it is cut short
    shown = {list: "a list", dict: "keys and values", type(None): "nothing"}.get(type(found))
    expected = " or ".join(dict.fromkeys(map(_expected, errors)))
    return f"expected {expected}, but found {shown or repr(found)[:60]}"


def _expected(error: ErrorDetails) -> str:
    kind, limits = error["type"], error.get("ctx", {})
    if kind in ("too_short", "too_long"):
        bound = (
            f"at least {limits['min_length']}"
            if kind == "too_short"
            else f"at most {limits['max_length']}"
        )
        return f"a list of {bound}"
    if kind == "literal_error":
        return str(limits["expected"])
    reworded = (
        error["msg"].replace("Input should be a ", "a ").replace("Input should be", "a number")
    )
    return _EXPECTED.get(kind.partition("_")[0], reworded)
