"""This module calibrates CCC (Continuously Changing Corruptions) to the source model.

A CCC domain fades from one corruption to the next. For each pair of corruptions, calibration finds
a path of severities along which the source model keeps the wanted accuracy.
"""

import hashlib
import logging
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from numpy.typing import NDArray

from streamtta import devices
from streamtta.ahead import map_ahead
from streamtta.cache import cached_array
from streamtta.errors import InputError, first_few
from streamtta.models.source_model import SourceModel
from streamtta.seeding import rng_for
from streamtta.shards.index import NO_LABEL
from streamtta.stream import plan
from streamtta.stream.ccc import Ccc, Paths
from streamtta.stream.data import StreamData
from streamtta.stream.labels import UNKNOWN
from streamtta.stream.loader import LoadedSamples, Loader
from streamtta.stream.plan import Pick
from streamtta.vision.corruptions import ALL_CORRUPTIONS, Corruption

log = logging.getLogger(__name__)

Array = NDArray[np.float64]

_FORMAT = 1
_BATCH = 32
_ROUNDS_ALONE, _ROUNDS_PAIRED = 24, 8
_POINTS = 7
"""A path has this many points, including its two ends."""
_SLACK = 0.05
"""A corruption is used if severity 5 leaves the accuracy at most this far above the target."""


class Calibration:
    """This finds the paths of a CCC domain. `data` is a stream of its `base` domain alone."""

    def __init__(
        self, ccc: Ccc, data: StreamData, model: SourceModel, loader: Loader, device: torch.device
    ) -> None:
        self._ccc, self._data, self._model = ccc, data, model
        self._loader, self._device = loader, device
        # Noise goes on last, or a blur would wipe it away.
        self._kinds = [kind for kind in reversed(ALL_CORRUPTIONS) if kind in ccc.corruptions]
        inputs = _FORMAT, ccc.accuracy, ccc.scale, self._kinds, data.digest, model.digest
        grading = model.preprocessing.as_dict(), model.subset, loader.class_map.names
        self.digest = hashlib.sha256(repr((inputs, grading)).encode()).hexdigest()

    def paths(self) -> Paths:
        """Return the severities along each pair's path. They are measured once, and cached."""
        table = cached_array("ccc", (self.digest, self._device.type), self._measure)
        paths: Paths = {}
        for one, other in np.argwhere(np.isfinite(table[:, :, 0, 0])):
            points = tuple(map(tuple, table[one, other].round(3).tolist()))
            paths.setdefault(self._kinds[one], {})[self._kinds[other]] = points
        on_a_path = {kind for first, seconds in paths.items() for kind in (first, *seconds)}
        if weak := [kind for kind in self._kinds if kind not in on_a_path]:
            if "corruptions" in self._ccc.model_fields_set:
                raise InputError(
                    f"even at severity 5, {first_few(weak, 20)} cannot bring the model down to "
                    "this accuracy; choose a higher one, or take them out of `corruptions`"
                )
            log.info(f"CCC leaves out {first_few(weak, 20)}: too weak even at severity 5")
        return paths

    def _measure(self) -> Array:
        """Return severities of shape (kinds, kinds, points, 2), with NaN where there is no path."""
        log.info(f"Calibrating CCC to an accuracy of {self._ccc.accuracy:.0%}; this is cached")
        with devices.seeded(self._device, 0), devices.arithmetic(self._device, "fp32", True):
            grade = _Grader(self._data, self._model, self._loader, self._device, self._ccc.scale)
            strong = self._strong_enough(grade)
            alone = [[self._kinds[number]] for number in strong]
            found = self._search(grade, alone, np.full((len(alone), 1), 2.5), _ROUNDS_ALONE)
            ends = dict(zip(strong, found[:, 0], strict=True))

            pairs, angles = list(combinations(strong, 2)), np.linspace(0, np.pi / 2, _POINTS)
            log.info(f"Calibrating the paths between {len(pairs)} pairs of corruptions")
            arc = np.stack([np.cos(angles), np.sin(angles)], axis=1)
            paths = np.array([arc * [ends[one], ends[other]] for one, other in pairs])
            paired = [[self._kinds[n] for n in pair] for pair in pairs for _ in angles[1:-1]]
            inner = self._search(grade, paired, paths[:, 1:-1].reshape(-1, 2), _ROUNDS_PAIRED)
        paths[:, 1:-1] = inner.reshape(len(pairs), -1, 2)
        table = np.full((len(self._kinds), len(self._kinds), _POINTS, 2), np.nan)
        table[*np.transpose(pairs)] = paths
        return table

    def _strong_enough(self, grade: "_Grader") -> list[int]:
        """Return the indices of the corruptions that alone can reach the wanted accuracy."""
        kinds, wanted = [[], *([kind] for kind in self._kinds)], self._ccc.accuracy
        severities = np.full((len(kinds), 1), 5.0)
        clean, *lowest = np.mean([grade(kinds, severities) for _ in range(12)], axis=0)
        if clean <= wanted:
            raise InputError(
                f"the model's accuracy is only {clean:.0%} without corruptions; choose a lower one"
            )
        strong = [number for number, low in enumerate(lowest) if low <= wanted + _SLACK]
        if len(strong) < 2:
            raise InputError(
                f"no two corruptions bring the model below an accuracy of {sorted(lowest)[1]:.0%}; "
                "choose a higher one, or on small images set `scale: 224`"
            )
        return strong

    def _search(
        self, grade: "_Grader", kinds: list[list[str]], severities: Array, rounds: int
    ) -> Array:
        """Scale each row of severities towards the wanted accuracy, by a Robbins-Monro search."""
        for done in range(rounds):
            excess = grade(kinds, severities) - self._ccc.accuracy
            severities = (severities * np.exp(2.5 / (done + 2) * excess[:, None])).clip(max=5)
        return severities


class _Grader:
    """This measures the model's accuracy under each row of corruptions, on new images each time."""

    def __init__(
        self,
        data: StreamData,
        model: SourceModel,
        loader: Loader,
        device: torch.device,
        scale: int | None,
    ) -> None:
        ((self._name, samples),) = data.samples.items()
        changes = loader.class_map.outputs_for(samples)
        ungraded = [NO_LABEL, *(label for label, to in changes.items() if to == UNKNOWN)]
        self._numbers = np.flatnonzero(~np.isin(samples.labels, ungraded))
        if not len(self._numbers):
            raise InputError(f"calibrating needs labels, and {self._name!r} has none")
        self._segment, self._own = next(plan.segments(data, 0)), data.corruptions[self._name]
        self._classifier = model.classifier(loader.size).to(device)
        self._loader, self._scale, self._rng = loader, scale, rng_for("calibration")

    @torch.no_grad()
    def __call__(self, kinds: Sequence[Sequence[str]], severities: Array) -> Array:
        device, accuracies = self._classifier.device, []
        batches = map(self._picks, kinds, severities.tolist())
        for loaded in map_ahead(self._load, batches, devices.default_workers(device)):
            images = torch.from_numpy(loaded.images).to(device).permute(0, 3, 1, 2)
            guesses = self._classifier(images).logits.argmax(1).cpu().numpy()
            accuracies.append(np.mean(guesses == loaded.labels))
        return np.array(accuracies)

    def _picks(self, kinds: Sequence[str], severities: list[float]) -> list[Pick]:
        added = [Corruption(*pair, self._scale) for pair in zip(kinds, severities, strict=False)]
        numbers = self._rng.choice(self._numbers, _BATCH).tolist()
        positions = self._rng.integers(2**62, size=_BATCH).tolist()  # These seed the corruptions.
        return [
            Pick(position, self._name, number, [*self._own, *added])
            for position, number in zip(positions, numbers, strict=True)
        ]

    def _load(self, picks: list[Pick]) -> LoadedSamples:
        return self._loader.load(self._segment, picks)
