"""This benchmark times loading alone, across corruptions, workers and the pixel cache.

It also compares `streamtta.batches` with the webdataset library.
"""

import io
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import webdataset
from PIL import Image
from torchvision import transforms

import streamtta
from benchmarks.common import photo
from streamtta.vision.corruptions import BENCHMARK_CORRUPTIONS, Corruption
from streamtta.vision.preprocessing import Preprocessing
from streamtta.vision.workers import render_in_worker


class Files(NamedTuple):
    """This describes a set of synthetic image files."""

    side: int
    """Images are stored at `size`, and resized to a square of this side."""
    size: tuple[int, int]
    suffix: str
    count: int
    batch: int

    @property
    def shards(self) -> Path:
        return Path(f"shards-{self.side}")

    def contents(self) -> list[bytes]:
        return [path.read_bytes() for path in sorted(Path(f"files-{self.side}").glob("*/*"))]


LARGE, SMALL = Files(224, (500, 375), "jpg", 96, 16), Files(32, (32, 32), "png", 1024, 64)
_PASSES = 3

Work = Callable[[], float]
"""A function of this type does some work, and returns the seconds that it took per image."""


def measure() -> Iterator[str]:
    for files in LARGE, SMALL:
        _write(files)
        _streamtta_seconds(files, "zoom_blur", 2)  # This starts the workers.
    yield _corruption_costs()
    for part in _second_learner, _beside_webdataset, _worker_speedups:
        yield from map(part, (LARGE, SMALL))


def _corruption_costs() -> str:
    plain = partial(_render_seconds, [])
    costs = {
        kind: _ratio(partial(_render_seconds, [Corruption(kind, 5)]), plain, 5)
        for kind in BENCHMARK_CORRUPTIONS
    }
    return (
        f"at 224 px, against decoding alone: {_format_ratios(costs, reverse=True)}; decoding and "
        f"shot_noise's random numbers alone {1 + _ratio(_poisson_seconds, plain, 5):.2f}"
    )


def _worker_speedups(files: Files) -> str:
    gains = {
        kind or "none": _ratio(*(partial(_streamtta_seconds, files, kind, n) for n in (1, 2)), 3)
        for kind in (None, *BENCHMARK_CORRUPTIONS)
    }
    return f"at {files.side} px, two workers against one: {_format_ratios(gains)}"


def _second_learner(files: Files) -> str:
    """Compare a second learner, which reads the cache, with the first.

    Gaussian noise is enough: a slower corruption would slow down only the first learner.
    """
    shares = {}
    for kind in None, "gaussian_noise":
        first = partial(_streamtta_seconds, files, kind, 1, _PASSES)
        shares[kind or "none"] = 1 / _ratio(first, partial(first, cached=True), 3)
    return f"at {files.side} px, a second learner against the first: {_format_ratios(shares)}"


def _beside_webdataset(files: Files) -> str:
    rounds = []
    for _ in range(3):
        theirs = [_webdataset_seconds(files, workers) for workers in (1, 2)]
        ours = [_streamtta_seconds(files, None, workers, _PASSES) for workers in (1, 2)]
        rounds.append([*np.divide(theirs, ours), theirs[0] / _pillow_seconds(files), 1 / ours[0]])
    one, two, pillow, speed = np.median(rounds, 0)
    return (
        f"at {files.side} px, times as fast as webdataset: one worker {one:.2f}, two {two:.2f}, "
        f"Pillow alone {pillow:.2f}; a worker loads {speed:,.0f} images a second"
    )


def _ratio(first: Work, second: Work, rounds: int) -> float:
    """Return the median ratio of the two times. They alternate, so that drift affects both."""
    return statistics.median(first() / second() for _ in range(rounds))


def _format_ratios(ratios: dict[str, float], reverse: bool = False) -> str:
    names = sorted(ratios, key=ratios.__getitem__, reverse=reverse)
    return ", ".join(f"{name} {ratios[name]:.2f}" for name in names)


def _streamtta_seconds(
    files: Files, kind: str | None, workers: int, passes: int = 1, cached: bool = False
) -> float:
    """Return the seconds to load an image. Unless `cached`, the cache starts empty."""
    if not cached:
        shutil.rmtree(Path(os.environ["STREAMTTA_CACHE"], "pixels"), ignore_errors=True)
    domain = {"shards": str(files.shards), **({"corrupt": kind, "severity": 5} if kind else {})}
    scenario = {
        "stream": {"domains": {"d": domain}, "sequence": [{"domain": "d", "repeat": passes}]},
        "model": {"resize": files.side},
        "batch_size": files.batch,
        "workers": workers,
    }
    return _per_image(batch.images for batch in streamtta.batches(scenario))


def _webdataset_seconds(files: Files, workers: int) -> float:
    """Time webdataset's usual pipeline, which ends in floats, without its start and shutdown."""
    shards = sorted(map(str, files.shards.glob("*.tar"))) * _PASSES
    resize = transforms.Compose([transforms.Resize((files.side,) * 2), transforms.ToTensor()])
    images = webdataset.WebDataset(shards, shardshuffle=False).decode("pil")
    pairs = images.to_tuple(files.suffix, "cls").map_tuple(resize, None)
    loader = torch.utils.data.DataLoader(
        pairs, files.batch, num_workers=workers, persistent_workers=True
    )
    return _per_image(images for images, _ in iter(loader))


def _pillow_seconds(files: Files) -> float:
    """Time decoding and resizing files in memory, which any loader of these pixels must do."""
    held, size, method = files.contents(), (files.side, files.side), Image.Resampling.BILINEAR
    return _per_image(
        [np.asarray(Image.open(io.BytesIO(file)).resize(size, method))] for file in held
    )


def _render_seconds(corruptions: list[Corruption]) -> float:
    """Time rendering alone. Counting shards and the cache would make corruptions look cheaper."""
    sizing = Preprocessing(resize=224), (224, 224)
    rendered = render_in_worker(
        [(file, None, corruptions, 0, *sizing) for file in LARGE.contents()[:8]]
    )
    return _per_image([pixels] for pixels in rendered)


def _poisson_seconds() -> float:
    rng = np.random.default_rng(0)
    photons = (
        np.asarray(photo(rng, (224, 224))) / 255 * BENCHMARK_CORRUPTIONS["shot_noise"].large[0][-1]
    )
    return _per_image([rng.poisson(photons)] for _ in range(8))


def _per_image(batches: Iterable[Sized]) -> float:
    began = time.perf_counter()
    count = sum(len(batch) for batch in batches)
    return (time.perf_counter() - began) / count


def _write(files: Files) -> None:
    rng = np.random.default_rng(0)
    for number in range(files.count):
        path = Path(f"files-{files.side}/{number % 2}/{number}.{files.suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(rng, files.size).save(path, quality=85)
    streamtta.pack(f"files-{files.side}", files.shards, shard_size=files.count // 2)
