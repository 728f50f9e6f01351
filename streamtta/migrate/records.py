"""This module upgrades the content of `run.json`, and says which behaviour a released run had."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamtta.migrate.methods import _built_in as built_in_method
from streamtta.migrate.methods import released_defaults, released_options, released_version

ENGINE = "engine"
ENGINE_VERSION = 2
"""This is the version of all that is not a method: reading data and models, and grading."""


def upgrade_record(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the record of the run in `folder` in today's format."""
    if record["format"] == 1:
        record = _from_format_1(record, folder)
    return record


def _from_format_1(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    settings, method = record["settings"], record["settings"]["method"]
    behaviour = {
        ENGINE: 1 if _may_have_met_engine_fault(record) else 2,
        built_in_method(method, settings["options"]): released_version(record),
    }
    rows = record.get("rows", {})
    if record["status"] == "finished" and not rows:
        rows = _rows_implied_by_steps(settings, folder)
    return record | {
        "format": 2,
        "settings": settings
        | {
            "options": released_options(record),
            "source_data": settings["source_data"] or None,
            "record": settings.get("record") or (),
            "full_batches": bool(settings.get("full_batches")),
        },
        "defaults": released_defaults(record),
        "behaviour": behaviour,
        "rows": rows,
        # Without an order, even a log was shuffled.
        "data": {"order": "shuffled"} | record["data"] if record.get("data") else {},
    }


def _may_have_met_engine_fault(record: dict[str, Any]) -> bool:
    """Return whether version 2 of the engine could give this run other results than it has."""
    return _may_have_studied_graded_images(record)


def _may_have_studied_graded_images(record: dict[str, Any]) -> bool:
    settings = record["settings"]
    if not settings["source_data"]:
        return False
    # Release 8e4625a noted an overlap with the stream but not with probes. d952483 noted neither.
    notes = record.get("notes")
    noted = notes is None or any(note.startswith("source data are graded") for note in notes)
    return noted or settings["source_data"]["domain"] in (settings["probes"] or {}).get(
        "domains", ()
    )


def _rows_implied_by_steps(settings: dict[str, Any], folder: Path) -> dict[str, int]:
    """Release d952483 did not count a run's rows, but its steps tell how many there should be."""
    try:
        steps = pq.read_table(folder / "steps", columns=["step", "samples"])
    except (pa.ArrowInvalid, OSError):  # the run is then found to be damaged
        return {"steps": 1}
    passes = settings["epochs"] + 1 if settings["epochs"] else 1 + (settings["score"] == "frozen")
    return {
        "steps": (pc.max(steps["step"]).as_py() or 0) + 1,
        "predictions": (pc.sum(steps["samples"]).as_py() or 0) // passes,
    }
