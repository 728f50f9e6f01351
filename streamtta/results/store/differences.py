"""What differs between two runs, which decides whether they may be resumed or pooled."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from streamtta.results.store.record import Record

_HASHED = {
    "stream": "the stream's data",
    "weights": "the model's weights",
    "probes": "the probes' data",
    "source_data": "the source data",
    "code": "the plugin's code",
}


def differences(old: Record, new: Record, only: Collection[str] | None = None) -> list[str]:
    """`only` limits them to the `stream`, the `model` or both."""
    found: dict[str, list[str]] = {}
    old_settings, new_settings = (each.settings.model_dump(mode="json") for each in (old, new))
    for key, before in old_settings.items():
        after = new_settings[key]
        if key == "options":
            before, after = _options(old, new), _options(new, old)
        if only is None or key in only:
            found[key] = list(_changes(key, before, after))
    for key, name in _HASHED.items():
        relevant = only is None or {"weights": "model"}.get(key, key) in only
        if relevant and not found.get(key) and getattr(old.hashes, key) != getattr(new.hashes, key):
            found[key] = [f"{name} changed"]
    if not any(found.values()):
        found["evidence"] = [
            f"{what} changed"
            for what, digest in old.evidence.items()
            if new.evidence.get(what, digest) != digest
            and (only is None or what.startswith(tuple(f"the {part}" for part in only)))
        ]
    return [change for key in sorted(found) for change in found[key]]


def _options(record: Record, other: Record) -> dict[str, Any]:
    """A run from before an option existed ran as that option's default does."""
    known = record.settings.options
    return {key: value for key, value in other.defaults.items() if key not in known} | known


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
