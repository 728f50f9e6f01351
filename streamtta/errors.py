"""This module defines the errors that a user can cause, and helps to word their messages."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

KeyPath = tuple[str | int, ...]


class InputError(Exception):
    """This error means a mistake in a scenario, its data or an argument. It says what to change.

    Args:
        message: What is wrong.
        at: The scenario key to blame, such as `("model", "crop")`.

    >>> try:
    ...     streamtta.run("quikstart")
    ... except streamtta.InputError as error:
    ...     print(error)
    unknown scenario 'quikstart'; did you mean 'quickstart'?
    """

    def __init__(self, message: str, at: KeyPath = ()) -> None:
        super().__init__(message)
        self.at = at


class RunsFailedError(Exception):
    """Some runs failed. The others finished, and their results are written.

    Args:
        message: Each run that failed, and why.
        bad_input: Whether all the failures were caused by bad input.

    >>> streamtta.RunsFailedError("1 of 3 runs failed").bad_input
    False
    """

    def __init__(self, message: str, bad_input: bool = False) -> None:
        super().__init__(message)
        self.bad_input = bad_input


@contextmanager
def under_keys(*keys: str | int) -> Iterator[None]:
    """If the block raises an `InputError`, put these scenario keys in front of its key path."""
    try:
        yield
    except InputError as error:
        error.at = (*keys, *error.at)
        raise


def describe_unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Return a message that says that `name` does not exist, and what was probably meant."""
    names = list(known)
    if nearest := difflib.get_close_matches(name.lower(), names, n=1):
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}; choose from {first_few(names, 20)}"


def first_few(names: Sequence[object], limit: int = 5) -> str:
    """Join the first few names with commas, and escape any unprintable characters in them."""
    shown = ", ".join(
        text if text.isprintable() else repr(text) for text in map(str, names[:limit])
    )
    return f"{shown} and {len(names) - limit:,} more" if len(names) > limit else shown
