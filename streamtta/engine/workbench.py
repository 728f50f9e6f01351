"""A scenario's data and model, opened and checked against each other."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import nn

from streamtta.errors import InputError, under
from streamtta.files import read_lines
from streamtta.models.classifier import Classifier
from streamtta.models.source import SourceModel, load_source_model
from streamtta.scenario.schema import Model, Scenario
from streamtta.shards.samples import agreed_classes
from streamtta.stream.data import StreamData
from streamtta.stream.definition import Stream
from streamtta.stream.loader import Loader, image_size
from streamtta.vision.preprocessing import NORMALIZATIONS, Preprocessing

T = TypeVar("T")


@dataclass(frozen=True)
class Workbench:
    data: StreamData
    probe_data: tuple[StreamData, ...]
    source_data: StreamData | None
    model: SourceModel
    subset: tuple[int, ...] | None
    loader: Loader
    class_names: tuple[str, ...] | None

    def classifier(self) -> Classifier:
        return self.model.classifier(self.loader.size, self.subset)


class Store:
    """Opens each stream and model once, however many runs share it."""

    def __init__(self, network: nn.Module | None = None) -> None:
        self.network = network
        self._opened: dict[tuple[str, str], Any] = {}

    def workbench(self, scenario: Scenario) -> Workbench:
        used = {"stream", "model", "probes", "source_data", "skip_unreadable"}
        return self._once(
            "all", scenario.model_dump_json(include=used), lambda: self._open(scenario)
        )

    def _open(self, scenario: Scenario) -> Workbench:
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
        with under("model"):
            key = scenario.model.model_dump_json(exclude_unset=True)
            model = self._once("model", key, lambda: open_model(scenario.model, self.network))
            subset = _read_subset(scenario.model)
        with under("stream"):
            size = image_size(data, model.preprocessing)
        with under("model"):
            classes = model.classifier(size, subset).classes
            every = [data, *probe_data, *filter(None, [source_data])]
            names = _check_classes(every, model, subset, classes)
        loader = Loader(model.preprocessing, size, classes, scenario.skip_unreadable)
        return Workbench(data, probe_data, source_data, model, subset, loader, names)

    def _data(self, stream: Stream) -> StreamData:
        with under("stream"):
            return self._once("stream", stream.model_dump_json(), lambda: StreamData(stream))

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


def open_model(settings: Model, network: nn.Module | None = None) -> SourceModel:
    """A live `network` takes the place of `checkpoint` and `arch`."""
    if network is None:
        model = load_source_model(settings.arch, settings.checkpoint)
    else:
        model = SourceModel(network, Preprocessing())
    return replace(model, preprocessing=preprocessing_for(settings, model.preprocessing))


def preprocessing_for(settings: Model, declared: Preprocessing) -> Preprocessing:
    changes: dict[str, Any] = settings.model_dump(include={"resize", "crop"}, exclude_unset=True)
    if "resize" in changes:  # the declared crop went with the declared size
        changes = {"crop": None, "keep_aspect": False} | changes
    if isinstance(settings.normalize, str):
        changes["mean"], changes["std"] = NORMALIZATIONS[settings.normalize]
    elif settings.normalize:
        changes |= settings.normalize.model_dump()
    return replace(declared, **changes)


def _read_subset(settings: Model) -> tuple[int, ...] | None:
    if settings.subset is None or isinstance(settings.subset, tuple):
        return settings.subset
    with under("subset"):
        lines = read_lines(settings.subset)
        for number, line in lines or [(1, "")]:
            if not line.isdecimal():
                raise InputError(f"{settings.subset}:{number}: expected a class number: {line!r}")
    return tuple(int(line) for _, line in lines)


def _check_classes(
    every: list[StreamData], model: SourceModel, subset: tuple[int, ...] | None, classes: int
) -> tuple[str, ...] | None:
    known = model.class_names
    names = {"the model": known and tuple(known[n] for n in subset or range(len(known)))}
    for name, samples in (pair for data in every for pair in data.packed.items()):
        names[f"domain {name!r}"] = samples.class_names
        if not samples.is_remote and (highest := int(samples.labels.max())) >= classes:
            raise InputError(
                f"domain {name!r} has labels up to {highest}, but the model's classes are 0 to "
                f"{classes - 1}; use a model for these classes, or if the labels count from 1, "
                "pack with --first-label 1"
            )
        if subset is None and len(samples.class_names or range(classes)) < classes and not known:
            raise InputError(
                f"domain {name!r} has {len(samples.class_names or ())} classes and the model has "
                f"{classes}; say which they are with `subset`, or pack with --classes"
            )
    return agreed_classes(names)
