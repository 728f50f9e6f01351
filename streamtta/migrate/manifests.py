"""This module upgrades the content of `streamtta.json`, the manifest beside packed shards."""

from typing import Any


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest in today's format. Each format added keys to the one before it."""
    if manifest["format"] not in (1, 2, 3):
        return manifest
    absent: dict[str, Any] = {"unlabelled": {}, "pixel_range": None, "log": False, "settled": None}
    return absent | manifest | {"format": 4}
