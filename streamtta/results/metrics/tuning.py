"""Whether a run is graded on the samples that its learner was tuned on."""

import heapq
import os
import zlib
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import product
from typing import Any

from braceexpand import braceexpand

from streamtta import bundled
from streamtta.results.store.runs import Run
from streamtta.shards.urls import Location, is_url
from streamtta.stream.definition import Stream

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
