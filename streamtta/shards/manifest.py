"""A manifest is the file in which `pack` records what a domain's shards hold."""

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
    """This gives the number of samples in each shard, by file name."""
    unlabelled: dict[str, int] = field(default_factory=dict)
    """This gives the number of samples packed without a label, for each shard that has some."""
    pixel_range: PixelRange | None = None
    is_log: bool = False
    """This is true if a table of the samples' columns lies beside the shards."""
    has_fixed_numbering: bool | None = None
    """This is true if the user or the source fixed the class numbers. None means not recorded."""

    def write(self, folder: Path) -> None:
        content = {
            "format": FORMAT,
            "classes": self.classes,
            "settled": self.has_fixed_numbering,
            "shards": self.shards,
            "unlabelled": self.unlabelled,
            "pixel_range": self.pixel_range,
            "log": self.is_log,
        }
        with atomic_write(folder / NAME) as file:
            file.write(json.dumps(content, indent=1).encode() + b"\n")


def parse_manifest(data: bytes, where: object) -> Manifest:
    """Read a manifest of any known format. `where` is for messages."""
    try:
        content = upgrade_manifest(json.loads(data))
        check_format(where, content["format"], FORMAT)
        pixel_range = content["pixel_range"]
        return Manifest(
            classes=content["classes"] and tuple(map(str, content["classes"])),
            shards={Path(name).name: int(count) for name, count in content["shards"].items()},
            unlabelled={name: int(count) for name, count in content["unlabelled"].items()},
            pixel_range=pixel_range and (float(pixel_range[0]), float(pixel_range[1])),
            is_log=bool(content["log"]),
            has_fixed_numbering=content["settled"],
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{where} is damaged; pack the domain again") from None
