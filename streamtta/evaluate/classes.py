"""What a model says of its classes, and their mapping to a scenario's data."""

import re
from dataclasses import replace

from streamtta.errors import InputError, some
from streamtta.models import imagenet
from streamtta.models.settings import Model
from streamtta.models.source import SourceModel
from streamtta.models.zero_shot import ZeroShot
from streamtta.stream.data import StreamData
from streamtta.stream.labels import (
    UNKNOWN,
    ClassList,
    ClassMap,
    Names,
    Outputs,
    class_lists,
    map_classes,
)
from streamtta.vision.geometry import Size

_MASKED_BENCHMARK = 200
"""ImageNet-R and ImageNet-A have so many classes, and are published with the others masked."""


def settings_to_open(settings: Model, every: list[StreamData]) -> Model:
    """Give a zero-shot model the data's classes, and leave `subset: data` for `match_classes`."""
    if settings.subset == "data":
        settings = settings.model_copy(update={"subset": None})
    if not settings.prompts or settings.class_names is not None:
        return settings
    data = _first_list(every)
    if data.names and not data.is_complete:
        raise InputError(
            f"a log may show only some of the classes ({some(data.names)}); list all that the "
            "zero-shot model is to choose among in its `class_names`, or pack with --classes",
            at=("prompts",),
        )
    return settings.model_copy(update={"class_names": data.names or None})


def match_classes(
    model: SourceModel, settings: Model, size: Size, every: list[StreamData]
) -> tuple[SourceModel, ClassMap, int]:
    """Return the model with its final `subset`, the mapping, and the number of its outputs."""
    data, count = _first_list(every), model.classifier(size).classes
    total = replace(model, subset=None).classifier(size).classes if model.subset else count
    names = _names_of_outputs(model, total, data)
    is_imagenet = names is not None and imagenet.are_ids(names) and total == imagenet.CLASSES
    chosen = model.subset or "subset" in settings.model_fields_set
    if is_imagenet and len(data.names) == _MASKED_BENCHMARK and data.is_complete and not chosen:
        raise InputError(
            f"{data} has 200 of ImageNet's classes. Give the model `subset: data` to let it answer "
            "only with these, as is usual for ImageNet-R and ImageNet-A, or `subset: null` to let "
            "it answer with all 1,000"
        )
    if names and model.subset:
        names = tuple(names[output] for output in model.subset)
    is_zero_shot = isinstance(model.network, ZeroShot)
    may_be_reworded = not model.class_names and (is_zero_shot or bool(model.subset))
    domains = [pair for each in every for pair in each.packed.items()]
    mapping = map_classes(Outputs(count, names, may_be_reworded), domains, every[0].unknown)
    if settings.class_names is not None and not is_zero_shot:
        mapping = replace(mapping, is_assumed=False)  # the user has vouched for the order
    if settings.subset == "data":
        return _masked(model, mapping, data)
    return model, mapping, count


def map_without_model(settings: Model, data: StreamData) -> ClassMap:
    """Map the classes for a model that is not at hand. By default it has just the data's."""
    names = None if settings.class_names is None else settings.read_class_names()
    if not (count := len(names or _first_list([data]).names)):
        return ClassMap(tables={None: {int(n): UNKNOWN for n in data.unknown if n.isdecimal()}})
    return map_classes(Outputs(count, names), list(data.packed.items()), data.unknown)


def _first_list(every: list[StreamData]) -> ClassList:
    domains = [pair for data in every for pair in data.packed.items()]
    return class_lists(domains, every[0].unknown)[0]


def _names_of_outputs(model: SourceModel, count: int, data: ClassList) -> Names | None:
    """Name the outputs before any `subset`, in a way that the data's names can be matched with."""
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
        labels = None  # `transformers` makes these up for a model without names
    if count == imagenet.CLASSES and data.names and imagenet.are_ids(data.names):
        has_own_order = len(data.names) == count and data.is_settled
        if imagenet.are_words(labels) if labels else not has_own_order:
            return imagenet.ids()
    return labels


def _masked(
    model: SourceModel, mapping: ClassMap, data: ClassList
) -> tuple[SourceModel, ClassMap, int]:
    """Keep the outputs that the data name, in the data's order."""
    table = mapping.tables[data.packed]
    subset = tuple(dict.fromkeys(table.get(label, label) for label in data.known))
    subset = tuple(output for output in subset if output != UNKNOWN)
    if len(subset) < 2 or not data.is_complete or mapping.names is None:
        raise InputError(
            "`subset: data` needs shards that name all their classes, two or more; list the "
            "outputs' numbers instead",
            at=("subset",),
        )
    places = {output: place for place, output in enumerate(subset)} | {UNKNOWN: UNKNOWN}
    tables: dict[Names | None, dict[int, int]] = {}
    for names, table in mapping.tables.items():
        outputs = {label: table.get(label, label) for label in range(len(names or ()))}
        if names is None or not set(outputs.values()) <= set(places):
            raise InputError(
                f"`subset: data` would keep the classes of {data}, and another domain may have "
                "others; list the outputs' numbers instead",
                at=("subset",),
            )
        tables[names] = {label: places[to] for label, to in outputs.items() if places[to] != label}
    kept = tuple(mapping.names[output] for output in subset)
    return replace(model, subset=subset), ClassMap(kept, tables, mapping.is_assumed), len(subset)
