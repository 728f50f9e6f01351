"""A scenario's data and model, opened and checked against each other."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from streamtta.devices import choose_device, seeded
from streamtta.errors import InputError, under
from streamtta.evaluate.calibration import Calibration
from streamtta.evaluate.classes import match_classes, settings_to_open
from streamtta.models.source import SourceModel, open_model
from streamtta.scenario.schema import Scenario
from streamtta.stream.ccc import Paths
from streamtta.stream.data import StreamData
from streamtta.stream.definition import Stream
from streamtta.stream.domains import DomainCache
from streamtta.stream.labels import ClassMap
from streamtta.stream.loader import Loader, image_size
from streamtta.vision.decode import size_of

T = TypeVar("T")


@dataclass(frozen=True)
class Experiment:
    data: StreamData
    probe_data: tuple[StreamData, ...]
    source_data: StreamData | None
    model: SourceModel
    loader: Loader
    class_map: ClassMap

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """Return the names of the model's outputs, in whose numbering everything is graded."""
        return self.class_map.names


def first_sizes(data: StreamData) -> Iterator[set[tuple[int, int]]]:
    """Yield the sizes among each domain's first readable images."""
    for samples in data.packed.values():
        sizes = (size_of(samples.read(number).image) for number in range(samples.reach(16)))
        yield set(filter(None, sizes))


class ExperimentCache:
    """This opens each stream and model once for all their runs. CCC calibrates on `device`."""

    def __init__(self, network: nn.Module | None = None, device: str | None = None) -> None:
        self.network, self._device = network, device
        self.calibrations: dict[str, Paths] = {}
        self._opened: dict[tuple[str, str], Any] = {}
        self._domains = DomainCache()

    def open(self, scenario: Scenario) -> Experiment:
        used = {"stream", "model", "probes", "source_data", "skip_unreadable"}
        # What a model leaves unset comes from its checkpoint, so unset differs from null.
        key = scenario.model_dump_json(include=used, exclude_unset=True)
        with seeded(torch.device("cpu"), 0):  # building a network draws random numbers
            return self._once("all", key, lambda: self._open(scenario))

    def _open(self, scenario: Scenario) -> Experiment:
        stream, probes, source = scenario.stream, scenario.probes, scenario.source_data
        data = self._data(stream)
        probe_data = tuple(
            self._side(stream.only(name, probes.samples), "probes")
            for name in (probes.domains if probes else ())
            if probes
        )
        source_data = (
            self._side(stream.only(source.domain, source.samples), "source_data")
            if source
            else None
        )
        every = [data, *probe_data, *filter(None, [source_data])]
        with under("model"):
            settings = settings_to_open(scenario.model, every)
            key = settings.model_dump_json(exclude_unset=True)
            model = self._once("model", key, lambda: open_model(settings, self.network))
        with under("stream"):
            model = model.for_images(first_sizes(data))  # probes must not change the model
            size = image_size(data, model.preprocessing)
        with under("model"):
            model, mapping, classes = match_classes(model, scenario.model, size, every)
        loader = Loader(model.preprocessing, size, classes, scenario.skip_unreadable, mapping)
        if (calibrated := self._calibrated(stream, every, model, loader)) != stream:
            return self._open(scenario.model_copy(update={"stream": calibrated}))
        return Experiment(data, probe_data, source_data, model, loader, mapping)

    def _calibrated(
        self, stream: Stream, every: list[StreamData], model: SourceModel, loader: Loader
    ) -> Stream:
        """Return the stream with the calibrated paths of each CCC domain that is played."""
        domains = dict(stream.domains)
        played = {made for data in every for name in data.walks for made in stream.lineage(name)}
        for name, domain in stream.domains.items():
            if name in played and (ccc := domain.ccc) and domain.base and not ccc.paths:
                base = self._data(stream.only(domain.base, None))
                calibration = Calibration(ccc, base, model, loader, choose_device(self._device))
                with under("stream", "domains", name, "ccc", "accuracy"):
                    paths = self.calibrations.get(calibration.digest) or calibration.paths()
                self.calibrations[calibration.digest] = paths
                ccc = ccc.model_copy(update={"paths": paths, "calibrated_for": calibration.digest})
                domains[name] = domain.model_copy(update={"ccc": ccc})
        return stream.model_copy(update={"domains": domains})

    def _data(self, stream: Stream) -> StreamData:
        with under("stream"):
            key = stream.model_dump_json()
            return self._once("stream", key, lambda: StreamData(stream, self._domains))

    def _side(self, stream: Stream, key: str) -> StreamData:
        try:
            return self._data(stream)
        except InputError as error:
            error.at = (key,) if "sequence" in error.at[:2] else error.at
            raise

    def _once(self, kind: str, key: str, make: Callable[[], T]) -> T:
        if (kind, key) not in self._opened:
            self._opened[kind, key] = make()
        opened: T = self._opened[kind, key]
        return opened
