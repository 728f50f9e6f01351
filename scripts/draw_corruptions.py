"""Remake docs/images/corruptions.png, from one of the bundled images."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from streamtta.bundled import DATA
from streamtta.shards.samples import Samples
from streamtta.vision.corruptions import ALL_CORRUPTIONS, Corruption, corrupt
from streamtta.vision.decode import decode

ROWS = (28, 1), (28, 3), (28, 5), (224, 5)


def main() -> None:
    samples = Samples(["fashion-mnist"], str(DATA))
    image = decode(samples.read(samples.count_up_to(2) - 1).image)
    figure = Figure(figsize=(15, 3.8), layout="constrained")
    grid = figure.subplots(len(ROWS), len(ALL_CORRUPTIONS), subplot_kw={"xticks": [], "yticks": []})
    for row, (side, severity) in zip(grid, ROWS, strict=True):
        row[0].set_ylabel(f"{severity}, {side} px", fontsize=9)
        pixels = np.asarray(image.resize((side, side)))
        for axes, kind in zip(row, ALL_CORRUPTIONS, strict=True):
            axes.imshow(corrupt(pixels, [Corruption(kind, severity)], np.random.default_rng(0)))
    for axes, kind in zip(grid[0], ALL_CORRUPTIONS, strict=True):
        axes.set_title(kind.replace("_", "\n"), fontsize=9)
    figure.savefig(Path(__file__).parents[1] / "docs/images/corruptions.png", dpi=100)


if __name__ == "__main__":
    main()
