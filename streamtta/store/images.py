"""This module loads a stored run's images again, by replaying the plan of its stream."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from streamtta.errors import InputError
from streamtta.store.folder import Run
from streamtta.stream import plan
from streamtta.stream.data import StreamData
from streamtta.stream.definition import Stream
from streamtta.stream.loader import Loader, image_size
from streamtta.vision.preprocessing import Preprocessing


class Images:
    """These are a run's images as its learner got them, resized and corrupted."""

    def __init__(self, run: Run) -> None:
        self._record = run.record
        stream = Stream.model_validate(run.record.data)
        where = f"the images were in {stream.root} when {run.record.learner} ran"
        try:
            self._data = StreamData(stream)
        except InputError as error:
            raise InputError(f"{where}, but cannot be read there now: {error}") from None
        if self._data.digest != run.record.hashes.stream:
            raise InputError(f"{where}, but the data there have changed")

    def at(self, positions: list[int]) -> list[NDArray[np.uint8]]:
        """Return the images at these positions of the stream, each as (height, width, 3)."""
        found: dict[int, NDArray[np.uint8]] = {}
        for segment in plan.segments(self._data, self._record.seed):
            if own := [at for at in positions if 0 <= at - segment.start < segment.size]:
                picks = segment.picks(np.array(own) - segment.start)
                found |= zip(own, self._loader.load(segment, picks).images, strict=True)
            if found.keys() >= set(positions):
                break
        return [found[position] for position in positions]

    @cached_property
    def _loader(self) -> Loader:
        sizing = TypeAdapter(Preprocessing).validate_python(self._record.settings.model)
        return Loader(sizing, image_size(self._data, sizing))
