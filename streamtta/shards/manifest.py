"""The manifest, in which `pack` records what a domain's shards hold."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from streamtta.errors import InputError
from streamtta.files import atomic_write, check_format
from streamtta.migrate.small_formats import upgrade_manifest
from streamtta.vision.decode import PixelRange

FORMAT = 4
NAME = "streamtta.json"


@dataclass(frozen=True)
class Manifest:
    classes: tuple[str, ...] | None
    shards: dict[str, int]
    """The number of samples in each file."""
    unlabelled: dict[str, int] = field(default_factory=dict)
    """The number that were meant to have no label, in each file that has some."""
    pixel_range: PixelRange | None = None
    is_log: bool = False
    """Whether a table of the samples' columns lies beside the shards."""
    settled: bool | None = None
    """Whether the user or the source fixed how the classes are numbered, if `pack` said so."""

    def write(self, folder: Path) -> None:
        content = {
            "format": FORMAT,
            "classes": self.classes,
            "settled": self.settled,
            "shards": self.shards,
            "unlabelled": self.unlabelled,
            "pixel_range": self.pixel_range,
            "log": self.is_log,
        }
        with atomic_write(folder / NAME) as file:
            file.write(json.dumps(content, indent=1).encode() + b"\n")


def parse_manifest(data: bytes, where: object) -> Manifest:
    try:
        content = upgrade_manifest(json.loads(data))
        check_format(where, content["format"], FORMAT)
        ends = content["pixel_range"]
        return Manifest(
            classes=content["classes"] and tuple(map(str, content["classes"])),
            shards={Path(name).name: int(count) for name, count in content["shards"].items()},
            unlabelled={name: int(count) for name, count in content["unlabelled"].items()},
            pixel_range=ends and (float(ends[0]), float(ends[1])),
            is_log=bool(content["log"]),
            settled=content["settled"],
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{where} is damaged; pack the domain again") from None
