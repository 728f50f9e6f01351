"""This module draws a stream's segments as shaded bands behind a plot, with their names above."""

from math import ceil, gcd
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from rich.cells import cell_len

from streamtta.results.plots.figures import Layout, escape_undrawable, shorten
from streamtta.store.folder import Run

_MAX_SHADED_BANDS = 400


class Band(NamedTuple):
    """A band is the range of positions that one segment covers."""

    start: int
    stop: int
    name: str

    @property
    def middle(self) -> float:
        return (self.start + self.stop) / 2


def segment_bands(runs: list[Run]) -> list[Band]:
    """Return the longest run's bands. A band whose name varies by seed is numbered instead."""
    by_seed: dict[int, list[Band]] = {}
    for run in sorted(runs, key=lambda run: not run.finished):
        seed = run.record.seed
        # Finished runs of one seed have the same bands, so only the first of them is read.
        if seed not in by_seed or not run.finished:
            by_seed[seed] = max(by_seed.get(seed, []), _read_bands(run), key=_total_length)
    longest = list(max(by_seed.values(), key=_total_length))
    for bands in by_seed.values():
        for number, band in enumerate(bands[: len(longest)]):
            if band.name != longest[number].name:
                longest[number] = longest[number]._replace(name=f"segment {number}")
    return longest


def draw_bands(bands: list[Band], axes: Axes, layout: Layout) -> None:
    """Fit the x axis to the stream, and shade every second band."""
    axes.set_xlim(0, _total_length(bands))
    axes.xaxis.set_major_locator(
        MaxNLocator(4 if layout.is_narrow else 6, integer=True, steps=[1, 2, 2.5, 5, 10])
    )
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if len(bands) <= _MAX_SHADED_BANDS:
        for band in bands[1::2]:
            axes.axvspan(band.start, band.stop, color="0.945", linewidth=0, zorder=0)


def label_bands(bands: list[Band], axes: Axes, layout: Layout) -> None:
    """Write the bands' names above the axes. They are slanted if any is wider than its band."""
    characters, total = layout.characters(0.75), _total_length(bands)
    labelled = _bands_to_label(bands, limit=characters // 4)
    all_fit = all(
        cell_len(escape_undrawable(band.name)) <= characters * (band.stop - band.start) / total
        for band in bands
    )
    name_width, font_size = characters, layout.font_size
    slant: dict[str, Any] = {}
    if not all_fit:
        name_width, font_size = min(characters // 2, 30), min(font_size, 7.5)
        slant = {"rotation": 45, "ha": "left", "rotation_mode": "anchor"}
    # Matplotlib's default `functions` are lambdas, with which the figure could not be pickled.
    top = axes.secondary_xaxis("top", functions=(np.asarray, np.asarray))
    top.spines["top"].set_visible(False)
    top.tick_params(length=0 if len(labelled) == len(bands) else 3, labelsize=font_size)
    names = [shorten(band.name, name_width) for band in labelled]
    top.set_xticks([band.middle for band in labelled], names, **slant)


def _bands_to_label(bands: list[Band], limit: int) -> list[Band]:
    """Choose at most `limit` bands, far enough apart for their names not to overlap."""
    stride = ceil(len(bands) / limit)
    # If the stride shared a factor with the number of names, some names would never be shown.
    while gcd(stride, len({band.name for band in bands})) > 1:
        stride += 1
    min_distance = _total_length(bands) / (1.5 * limit)
    labelled: list[Band] = []
    for band in bands[::stride]:
        if not labelled or band.middle - labelled[-1].middle > min_distance:
            labelled.append(band)
    return labelled


def _read_bands(run: Run) -> list[Band]:
    steps = run.table("steps", ["segment", "segment_name", "position", "samples", "skipped"])
    if run.record.settings.full_batches:
        # Batches cross segments here, and a step records only the segment that it starts in.
        names = {row["segment"]: row["segment_name"] for row in steps.to_pylist()}
        return _read_bands_from_predictions(run, names)
    stops = pc.add(steps["position"], pc.add(steps["samples"], steps["skipped"]))
    spans = (
        steps.append_column("stop", stops)
        .group_by(["segment", "segment_name"], use_threads=False)
        .aggregate([("position", "min"), ("stop", "max")])
        .sort_by("segment")
    )
    return [
        Band(row["position_min"], row["stop_max"], row["segment_name"]) for row in spans.to_pylist()
    ]


def _read_bands_from_predictions(run: Run, names: dict[int, str]) -> list[Band]:
    spans = (
        run.table("predictions", ["segment", "position", "domain"])
        .group_by("segment", use_threads=False)
        .aggregate([("position", "min"), ("position", "max"), ("domain", "first")])
        .sort_by("segment")
    )
    bands = []
    for row in spans.to_pylist():
        name = names.get(row["segment"], row["domain_first"])
        bands.append(Band(row["position_min"], row["position_max"] + 1, name))
    return bands


def _total_length(bands: list[Band]) -> int:
    return bands[-1].stop if bands else 0
