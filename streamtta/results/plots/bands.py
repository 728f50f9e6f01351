"""A stream's segments, as labelled bands behind a plot."""

import math
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from rich.cells import cell_len

from streamtta.results.plots.figures import legible, shortened
from streamtta.results.plots.panels import Sheet
from streamtta.store.folder import Run

_MAX_SHADED = 400


class Band(NamedTuple):
    start: int
    stop: int
    name: str


def bands_of(runs: list[Run]) -> list[Band]:
    """Those of the longest run. Where seeds shuffled the domains, a band has only its number."""
    by_seed: dict[int, list[Band]] = {}
    for run in sorted(runs, key=lambda run: not run.finished):
        if run.record.seed not in by_seed or not run.finished:
            by_seed[run.record.seed] = max(by_seed.get(run.record.seed, []), _bands(run), key=_end)
    longest = max(by_seed.values(), key=_end)
    varies = {
        number
        for bands in by_seed.values()
        for number, (band, usual) in enumerate(zip(bands, longest, strict=False))
        if band.name != usual.name
    }
    return [b._replace(name=f"segment {n}") if n in varies else b for n, b in enumerate(longest)]


def draw_bands(bands: list[Band], axes: Axes, sheet: Sheet) -> None:
    axes.set_xlim(0, _end(bands))
    axes.xaxis.set_major_locator(
        MaxNLocator(4 if sheet.is_narrow else 6, integer=True, steps=[1, 2, 2.5, 5, 10])
    )
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for band in bands[1::2] if len(bands) <= _MAX_SHADED else ():
        axes.axvspan(band.start, band.stop, color="0.945", linewidth=0, zorder=0)


def label_bands(bands: list[Band], axes: Axes, sheet: Sheet) -> None:
    across = sheet.characters(0.75)
    total, most = _end(bands), across // 4
    stride = -(-len(bands) // most)
    while math.gcd(stride, len({band.name for band in bands})) > 1:
        stride += 1  # in step with a repeat, it would name the same few domains every time
    labelled: list[Band] = []
    for band in bands[::stride]:
        if not labelled or _middle(band) - _middle(labelled[-1]) > total / (1.5 * most):
            labelled.append(band)
    fits = all(cell_len(legible(b.name)) <= across * (b.stop - b.start) / total for b in bands)
    names = [shortened(band.name, across if fits else min(across // 2, 30)) for band in labelled]
    # The default functions are lambdas, which would keep the figure from being pickled.
    top = axes.secondary_xaxis("top", functions=(np.asarray, np.asarray))
    top.spines["top"].set_visible(False)
    size = sheet.font_size if fits else min(sheet.font_size, 7.5)
    top.tick_params(length=0 if len(labelled) == len(bands) else 3, labelsize=size)
    slant: dict[str, Any] = {"rotation": 45, "ha": "left", "rotation_mode": "anchor"}
    top.set_xticks(list(map(_middle, labelled)), names, **({} if fits else slant))


def _bands(run: Run) -> list[Band]:
    steps = run.table("steps", ["segment", "segment_name", "position", "samples", "skipped"])
    if run.record.settings.full_batches:
        return _bands_of_samples(
            run, {row["segment"]: row["segment_name"] for row in steps.to_pylist()}
        )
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


def _bands_of_samples(run: Run, names: dict[int, str]) -> list[Band]:
    """Where batches cross segments, a step tells only of the segment that it starts in."""
    spans = (
        run.table("predictions", ["segment", "position", "domain"])
        .group_by("segment", use_threads=False)
        .aggregate([("position", "min"), ("position", "max"), ("domain", "first")])
    )
    return [
        Band(
            row["position_min"],
            row["position_max"] + 1,
            names.get(row["segment"], row["domain_first"]),
        )
        for row in spans.sort_by("segment").to_pylist()
    ]


def _middle(band: Band) -> float:
    return (band.start + band.stop) / 2


def _end(bands: list[Band]) -> int:
    return bands[-1].stop if bands else 0
