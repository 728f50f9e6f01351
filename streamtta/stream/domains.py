"""Opening the domains that have shards, each once however many streams play it."""

from streamtta.errors import under
from streamtta.shards.members import Members
from streamtta.shards.samples import Samples
from streamtta.shards.urls import Location
from streamtta.stream.definition import Domain
from streamtta.stream.selection import select


class DomainCache:
    """A run's stream, probes and sweep share one, so that each shard is looked up once."""

    def __init__(self) -> None:
        self._whole: dict[object, Samples] = {}
        self._selected: dict[object, Samples] = {}

    def open(self, domain: Domain, root: Location) -> Samples:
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
