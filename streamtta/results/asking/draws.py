"""A draw is the order in which to ask about a folder's images. This module makes and stores it."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamtta.errors import InputError
from streamtta.files import check_format
from streamtta.migrate.draws import upgrade_draw
from streamtta.results.asking.sampling import in_random_order, weights_for
from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.series import Array
from streamtta.results.metrics.unlabelled import numbers_in, unknown_in
from streamtta.results.store.runs import Run, find_runs
from streamtta.results.store.tables import open_table, write_table

FORMAT = 2

_LETTERS = list("bcdfghjkmnpqrstvwxz")
"""No spreadsheet takes a word of these for a number or a date."""


class Sample(NamedTuple):
    """This is a place in a run's stream that shows a drawn image."""

    run: Run
    position: int
    key: str
    path: str
    """It is empty unless the image comes from a log."""


@dataclass(frozen=True)
class Draw:
    name: str
    runs: list[str]
    """These are the signatures of the runs that it was made for."""
    columns: list[str]
    """Samples that agree in these columns are one image, which one label serves."""
    rounds: list[int]
    """This gives the number of images that had been asked about after each round."""
    order: pa.Table
    """It has the `image`, `weight` and `clock` of each image on which the runs disagree."""

    @property
    def asked(self) -> int:
        return self.rounds[-1] if self.rounds else 0

    def covers(self, run: Run) -> bool:
        return signature(run, self.columns) in self.runs

    def samples(self, numbers: Iterable[int], runs: Sequence[Run]) -> dict[int, Sample]:
        """Find the images at these places of the order, in runs that the draw covers."""
        found, wanted = {}, list(numbers)
        images = self.order["image"].take(pa.array(wanted, pa.int64()))
        # Runs with one seed meet the same samples. One that says where its data lay is preferred.
        by_seed = {run.record.seed: run for run in sorted(runs, key=lambda r: bool(r.record.data))}
        for run in by_seed.values():
            places = pc.index_in(images, images_of(run, self.columns).combine_chunks())
            rows = run.table("predictions", ["position", "key", "path"]).take(places).to_pylist()
            for number, row in zip(wanted, rows, strict=True):
                if number not in found and row["key"] is not None:
                    found[number] = Sample(run, row["position"], row["key"], row.get("path") or "")
        return dict(sorted(found.items()))

    def write(self, folder: Path) -> None:
        about = {
            "format": FORMAT,
            "runs": self.runs,
            "columns": self.columns,
            "rounds": self.rounds,
        }
        table = self.order.replace_schema_metadata({"streamtta": json.dumps(about)})
        write_table(draw_path(folder, self.name), table)


def draw_path(folder: Path, name: str) -> Path:
    return folder / f"draw-{name}.parquet"


def find_draws(folder: Path) -> list[Draw]:
    return [_read(path) for path in sorted(folder.glob("draw-*.parquet"))]


def signature(run: Run, columns: list[str]) -> str:
    """Digest a run's images and its predictions for them, which are all that a draw depends on."""
    images = images_of(run, columns).cast(pa.large_string()).combine_chunks()
    whole = pa.LargeListArray.from_arrays([0, len(images)], images)
    digest = hashlib.sha256(pc.binary_join(whole, pa.scalar("\n", images.type))[0].as_buffer())
    digest.update(numbers_in(run, "prediction").astype("<i4").tobytes())
    return f"{run.record.learner}, seed {run.record.seed}, {digest.hexdigest()[:16]}"


def images_of(run: Run, columns: list[str]) -> pa.ChunkedArray:
    """Return a text for each sample that stands for its image."""
    rows = run.table("predictions", list(dict.fromkeys([*columns, "position"])))
    texts = [
        rows[name].cast(pa.string()).fill_null("") for name in columns if name in rows.column_names
    ]
    return pc.binary_join_element_wise(*texts or [rows["position"].cast(pa.string())], "\t")


def make_draw(groups: list[Group], seed: int | None) -> Draw:
    """Draw from the images on which a run departs from the first run of its seed.

    Where any two runs disagree, one of them departs from the first. So any can be the baseline.
    """
    runs = [run for group in groups for run in group.runs]
    by_seed: dict[int, list[tuple[Group, Run]]] = defaultdict(list)
    for group in sorted(groups, key=lambda group: not group.is_source):
        for run in group.runs:
            by_seed[run.record.seed].append((group, run))
    columns = _image_columns(runs)
    streams = [images_of(own[0][1], columns) for own in by_seed.values()]
    images = pc.unique(pa.chunked_array([chunk for each in streams for chunk in each.chunks]))

    stakes = {group: np.zeros(len(images)) for group in groups}
    for stream, ((_, first), *others) in zip(streams, by_seed.values(), strict=True):
        codes, usual = pc.index_in(stream, images).to_numpy(), numbers_in(first, "prediction")
        gradable = ~unknown_in(first)
        for group, run in others:
            if len(own := numbers_in(run, "prediction")) == len(usual):
                stakes[group] += np.bincount(codes, (own != usual) & gradable, len(images))

    rng, weights = np.random.default_rng(seed), weights_for(list(stakes.values()))
    drawn, clocks = in_random_order(weights, rng)
    order = pa.table({"image": images.take(drawn), "weight": weights[drawn], "clock": clocks})
    signatures = [signature(run, columns) for run in runs]
    # With one seed, draws for other runs must still get other names.
    digest = hashlib.sha256("".join(signatures).encode() + rng.bytes(8)).digest()
    name = "".join(_LETTERS[byte % len(_LETTERS)] for byte in digest[:5])
    return Draw(name, signatures, columns, [], order)


def _image_columns(runs: list[Run]) -> list[str]:
    """Choose the columns that tell images apart. Where none are sure to, the position does."""
    schemas = [next(run.parts("predictions")).column_names for run in runs]
    held = set.intersection(*map(set, schemas))
    domains = [domain for run in runs for domain in run.record.data.get("domains", {}).values()]
    folders = [_shard_folder(domain) for domain in domains]
    has_paths = "path" in held and not any(
        run.table("predictions", ["path"])["path"].null_count for run in runs
    )
    # Two folders of shards may use the same paths, keys and names of shards.
    if None not in folders:
        if has_paths and len(set(filter(None, folders))) <= 1:
            return ["path"]
        if "shard" in held and not any(domain.get("domain_column") for domain in domains):
            return ["domain", "path"] if has_paths else ["domain", "shard", "key"]
    return ["path" if has_paths else "key", "position"]


def _shard_folder(domain: dict[str, list[str]]) -> str | None:
    """Return the one folder of a domain's shards, "" if it has no shards, or None for several."""
    folders = {re.sub(r"[^/]*\.tar$", "", each) or "." for each in domain.get("shards") or ()}
    if len(folders) > 1 or re.search(r"[*?{\[]", "".join(folders)):
        return None
    return "".join(folders)


def _read(path: Path) -> Draw:
    def stored_runs() -> list[tuple[Path, Array, str]]:
        return [
            (run.folder, numbers_in(run, "prediction"), signature(run, stored["columns"]))
            for run in find_runs(path.parent)
            if run.finished
        ]

    try:
        table = open_table(path).read()
        stored = json.loads(table.schema.metadata[b"streamtta"])
        about = upgrade_draw(stored, stored_runs)
        check_format(path, about.pop("format"), FORMAT)
        order = table.select(["image", "weight", "clock"])
        return Draw(path.stem.removeprefix("draw-"), order=order, **about)
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged; copy it again, or delete it and ask anew") from None
