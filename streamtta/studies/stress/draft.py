"""A derived stream while it is written: its domains, and the files that they need."""

import hashlib
import io
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from streamtta.files import atomic_folder, atomic_write
from streamtta.packing.items import Item
from streamtta.packing.writer import DomainWriter, readable
from streamtta.seeding import rng_for
from streamtta.shards import manifest
from streamtta.shards.index import NO_LABEL
from streamtta.shards.samples import Samples
from streamtta.stream.arrangement import Numbers
from streamtta.stream.definition import Stream
from streamtta.studies.stress.subjects import Subject, Tree

Junk = Literal["black", "noise"]


@dataclass(frozen=True, eq=False)
class Part:
    """One of the user's domains, or some of its samples."""

    domain: str
    samples: Samples
    numbers: Numbers | None = None
    """Those to keep, in the order to store them in. None keeps all."""
    severity: float | None = None
    """Replaces that of the last corruption."""
    uncorrupted: bool = False
    has_distinct_keys: bool = True
    """Whether a list of keys can choose among its samples."""

    def held(self, wanted: int) -> int:
        return (
            self.samples.reach(wanted) if self.numbers is None else min(wanted, len(self.numbers))
        )


class Draft:
    """`folder` takes lists of keys and junk frames. A file's name fixes what it holds."""

    def __init__(self, subject: Subject, folder: Path) -> None:
        self._stream: Stream = subject.scenario.stream
        self._size, self._folder = subject.experiment.loader.size, folder
        self._domains: dict[str, Tree] = {}
        if source_data := subject.scenario.source_data:
            self.keep(source_data.domain)

    def finished(self, sequence: list[Tree]) -> Tree:
        own = self._stream.model_dump(mode="json", include={"root", "unknown"}, exclude_none=True)
        # A segment that names no order is shuffled, though a log would play in its own.
        return own | {"order": "shuffled", "domains": self._domains, "sequence": sequence}

    def keep(self, name: str) -> str:
        """One of the user's domains, as it is."""
        self._domains |= {made: self._written(made) for made in self._stream.lineage(name)}
        return name

    def add(self, part: Part) -> str:
        """Returns the name of a domain that plays the part."""
        if part.numbers is None and part.severity is None and not part.uncorrupted:
            return self.keep(part.domain)
        lineage = self._stream.lineage(part.domain)[: 1 if part.uncorrupted else None]
        copies = {made: self._written(made) for made in lineage}
        if part.numbers is not None:
            copies[lineage[0]]["keys"] = self._listed(part.samples.keys[part.numbers].tolist())
        for key in ("corrupt", "severity", "scale") if part.uncorrupted else ():
            copies[lineage[0]].pop(key, None)
        if part.severity is not None:
            last = [made for made in lineage if "corrupt" in copies[made]][-1]
            earlier = [each.severity for each in self._stream.domains[last].corruptions[:-1]]
            copies[last]["severity"] = [*earlier, part.severity]
        name = ""
        for made, copy in copies.items():
            base, name = name, self._new_name(made)
            self._domains[name] = copy | ({"base": base} if base else {})
        return name

    def junk(self, kind: Junk, frames: int) -> str:
        """A domain without labels, so that its frames are learnt from and not graded."""
        height, width = self._size
        folder = self._folder / f"{kind}-{frames}-of-{width}x{height}"
        if not (folder / manifest.NAME).exists():
            shutil.rmtree(folder, ignore_errors=True)  # without its manifest, it is incomplete
            items = (
                Item((), f"{kind}-{n}", NO_LABEL, partial(self._frame, kind, n), kind)
                for n in range(frames)
            )
            with atomic_folder(folder) as staged:
                DomainWriter(None, None, frames).write(staged, readable(items, []))
        self._domains[name := self._new_name(kind)] = {"shards": str(folder), "unlabelled": True}
        return name

    def _frame(self, kind: Junk, number: int) -> bytes:
        levels = 1 if kind == "black" else 256
        pixels = rng_for("junk", number).integers(levels, size=(*self._size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def _listed(self, keys: list[bytes]) -> str:
        content = b"\n".join([*keys, b""])
        path = self._folder / f"keys-{hashlib.sha256(content).hexdigest()[:16]}.txt"
        if not path.exists():
            with atomic_write(path) as file:
                file.write(content)
        return str(path)

    def _written(self, name: str) -> Tree:
        return self._stream.domains[name].model_dump(mode="json", exclude_unset=True)

    def _new_name(self, stem: str) -> str:
        taken = self._domains.keys() | self._stream.domains.keys()
        names = (f"{stem[:90]}-{number}" for number in range(1, len(taken) + 2))
        return next(name for name in names if name not in taken)
