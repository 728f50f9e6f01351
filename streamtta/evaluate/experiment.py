"""This module opens a scenario's data and model, and maps the data's classes to the outputs."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import nn

from streamtta.devices import choose_device, seeded
from streamtta.errors import InputError, first_few, under_keys
from streamtta.evaluate.calibration import Calibration
from streamtta.models import imagenet
from streamtta.models.config import Model
from streamtta.models.source_model import SourceModel, open_model
from streamtta.models.zero_shot import ZeroShot
from streamtta.scenario.schema import Scenario
from streamtta.stream.ccc import Paths
from streamtta.stream.data import DomainCache, StreamData
from streamtta.stream.definition import Stream
from streamtta.stream.labels import (
    UNKNOWN,
    ClassList,
    ClassMap,
    ModelOutputs,
    Names,
    class_lists,
    map_classes,
)
from streamtta.stream.loader import Loader, image_size
from streamtta.vision.decode import size_of
from streamtta.vision.views import Size

T = TypeVar("T")

_MASKED_BENCHMARK_CLASSES = 200
"""ImageNet-R and ImageNet-A have this many classes, and papers mask the model's other outputs."""


@dataclass(frozen=True)
class Experiment:
    """An experiment holds a scenario's opened data and model, which all its runs share."""

    data: StreamData
    probe_data: tuple[StreamData, ...]
    source_data: StreamData | None
    model: SourceModel
    loader: Loader
    class_map: ClassMap

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """Return the names of the model's outputs. Labels are graded in the model's numbering."""
        return self.class_map.names


class ExperimentCache:
    """This opens each stream and model once for all their runs. CCC calibrates on `device`."""

    def __init__(self, network: nn.Module | None = None, device: str | None = None) -> None:
        self.network, self._device = network, device
        self.calibrations: dict[str, Paths] = {}
        self._opened: dict[tuple[str, str], Any] = {}
        self._domains = DomainCache()

    def open(self, scenario: Scenario) -> Experiment:
        used = {"stream", "model", "probes", "source_data", "skip_unreadable"}
        # Unset differs from null, since an unset setting of a model comes from its checkpoint.
        key = scenario.model_dump_json(include=used, exclude_unset=True)
        with seeded(torch.device("cpu"), 0):  # Building a network draws random numbers.
            return self._once("all", key, lambda: self._open(scenario))

    def _open(self, scenario: Scenario) -> Experiment:
        stream, probes, source = scenario.stream, scenario.probes, scenario.source_data
        data = self._data(stream)
        probe_data: tuple[StreamData, ...] = ()
        if probes:
            streams = (stream.only(name, probes.samples) for name in probes.domains)
            probe_data = tuple(self._side_data(each, "probes") for each in streams)
        source_data = None
        if source:
            source_data = self._side_data(stream.only(source.domain, source.samples), "source_data")
        all_data = [data, *probe_data, *filter(None, [source_data])]
        with under_keys("model"):
            settings = settings_to_open(scenario.model, all_data)
            key = settings.model_dump_json(exclude_unset=True)
            model = self._once("model", key, lambda: open_model(settings, self.network))
        with under_keys("stream"):
            # Only the stream's image sizes are used, since probes must not change the model.
            model = model.for_image_sizes(first_image_sizes(data))
            size = image_size(data, model.preprocessing)
        with under_keys("model"):
            model, class_map, classes = match_classes(model, scenario.model, size, all_data)
        loader = Loader(model.preprocessing, size, classes, scenario.skip_unreadable, class_map)
        calibrated = self._calibrated(stream, all_data, model, loader)
        if calibrated != stream:
            return self._open(scenario.model_copy(update={"stream": calibrated}))
        return Experiment(data, probe_data, source_data, model, loader, class_map)

    def _calibrated(
        self, stream: Stream, all_data: list[StreamData], model: SourceModel, loader: Loader
    ) -> Stream:
        """Return the stream with the calibrated paths of each CCC domain that is played."""
        domains = dict(stream.domains)
        played = {
            made for data in all_data for name in data.ccc_settings for made in stream.lineage(name)
        }
        for name, domain in stream.domains.items():
            ccc = domain.ccc
            if name in played and ccc and domain.base and not ccc.paths:
                base = self._data(stream.only(domain.base, None))
                calibration = Calibration(ccc, base, model, loader, choose_device(self._device))
                with under_keys("stream", "domains", name, "ccc", "accuracy"):
                    paths = self.calibrations.get(calibration.digest) or calibration.paths()
                self.calibrations[calibration.digest] = paths
                ccc = ccc.model_copy(update={"paths": paths, "calibrated_for": calibration.digest})
                domains[name] = domain.model_copy(update={"ccc": ccc})
        return stream.model_copy(update={"domains": domains})

    def _data(self, stream: Stream) -> StreamData:
        with under_keys("stream"):
            key = stream.model_dump_json()
            return self._once("stream", key, lambda: StreamData(stream, self._domains))

    def _side_data(self, stream: Stream, key: str) -> StreamData:
        """Open the probes' or the source's data. An error in its sequence is reported at `key`."""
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


def first_image_sizes(data: StreamData) -> Iterator[set[tuple[int, int]]]:
    """Yield the sizes among each domain's first readable images."""
    for samples in data.samples_by_owner.values():
        sizes = (size_of(samples.read(number).image) for number in range(samples.count_up_to(16)))
        yield set(filter(None, sizes))


def settings_to_open(settings: Model, all_data: list[StreamData]) -> Model:
    """Return the settings with which to open the model, before its classes are matched.

    A zero-shot model gets the data's class names. `subset: data` is left to `match_classes`.
    """
    if settings.subset == "data":
        settings = settings.model_copy(update={"subset": None})
    if not settings.prompts or settings.class_names is not None:
        return settings
    data = _first_class_list(all_data)
    if data.names and not data.is_complete:
        raise InputError(
            f"a log may show only some of the classes ({first_few(data.names)}); list all that the "
            "zero-shot model is to choose among in its `class_names`, or pack with --classes",
            at=("prompts",),
        )
    return settings.model_copy(update={"class_names": data.names or None})


def match_classes(
    model: SourceModel, settings: Model, size: Size, all_data: list[StreamData]
) -> tuple[SourceModel, ClassMap, int]:
    """Return the model with its final `subset`, the class map, and the number of its outputs."""
    data, count = _first_class_list(all_data), model.classifier(size).classes
    total = replace(model, subset=None).classifier(size).classes if model.subset else count
    names = _names_of_outputs(model, total, data)
    is_imagenet = names is not None and imagenet.are_ids(names) and total == imagenet.CLASSES
    is_masked_benchmark = len(data.names) == _MASKED_BENCHMARK_CLASSES and data.is_complete
    subset_is_chosen = model.subset or "subset" in settings.model_fields_set
    if is_imagenet and is_masked_benchmark and not subset_is_chosen:
        raise InputError(
            f"{data} has 200 of ImageNet's classes. Give the model `subset: data` to let it answer "
            "only with these, as is usual for ImageNet-R and ImageNet-A, or `subset: null` to let "
            "it answer with all 1,000"
        )
    if names and model.subset:
        names = tuple(names[output] for output in model.subset)
    is_zero_shot = isinstance(model.network, ZeroShot)
    may_be_reworded = not model.class_names and (is_zero_shot or bool(model.subset))
    domains = [pair for each in all_data for pair in each.samples_by_owner.items()]
    class_map = map_classes(
        ModelOutputs(count, names, may_be_reworded), domains, all_data[0].unknown
    )
    if settings.class_names is not None and not is_zero_shot:
        class_map = replace(class_map, is_assumed=False)  # The user has stated the order.
    if settings.subset == "data":
        return _keep_data_classes(model, class_map, data)
    return model, class_map, count


def map_without_model(settings: Model, data: StreamData) -> ClassMap:
    """Map the data's classes to the `class_names` of `settings`, or else to the data's own."""
    names = None if settings.class_names is None else settings.read_class_names()
    count = len(names or _first_class_list([data]).names)
    if not count:
        return ClassMap(tables={None: {int(n): UNKNOWN for n in data.unknown if n.isdecimal()}})
    return map_classes(
        ModelOutputs(count, names), list(data.samples_by_owner.items()), data.unknown
    )


def _first_class_list(all_data: list[StreamData]) -> ClassList:
    domains = [pair for data in all_data for pair in data.samples_by_owner.items()]
    return class_lists(domains, all_data[0].unknown)[0]


def _names_of_outputs(model: SourceModel, count: int, data: ClassList) -> Names | None:
    """Return the names of all outputs, before any `subset`, to match the data's names against."""
    if names := model.class_names:
        if len(names) != count:
            raise InputError(
                f"{len(names):,} classes are named, and the model has {count:,} outputs; name each "
                "output, including those that `subset` masks",
                at=("class_names",),
            )
        return names
    labels = model.labels if model.labels and len(model.labels) == count else None
    if labels and all(re.fullmatch(r"LABEL_\d+", label) for label in labels):
        labels = None  # `transformers` makes these up for a model without names.
    if count == imagenet.CLASSES and data.names and imagenet.are_ids(data.names):
        has_own_order = len(data.names) == count and data.has_chosen_order
        has_imagenets_order = imagenet.are_words(labels) if labels else not has_own_order
        if has_imagenets_order:
            return imagenet.ids()
    return labels


def _keep_data_classes(
    model: SourceModel, class_map: ClassMap, data: ClassList
) -> tuple[SourceModel, ClassMap, int]:
    """Apply `subset: data`, which keeps the outputs that the data name, in the data's order."""
    table = class_map.tables[data.packed]
    subset = tuple(dict.fromkeys(table.get(label, label) for label in data.known))
    subset = tuple(output for output in subset if output != UNKNOWN)
    if len(subset) < 2 or not data.is_complete or class_map.names is None:
        raise InputError(
            "`subset: data` needs shards that name all their classes, two or more; list the "
            "outputs' numbers instead",
            at=("subset",),
        )
    places = {output: place for place, output in enumerate(subset)} | {UNKNOWN: UNKNOWN}
    tables: dict[Names | None, dict[int, int]] = {}
    for names, table in class_map.tables.items():
        outputs = {label: table.get(label, label) for label in range(len(names or ()))}
        if names is None or not set(outputs.values()) <= set(places):
            raise InputError(
                f"`subset: data` would keep the classes of {data}, and another domain may have "
                "others; list the outputs' numbers instead",
                at=("subset",),
            )
        tables[names] = {label: places[to] for label, to in outputs.items() if places[to] != label}
    kept = tuple(class_map.names[output] for output in subset)
    return replace(model, subset=subset), ClassMap(kept, tables, class_map.is_assumed), len(subset)
