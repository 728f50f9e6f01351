"""This module upgrades the record of a draw, `draw-<name>.parquet`."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

StoredRuns = Callable[[], list[tuple[Path, np.ndarray, str]]]
"""It gives the folder, the predictions and today's signature of each finished run."""


def upgrade_draw(about: dict[str, Any], runs: StoredRuns) -> dict[str, Any]:
    """Return a draw's metadata in today's format."""
    if about["format"] == 1:
        renamed = {_format_1_signature(folder, guesses): new for folder, guesses, new in runs()}
        about = about | {"format": 2, "runs": [renamed.get(old, old) for old in about["runs"]]}
    return about


def _format_1_signature(folder: Path, predictions: np.ndarray) -> str:
    """Format 1 digested the stream and the model as `run.json` describes them."""
    record = json.loads((folder / "run.json").read_bytes())
    task = [record["hashes"]["stream"], record["hashes"]["weights"], record["settings"]["model"]]
    digest = hashlib.sha256(json.dumps(task).encode() + predictions.astype("<i4").tobytes())
    return f"{record['learner']}, seed {record['seed']}, {digest.hexdigest()[:16]}"
