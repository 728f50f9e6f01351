"""A picture of a stream: sample images, and domain and class against position."""

import numpy as np
from matplotlib.figure import Figure

from streamtta.errors import InputError
from streamtta.results.plots.bands import Band, draw_bands, label_bands
from streamtta.results.plots.figures import COLOURS, SCREEN_WIDTH, apply_style, shortened
from streamtta.results.plots.panels import Sheet
from streamtta.shards.index import NO_LABEL
from streamtta.stream import plan
from streamtta.stream.data import StreamData
from streamtta.stream.loader import Loader

_IMAGES = 16
_DOTS = 6000
_MAX_NAMED = 20


def draw_timeline(data: StreamData, loader: Loader, seed: int) -> Figure:
    if (total := data.size) is None or any(samples.is_remote for samples in data.packed.values()):
        raise InputError("drawing a stream reads all its labels, so its shards must be local")
    dotted = np.unique(np.linspace(0, total - 1, _DOTS).astype(int))
    pictured = ((np.arange(_IMAGES) + 0.5) * total / _IMAGES).astype(int)
    bands, picks, images = [], [], []
    for segment in plan.segments(data, seed):
        start, stop = segment.start, segment.start + segment.size
        bands.append(Band(start, stop, segment.entry.name))
        if len(rows := dotted[(dotted >= start) & (dotted < stop)] - start):
            picks += segment.picks(rows)
        if len(rows := pictured[(pictured >= start) & (pictured < stop)] - start):
            images += list(loader.load(segment, segment.picks(rows)).images)

    shown = [data.domain_of(pick.domain, pick.number, pick.nearest) for pick in picks]
    domains = list(dict.fromkeys(shown))
    levels = np.array(list(map(domains.index, shown)))
    labels = np.array([data.samples[pick.domain].labels[pick.number] for pick in picks])
    sheet = Sheet(SCREEN_WIDTH)
    figure = Figure(figsize=(sheet.width, 5.6), layout="constrained")
    above, middle, below = figure.subplots(3, height_ratios=[0.55, 2, 2])
    above.imshow(np.concatenate(images, axis=1), extent=(0, total, 0, 1), aspect="auto")
    above.set(xticks=[], yticks=[])
    colours = np.array(COLOURS)[levels % len(COLOURS)]
    # Spreading the dots out shows how dense they are.
    spread = np.random.default_rng(0).uniform(-0.3, 0.3, len(picks))
    classes = list(data.class_names or ())
    if classes and (unlabelled := labels == NO_LABEL).any():
        labels[unlabelled] = len(classes)
        classes.append("no label")
    for axes, values, names in (middle, levels, domains), (below, labels, classes):
        axes.scatter(dotted, values + spread, s=2, c=colours, linewidths=0, rasterized=True)
        if names and len(names) <= _MAX_NAMED:
            axes.set_yticks(range(len(names)), [shortened(name, 24) for name in names])
        axes.invert_yaxis()
        draw_bands(bands, axes, sheet)
    label_bands(bands, above, sheet)
    middle.set(ylabel="domain", xticklabels=[])
    below.set(ylabel="class", xlabel="samples")
    for axes in figure.axes:
        apply_style(axes, sheet.font_size)
    return figure
