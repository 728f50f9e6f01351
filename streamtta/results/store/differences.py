"""This module compares the records of two runs, to decide on resuming and on pooling seeds."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from streamtta.results.store.record import Record, same_behaviour

_HASHED = {
    "stream": "the stream's data",
    "weights": "the model's weights",
    "probes": "the probes' data",
    "source_data": "the source data",
    "code": "the plugin's code",
}


def can_pool(one: Record, other: Record) -> bool:
    """Return whether two runs differ in nothing but their seed."""
    return (
        same_behaviour(one.behaviour, other.behaviour)
        and one.behaviour_changes == other.behaviour_changes
        and not differences(one, other)
    )


def differences(old: Record, new: Record, only: Collection[str] | None = None) -> list[str]:
    """Describe what differs in the settings, data, weights and code. An upgrade is no difference.

    Args:
        old: The stored run's record.
        new: The record of the run to compare it with.
        only: `stream`, `model` or both, to leave out all other differences.
    """
    found: dict[str, list[str]] = {}
    old_settings, new_settings = (each.settings.model_dump(mode="json") for each in (old, new))
    old_settings["options"], new_settings["options"] = _chosen_options(old, new)
    for key, before in old_settings.items():
        if only is None or key in only:
            found[key] = list(_changes(key, before, new_settings[key]))
    for key, name in _HASHED.items():
        relevant = only is None or {"weights": "model"}.get(key, key) in only
        if relevant and not found.get(key) and getattr(old.hashes, key) != getattr(new.hashes, key):
            found[key] = [f"{name} changed"]
    names = old.class_names, new.class_names
    if not any(found.values()) and all(names) and (only is None or "model" in only):
        found["classes"] = list(_changes("the model's classes", *names))
    if not any(found.values()):
        found["evidence"] = [
            f"{what} changed"
            for what, digest in old.evidence.items()
            if new.evidence.get(what, digest) != digest
            and (only is None or what.startswith(tuple(f"the {part}" for part in only)))
        ]
    return [change for key in sorted(found) for change in found[key]]


def _chosen_options(old: Record, new: Record) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return both runs' options, without those that both left at their own release's default.

    A release that changes a default also raises the method's version, which keeps the runs apart.
    A run from before an option existed counts as having that option's default.
    """
    old_defaults, new_defaults = new.defaults | old.defaults, old.defaults | new.defaults
    before, after = old_defaults | old.settings.options, new_defaults | new.settings.options
    chosen = [
        name
        for name in before | after
        if before.get(name) != old_defaults.get(name) or after.get(name) != new_defaults.get(name)
    ]
    return {name: before.get(name) for name in chosen}, {name: after.get(name) for name in chosen}


def _changes(key: str, before: Any, after: Any) -> Iterator[str]:
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            yield from _changes(f"{key}.{name}", before.get(name), after.get(name))
    elif before != after:
        yield f"{key} was {_shown(before)} and is now {_shown(after)}"


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
