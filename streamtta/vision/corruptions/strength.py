"""How a severity and an image's size become a corruption's parameters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.floating]
"""(height, width, 3), from 0 to 1."""

SMALL, LARGE = 32, 224


@dataclass(frozen=True, eq=False)
class Kind:
    """`small` and `large` hold, for each parameter, its values at severities 1 to 5."""

    change: Callable[..., Pixels]
    small: Sequence[Sequence[float]]
    large: Sequence[Sequence[float]]

    @property
    def name(self) -> str:
        return self.change.__name__

    def apply(self, image: Pixels, severity: float, side: int, rng: np.random.Generator) -> Pixels:
        parameters = _parameters(self, max(severity, 1), side)
        changed = self.change(image, rng, *parameters).clip(0, 1)
        # Below severity 1 the corruption fades out, so a ramp can start from the clean image.
        return changed if severity >= 1 else image + severity * (changed - image)


@lru_cache(maxsize=256)
def _parameters(kind: Kind, severity: float, side: int) -> list[float]:
    largeness = min(max(math.log(side / SMALL) / math.log(LARGE / SMALL), 0), 1)
    table = (1 - largeness) * np.array(kind.small) + largeness * np.array(kind.large)
    return [float(np.interp(severity, range(1, 6), values)) for values in table]
