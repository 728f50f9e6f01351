"""The page of images that goes with ASK.csv. It shows no prediction, which would sway answers."""

import base64
import io
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from streamtta.errors import InputError
from streamtta.files import atomic_write
from streamtta.results.asking.sheet import takes_numbers
from streamtta.results.store.images import Images
from streamtta.results.store.runs import Run
from streamtta.results.text import readable

log = logging.getLogger(__name__)


def write_page(table: Path, samples: Collection[dict[str, Any]], runs: dict[int, Run]) -> None:
    """Beside the `table`. `runs` has one for each seed."""
    try:
        pictures = _pictures(samples, runs)
    except InputError as error:  # the table's paths may be enough to find them
        log.warning(f"the page has no images: {error}")
        pictures = {}
    names = next(iter(runs.values())).record.class_names or ()
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        table=readable(table.name),
        samples=samples,
        pictures=pictures,
        names=names,
        numbered=takes_numbers(names),
    )
    with atomic_write(table.with_suffix(".html")) as file:
        file.write(page.encode())


def _pictures(samples: Collection[dict[str, Any]], runs: dict[int, Run]) -> dict[str, str]:
    pictures: dict[str, str] = {}
    for seed, run in runs.items():
        if own := sorted(
            (each["position"], each["id"]) for each in samples if each["seed"] == seed
        ):
            if not run.record.data:
                raise InputError("these runs do not say where their data lay; run one with --redo")
            images = Images(run).at([position for position, _ in own])
            pictures |= {name: _jpeg(image) for (_, name), image in zip(own, images, strict=True)}
    return pictures


def _jpeg(pixels: NDArray[np.uint8]) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=95, subsampling=0)
    return base64.b64encode(buffer.getvalue()).decode()
