"""This module asks of many shards at once which are there, and whether they have changed."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import closing

from streamtta.ahead import map_ahead
from streamtta.errors import InputError
from streamtta.shards.locate import TO_PLAY_A_PART, check_against_declared
from streamtta.shards.remote import UNVERSIONED
from streamtta.shards.shard import Shard
from streamtta.shards.transport import MissingError, RefusedError

log = logging.getLogger(__name__)

LONGEST_GAP = 100
"""A server is asked for this many shards after the last one, to tell the end from a gap."""
_REQUESTS_AT_ONCE = 8
_ASSUMED_BYTES = 100_000_000


def until_end(candidates: Sequence[Shard]) -> list[Shard]:
    """Return the shards of an open range, and stop unless it is clear that they are all."""
    is_remote, folder = candidates[0].is_remote, candidates[0].location.folder
    found, absences = list[Shard](), list[MissingError]()
    with closing(map_ahead(Shard.absence, candidates, _REQUESTS_AT_ONCE * is_remote)) as answers:
        for shard, absence in zip(candidates, answers, strict=True):
            if absence:
                absences.append(absence)
            elif absences:
                raise InputError(f"{absences[0]}, though {shard.name} is there. {TO_PLAY_A_PART}")
            else:
                found.append(shard)
            if is_remote and len(absences) > LONGEST_GAP:
                break
    if not found:
        raise absences[0]

    names, wanted = [shard.name for shard in found], {shard.name for shard in candidates}
    is_declared = check_against_declared(folder, names, wanted.__contains__)
    refusal = next((each for each in absences if isinstance(each, RefusedError)), None)
    if refusal and not is_declared:
        raise InputError(
            f"{refusal}. So the range may end at {names[-1]}, or go on with shards that you may "
            "not read. Get access to those, or close the range at its last number"
        )
    log.info(f"the range in {folder} ends at {names[-1]}, after {len(names):,} shards")
    return found


def content_marks(shards: Sequence[Shard], budget: float) -> dict[str, str]:
    """Return digests that change with remote shards' content. Fetch `budget` bytes at most."""
    stamps = list(map_ahead(Shard.stamp, shards, _REQUESTS_AT_ONCE))
    sizes, etags, dates = zip(*stamps, strict=True)
    versioned = [not (etag or "").startswith(UNVERSIONED) for etag in etags]
    marks = {}
    for number, shard in enumerate(shards):
        # Another query may select other bytes of the same size and date, so those are read.
        stamp_suffices = versioned[number] and not shard.location.query
        budget -= sizes[number] or _ASSUMED_BYTES
        if budget < 0 or (number > 0 and stamp_suffices):
            break
        marks[f"samples of shard {number}"] = _digest(shard.index[["sum", "label"]].tolist())

    told = {"sizes": sizes}
    if len(marks) < len(shards):
        told |= {"ETags": etags} if all(etags) and all(versioned) else {"dates": dates}
    return marks | {kind: _digest(values) for kind, values in told.items() if all(values)}


def _digest(values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
