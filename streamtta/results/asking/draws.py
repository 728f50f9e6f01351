"""A draw is the order in which to ask about a folder's images. This module makes and stores it."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamtta.errors import InputError
from streamtta.files import check_format
from streamtta.migrate.small_formats import upgrade_draw
from streamtta.results.metrics.comparison import ALPHA
from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.intervals import Gain, Spread
from streamtta.results.metrics.series import Array, numbers_in, unknown_in
from streamtta.store.folder import Run, find_runs
from streamtta.store.tables import open_table, write_table

# MERGED sampling.py: Drawing images without replacement, and estimating a gain from those that  ...
#
# Each image has an exponential clock that runs as fast as its weight, and images are asked about in
# the order in which their clocks ring. This is the bottom-k sampling of Cohen and Kaplan.
# docs/labels.md explains it, and scripts/simulate_asking.py measures its coverage.


_UNSEEN = 3
"""So many more disagreements count as noise, or a handful would look like certainty."""
_POWER = 0.8


def weights_for(stakes: list[Array]) -> Array:
    """`stakes` has for each learner how often it departs from the source on each image.

    These weights give the least sum of the learners' variances, each taken relative to how often
    it disagrees. So a learner that seldom disagrees is not crowded out.
    """
    return np.sqrt(
        sum((own**2 / own.sum() for own in stakes if own.any()), np.zeros(len(stakes[0])))
    )


def in_random_order(weights: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """The images that have any weight, in the order in which to ask, and their clocks."""
    images = np.flatnonzero(weights)
    clocks = rng.exponential(size=len(images)) / weights[images]
    order = clocks.argsort()
    return images[order], clocks[order]


def chances_of(weights: Array, clocks: Array, answered: Array) -> Array:
    """Each image's chance of landing on an answered row, given the clocks of all the others.

    It is exact for any set of rows, so a file may stop short, have gaps, or span several rounds.
    """
    rows, padded = np.arange(len(clocks)), np.concatenate([[0], clocks, [np.inf]])

    def lands_from(row: int) -> Array:
        """To land there or later, it must ring after `row` of the others."""
        return np.asarray(np.exp(-weights * padded[row + (row > rows)]))

    edges = np.flatnonzero(np.diff(answered, prepend=False, append=False)).reshape(-1, 2)
    chances = np.zeros(len(clocks))
    for start, stop in edges:
        chances += lands_from(start) - lands_from(stop)
    return chances.clip(min=1e-100)


@dataclass(frozen=True)
class Estimate:
    """Each array has an entry for each image on which two learners disagree."""

    saved: Array
    """The share of the stream's errors that the learner saves there. 0 without an answer."""
    stakes: Array
    """The most that it could save or lose there."""
    skipped: Array
    """This is the stake of an image that was reached and got no label, and 0 for the others."""
    chances: Array
    answers: int
    rounds: int

    @property
    def gain(self) -> Gain:
        """Horvitz and Thompson's estimate, which is unbiased."""
        # Whoever asks again until a verdict is clear has several chances of a wrong one.
        variance = self._variance * (_quantile(self.rounds) / _quantile(1)) ** 2
        # People skip hard images, so a skipped one may be a gain or a loss of its whole stake.
        value, slack = (float(np.sum(each / self.chances)) for each in (self.saved, self.skipped))
        return Gain(value, (Spread(variance, self.answers),), (), slack)

    def labels_wanted(self, left: int) -> int | None:
        """For one more round to be clear, if the gain is as estimated. None if all may not do."""
        gain, quantile = abs(self.gain.value) - self.gain.slack, _quantile(self.rounds + 1)
        if not left or gain <= 0:
            return None
        floor = float(np.sum(self.saved**2 / self.chances) + _UNSEEN * np.mean(self.stakes**2))
        if (gain / quantile) ** 2 <= floor:
            return None
        wanted = (gain / (quantile + NormalDist().inv_cdf(_POWER))) ** 2
        # The draw's part of the variance goes as 1 / labels, and is gone once all are labelled.
        share = max(wanted - floor, 0) / max(self._variance - floor, 1e-300)
        every = self.answers + left
        labels = 1 / (1 / every + share * (1 / self.answers - 1 / every))
        return min(max(ceil(labels) - self.answers, 1), left)

    @property
    def _variance(self) -> float:
        """Of the draw, and of the stream's own samples, which is what all labels would leave."""
        if not len(self.stakes):
            return 0
        # An image that is all but sure to come before the answered rows must not swamp the rest.
        chances = np.maximum(self.chances, self.chances.mean() / 10)
        usual = np.sum(self.stakes**2 / chances) / chances.sum()
        return float(np.sum(((self.saved + self.skipped) / self.chances) ** 2) + _UNSEEN * usual)


def _quantile(rounds: int) -> float:
    return NormalDist().inv_cdf(1 - ALPHA / rounds / 2)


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
