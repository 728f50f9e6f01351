"""These helpers make synthetic images, and read the process's peak memory."""

import resource
import sys
from pathlib import Path

import numpy as np
from PIL import Image


def photo(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(rng.integers(256, size=(40, 40, 3), dtype=np.uint8)).resize(size)


def write_photos(folder: Path, count: int) -> None:
    """Write 227 px JPEGs into seven class folders. The files are about as large as photographs."""
    rng = np.random.default_rng(0)
    for number in range(count):
        (folder / str(number % 7)).mkdir(parents=True, exist_ok=True)
        photo(rng, (227, 227)).save(folder / f"{number % 7}/{number}.jpg", quality=85)


def peak_gb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
