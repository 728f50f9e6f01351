"""Opening the domains that have shards, each once however many streams play it."""

import logging
from contextlib import suppress

from streamtta.errors import under
from streamtta.shards.members import Members
from streamtta.shards.samples import Samples
from streamtta.shards.spread import range_problem, spread_of
from streamtta.shards.urls import Location
from streamtta.stream.definition import Domain
from streamtta.stream.selection import select
from streamtta.vision.decode import PixelRange, UnreadableImageError

log = logging.getLogger(__name__)

_INSPECTED_IMAGES = 16


class DomainCache:
    """A run's stream, probes and sweep share one, so that each warning comes once."""

    def __init__(self) -> None:
        self._whole: dict[object, Samples] = {}
        self._selected: dict[object, Samples] = {}
        self._inspected: set[object] = set()

    def open(self, domain: Domain, root: str | Location) -> Samples:
        members = Members(domain.image, domain.label, domain.label_field, domain.unlabelled)
        if (shards := (domain.shards, root, members)) not in self._whole:
            with under("shards"):
                self._whole[shards] = Samples(domain.shards or (), root, members)
        selection = shards, domain.model_dump_json(include={"keys", "where", "since", "before"})
        if selection not in self._selected:
            samples = self._whole[shards]
            if domain.keys:
                with under("keys"):
                    samples = samples.listed_in(domain.keys)
            if domain.where or domain.since or domain.before:
                samples = samples.only(select(samples.log, domain))
            self._selected[selection] = samples
        return self._selected[selection]

    def inspect_pixels(
        self, name: str, samples: Samples, stated: PixelRange | None, start: int
    ) -> None:
        """Warn, once, if a domain's images do not fit the range that they are read with."""
        if (samples, stated) in self._inspected:
            return
        self._inspected.add((samples, stated))
        stop = (
            min(start + _INSPECTED_IMAGES, samples.reached) if samples.is_remote else len(samples)
        )
        spreads = []
        for number in range(start, stop, -(-(stop - start) // _INSPECTED_IMAGES)):
            sample = samples.read(number)
            stated = stated or sample.pixel_range
            with suppress(UnreadableImageError):  # the run reports or skips it
                spreads.append(spread_of(sample.image))
        if problem := range_problem(filter(None, spreads), stated):
            log.warning(f"domain {name!r} {problem}")
