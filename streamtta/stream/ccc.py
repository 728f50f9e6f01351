"""This module defines CCC, the continuously changing corruptions of Press et al. (2023).

One corruption fades out as the next fades in. The severities keep the source's accuracy constant.
"""

from functools import cached_property, lru_cache
from itertools import combinations
from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from streamtta.errors import describe_unknown
from streamtta.seeding import rng_for
from streamtta.settings import Settings, validation_error
from streamtta.vision.corruptions import ALL_CORRUPTIONS, BENCHMARK_CORRUPTIONS, Corruption

Severity = Annotated[float, Field(ge=0, le=5)]
Scale = Annotated[int, Field(ge=32, le=224)]
Points = Annotated[tuple[tuple[Severity, Severity], ...], Field(min_length=2)]
Paths = dict[str, dict[str, Points]]
"""`paths[first][second]` lists pairs of severities, from `first` alone to `second` alone."""

CCC = Corruption("ccc", 0)
"""In a domain's list of corruptions, this placeholder marks where CCC's current pair goes."""


class Ccc(Settings):
    """These settings make a domain's corruptions change continuously along the stream."""

    accuracy: Annotated[float, Field(ge=0, lt=1)]
    """The severities are calibrated so that the source model has this accuracy, from 0 to 1. The
    `base` domain needs labels for that.
    """
    transition: PositiveInt = 20_000
    """It takes this many samples to get from one corruption to the next."""
    corruptions: Annotated[tuple[str, ...], Field(min_length=2)] = tuple(BENCHMARK_CORRUPTIONS)
    """The stream goes through these corruptions in rounds, in a new random order each round. By
    default, it uses every one of ImageNet-C's 15 corruptions that is strong enough to lower the
    model's accuracy to `accuracy`.
    """
    scale: Scale | None = None
    """The corruptions have the strengths meant for images whose side has this many pixels, from 32
    to 224. By default, each image's own size decides.
    """
    paths: Paths | None = None
    """Calibration fills this in. For each pair of corruptions, in the order that they are applied,
    it lists their severities on the way from the first alone to the second alone. Copy it from a
    run.json to give another model the same stream.
    """
    calibrated_for: str | None = None
    """Calibration fills this in with a digest of the model and data that it used for `paths`."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for key, kinds in ("corruptions", self.corruptions), ("paths", self.kinds_in_paths):
            for kind in kinds:
                if kind not in ALL_CORRUPTIONS:
                    raise validation_error(
                        describe_unknown("corruption", kind, ALL_CORRUPTIONS), key
                    )
        if len(set(self.corruptions)) < len(self.corruptions):
            raise validation_error("a corruption is named twice", "corruptions")
        if (paths := self.paths) is not None:
            if len(self.kinds_in_paths) < 2:
                raise validation_error("`paths` needs two corruptions or more", "paths")
            for one, other in combinations(self.kinds_in_paths, 2):
                if other not in paths.get(one, ()) and one not in paths.get(other, ()):
                    raise validation_error(f"there is no path between {one} and {other}", "paths")
        return self

    @property
    def kinds_in_paths(self) -> tuple[str, ...]:
        """Return the corruptions in `paths`, which calibration found strong enough."""
        paths = self.paths or {}
        return tuple(sorted({*paths, *(kind for ends in paths.values() for kind in ends)}))


class Walk:
    """A walk gives the two corruptions at each position of a calibrated CCC stream.

    They depend only on the position and the seed, so a run can resume anywhere.
    """

    def __init__(self, ccc: Ccc, seed: int) -> None:
        self._ccc, self._seed = ccc, seed

    def at(self, position: int) -> tuple[str, list[Corruption]]:
        """Return the name of the nearer corruption, and the two corruptions for this position.

        A transition's first corruption is the nearer until halfway, and its second after that.
        """
        number, offset = divmod(position, self._ccc.transition)
        first, second = self._kind_starting(number), self._kind_starting(number + 1)
        progress = offset / self._ccc.transition
        paths = self._ccc.paths or {}
        nearer = first if progress < 0.5 else second
        if second not in paths.get(first, ()):  # Each path is stored in one direction only.
            first, second, progress = second, first, 1 - progress
        points = paths[first][second]
        place = progress * (len(points) - 1)
        before = min(int(place), len(points) - 2)
        ends = zip((first, second), points[before], points[before + 1], strict=True)
        return nearer, [
            Corruption(kind, start + (place - before) * (stop - start), self._ccc.scale)
            for kind, start, stop in ends
        ]

    @cached_property
    def _kinds(self) -> tuple[str, ...]:
        assert self._ccc.paths, "an experiment calibrates its stream before it plays it"
        return self._ccc.kinds_in_paths

    def _kind_starting(self, number: int) -> str:
        """Return the corruption with which transition `number` starts.

        Each corruption comes once in every shuffled round, and none follows itself.
        """
        count = len(self._kinds)
        round_, place = divmod(number, count) if count > 2 else (0, number % 2)
        order = _order_of_round(self._seed, round_, count)
        if round_ and place < 2 and order[0] == _order_of_round(self._seed, round_ - 1, count)[-1]:
            place = 1 - place  # Swap the first two, so that no corruption follows itself.
        return self._kinds[order[place]]


@lru_cache(maxsize=16)
def _order_of_round(seed: int, round_: int, count: int) -> list[int]:
    return rng_for(seed, "ccc", round_).permutation(count).tolist()
