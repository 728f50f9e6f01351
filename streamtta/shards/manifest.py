"""What `pack` records beside a domain's shards."""

import json
from dataclasses import dataclass
from pathlib import Path

from streamtta.errors import InputError
from streamtta.files import check_format

FORMAT = 1
NAME = "streamtta.json"


@dataclass(frozen=True)
class Manifest:
    classes: tuple[str, ...] | None
    shards: dict[str, int]
    """The number of samples in each file."""

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, "classes": self.classes, "shards": self.shards}
        (folder / NAME).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def parse_manifest(data: bytes, where: object) -> Manifest:
    try:
        content = json.loads(data)
        check_format(where, content["format"], FORMAT)
        classes = content["classes"] and tuple(map(str, content["classes"]))
        shards = {Path(name).name: int(count) for name, count in content["shards"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{where} is damaged; pack the domain again") from None
    return Manifest(classes, shards)
