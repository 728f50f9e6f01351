"""This benchmark times packing and opening a long log, in CPU time as the machine may be busy."""

import logging
import time
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
from PIL import Image

import streamtta
from benchmarks.common import peak_gb

SIZES = 100_000, 1_000_000
_IMAGES = 1000
"""Each folder of the log links to the same images, so that a million files need not be written."""


def pack(rows: int) -> str:
    log, pack = _write_log(Path(f"log-{rows}"), rows), streamtta.pack
    logging.disable(logging.WARNING)
    import webdataset  # noqa: F401  (This keeps the import out of the measurement.)

    gb_before, began = peak_gb(), time.process_time()
    pack(log, f"shards-{rows}")
    return f"a log of {rows:,} rows packs in {_cost(began, gb_before)}"


def start(rows: int) -> str:
    """Time the wait for the first batch twice. The first wait includes indexing the shards."""
    scenario, batches = {"stream": f"shards-{rows}/stream.yaml"}, streamtta.batches
    gb_before, began = peak_gb(), time.process_time()
    next(batches(scenario))
    first, began = _cost(began, gb_before), time.process_time()
    next(batches(scenario))
    return f"starts in {first}, and again in {time.process_time() - began:.1f} s"


def _cost(began: float, gb_before: float) -> str:
    return f"{time.process_time() - began:.1f} s and {peak_gb() - gb_before:.2f} GB"


def _write_log(folder: Path, rows: int) -> Path:
    """Write a shuffled log of 8 px images from four cameras, with a label on one in a hundred."""
    rng = np.random.default_rng(0)
    (folder / "0").mkdir(parents=True)
    for number in range(_IMAGES):
        pixels = rng.integers(256, size=(8, 8, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"0/{number}.png")
    for link in range(1, rows // _IMAGES):
        (folder / str(link)).symlink_to("0")
    with (folder / "log.csv").open("w", encoding="utf-8") as file:
        file.write("path,label,time,camera\n")
        for row, seconds in enumerate(rng.permutation(rows)):
            label = "" if row % 100 else row // 100 % 10
            moment = datetime(2024, 3, 1) + timedelta(seconds=int(seconds))
            file.write(f"{row // _IMAGES}/{row % _IMAGES}.png,{label},{moment},camera {row % 4}\n")
    return folder / "log.csv"
