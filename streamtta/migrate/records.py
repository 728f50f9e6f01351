"""This module upgrades the content of `run.json`."""

from pathlib import Path
from typing import Any


def upgrade_record(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the record of the run in `folder` in today's format."""
    if record["format"] == 1:
        record = _from_format_1(record, folder)
    return record


def _from_format_1(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    settings = record["settings"]
    settings = settings | {
        "source_data": settings["source_data"] or None,
        "record": settings.get("record") or (),
        "full_batches": bool(settings.get("full_batches")),
    }
    return record | {"format": 2, "settings": settings}
