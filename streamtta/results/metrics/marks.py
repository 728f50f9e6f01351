"""Short marks for all that keeps a run's figures from being plain online, source-free ones."""

import heapq
import os
import zlib
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

import numpy as np
import pyarrow.compute as pc
from braceexpand import braceexpand

from streamtta import bundled
from streamtta.results.metrics.series import Array
from streamtta.shards.urls import Location, is_url
from streamtta.store.folder import Run
from streamtta.stream.definition import Stream

# MERGED tuning.py: Whether a run is graded on the samples that its learner was tuned on.


_KEYS = 64


def describe_samples(run: Run, stream: Stream) -> dict[str, Any]:
    """What `tune` notes of the tuning stream, as the fields of `Tuned`."""
    # The lowest checksums are a random sample of the keys, and the same in any order.
    lowest = heapq.nsmallest(_KEYS, set(_checksums(run)))
    keys = " ".join(f"{checksum:x}" for checksum in lowest)
    return {"stream": run.record.hashes.stream, "shards": _places(stream), "keys": keys}


def grades_tuning_samples(run: Run) -> bool | None:
    """None if the learner was not tuned, or its record does not say on what."""
    tuning, data = run.record.tuning, run.record.data
    if tuning and tuning.get("stream") == run.record.hashes.stream:
        return True
    if not (tuning and tuning.get("shards") and data):
        return None
    # Keys alone would not tell, since many data sets just number their samples.
    if not _overlap(tuning["shards"], _places(Stream.model_validate(data))):
        return False
    noted = set(tuning.get("keys", "").split())
    return not noted or any(f"{checksum:x}" in noted for checksum in _checksums(run))


def _checksums(run: Run) -> Iterator[int]:
    for part in run.parts("predictions", ["key"]):
        yield from (zlib.crc32(key.encode()) for key in part["key"].to_pylist())


def _places(stream: Stream) -> list[str]:
    """The folders, files and patterns that the stream's images come from. None is opened."""
    owners = dict.fromkeys(stream.lineage(name)[0] for name in stream.used_domains)
    patterns = (pattern for name in owners for pattern in stream.domains[name].shards or ())
    return list(
        dict.fromkeys(_place(Location(pattern), Location(stream.root)) for pattern in patterns)
    )


def _place(pattern: Location, root: Location) -> str:
    """Join them without the login or the query of a URL, which are secret and may change."""
    path = str(pattern)
    if not pattern.is_url:
        path = os.path.join(str(root), os.path.expanduser(path))
    if is_url(path):
        return path.removesuffix("/.").rstrip("/")
    # Bundled data are the same wherever the package is installed.
    return os.path.realpath(path).replace(f"{bundled.DATA.resolve()}/", bundled.DATA_PREFIX, 1)


def _overlap(ours: Iterable[str], theirs: Iterable[str]) -> bool:
    def expanded(places: Iterable[str]) -> set[str]:
        return {name for place in places for name in braceexpand(place, escape=False)}

    def covered(names: set[str], others: set[str]) -> bool:
        reach = others | {os.path.dirname(name) for name in others if name.endswith(".tar")}
        globs = [name for name in names if set(name) & set("*?[")]
        return bool(names & reach) or any(fnmatchcase(b, a) for a, b in product(globs, reach))

    ours, theirs = expanded(ours), expanded(theirs)
    return covered(ours, theirs) or covered(theirs, ours)


_SCORED = {"before": "scored before", "after": "scored after", "frozen": "frozen second pass"}
_FEW_SAMPLES = 0.05
_FEW_STEPS = 0.25


def marks_of(run: Run) -> list[str]:
    settings = run.record.settings
    epochs, budget = settings.epochs, settings.budget
    # Without its Fisher term, which needs source images, EATA is what its paper calls ETA.
    fisher = settings.source_data and settings.options.get("fisher_weight") != 0
    marks = {
        f"offline, {epochs} epoch{'s' * (epochs > 1)}": epochs,
        _SCORED[settings.score]: not epochs,
        f"batch {settings.batch_size}": settings.batch_size,
        f"learns every {settings.gather} samples": settings.gather,
        "batches cross segments": settings.full_batches,
        "reset at segments": settings.reset == "segment",
        f"reset every {settings.reset_every}": settings.reset_every,
        f"ran as {'EATA' if fisher else 'ETA'}": settings.method == "eata",
        "uses source data": settings.source_data,
        f"budget {budget:g}" if isinstance(budget, float) else "measured budget": budget,
        "guarded": settings.guard,
        settings.precision: settings.precision != "fp32",
        "tuned on graded samples": grades_tuning_samples(run),
        "hardly learnt": hardly_learnt(run),
        run.record.version_mark or "": run.record.version_mark,
    }
    return [
        *(mark for mark, applies in marks.items() if applies),
        *run.record.notes,
    ]


def hardly_learnt(run: Run) -> bool:
    """Tell whether a learner chose so few samples that its figures say little of its method.

    Neither share would do alone. Large batches teach much with few of their samples, and small
    batches often hold no sample that is chosen.
    """
    if len(shares := chosen_shares(run)):
        return bool(shares.mean() < _FEW_SAMPLES and np.mean(shares > 0) < _FEW_STEPS)
    # A budget withholds steps, and those are not the learner's choice.
    passes = 0 if run.record.settings.budget else run.record.cost.get("backward", 0)
    return 0 < passes < _FEW_SAMPLES


def chosen_shares(run: Run) -> Array:
    """Return the diagnostic `chosen_share` of each step that has it, or 0 for one undone."""
    steps = run.table("steps", ["step", "chosen_share", "recovered"])
    if "chosen_share" not in steps.column_names:
        return np.zeros(0)
    steps = steps.filter(pc.is_valid(steps["chosen_share"]))
    undone = steps["recovered"].to_numpy() > 0 if "recovered" in steps.column_names else False
    return np.where(undone, 0, steps["chosen_share"].to_numpy())
