"""This module upgrades the record of a draw, `draw-<name>.parquet`."""

import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

StoredRuns = Callable[[], list[tuple[Path, np.ndarray, str]]]
"""It gives the folder, the predictions and today's signature of each finished run."""


def upgrade_draw(about: dict[str, Any], runs: StoredRuns) -> dict[str, Any]:
    """Return a draw's metadata in today's format."""
    if about["format"] == 1:
        renamed = {
            old: new
            for folder, predictions, new in runs()
            for old in _format_1_signatures(folder, predictions)
        }
        about = about | {"format": 2, "runs": [renamed.get(old, old) for old in about["runs"]]}
    return about


def _format_1_signatures(folder: Path, predictions: np.ndarray) -> Iterator[str]:
    """Format 1 digested the stream and the model as `run.json` described them then."""
    record = json.loads((folder / "run.json").read_bytes())
    model = record["settings"]["model"]
    # The record may have gained this key since, if it was upgraded and written again.
    for described in model, {key: model[key] for key in model if key != "truncate_crop"}:
        task = json.dumps([record["hashes"]["stream"], record["hashes"]["weights"], described])
        digest = hashlib.sha256(task.encode() + predictions.astype("<i4").tobytes())
        yield f"{record['learner']}, seed {record['seed']}, {digest.hexdigest()[:16]}"
