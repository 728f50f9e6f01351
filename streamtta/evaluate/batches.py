"""This module defines `batches`, with which a user's own loop iterates over a stream."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from streamtta.devices import seeded
from streamtta.errors import InputError, under_keys
from streamtta.evaluate.experiment import (
    ExperimentCache,
    first_image_sizes,
    map_without_model,
    match_classes,
    settings_to_open,
)
from streamtta.evaluate.loading import load_tasks
from streamtta.evaluate.schedule import plain_tasks
from streamtta.models.source_model import open_model
from streamtta.scenario.document import ScenarioLike
from streamtta.scenario.load import load_points
from streamtta.scenario.tree import errors_with_line_numbers
from streamtta.shards.index import NO_LABEL
from streamtta.stream.data import StreamData
from streamtta.stream.labels import UNKNOWN
from streamtta.stream.loader import Loader, image_size
from streamtta.vision.preprocessing import Preprocessing


@dataclass(frozen=True)
class StreamBatch:
    """This is one step of a stream, as `batches` yields it.

    Args:
        step: Its number, from 0.
        segment: The number of the segment that it starts in.
        images: A uint8 tensor of (batch, 3, height, width), resized but not cropped or normalised.
        labels: Each image's class as the model numbers it, or -1 if unlabelled or unknown.
        domains: Each image's domain.
        keys: Each image's key in its shard.
        segments: Each image's segment. A batch spans segments only if `full_batches` is set.
        unknown: Whether each image's class is one of the stream's `unknown`.

    >>> batch = next(streamtta.batches("quickstart"))
    >>> batch.images.shape, batch.domains[0]
    (torch.Size([64, 3, 28, 28]), 'noise')
    """

    step: int
    segment: int
    images: Tensor
    labels: Tensor
    domains: list[str]
    keys: list[str]
    segments: list[int] = field(default_factory=list)
    unknown: list[bool] = field(default_factory=list)


def batches(
    scenario: ScenarioLike,
    *,
    seed: int = 0,
    start: int = 0,
    overrides: Mapping[str, Any] | None = None,
) -> Iterator[StreamBatch]:
    """Iterate over the batches that a run gets, labels included.

    Args:
        scenario: A path, a bundled name or a mapping. It needs no `learners`. If its model has no
            `checkpoint` or `arch`, the labels are numbered by the model's `class_names`. If those
            are missing too, the labels follow the data's own classes.
        seed: The run's seed.
        start: The step to start at. Earlier steps are not loaded.
        overrides: Dotted keys and their values, as for `--set`.

    >>> [batch.step for batch in streamtta.batches("quickstart", start=157)]
    [157, 158, 159]
    """
    point, *others = load_points(scenario, {**(overrides or {}), "learners": "source"})
    if others:
        raise InputError("this scenario is a sweep; choose one of its points with `overrides`")
    settings, model, cpu = point.scenario, point.scenario.model, torch.device("cpu")
    with errors_with_line_numbers(point.tree):
        with under_keys("stream"):
            data = StreamData(settings.stream)
        if not all(ccc.paths for ccc in data.ccc_settings.values()):
            data = ExperimentCache().open(settings).data  # This calibrates the CCC domains.
        with under_keys("model"), seeded(cpu, 0):  # Building a network draws random numbers.
            model_settings = settings_to_open(model, [data])
            if model.checkpoint or model.arch:
                source = open_model(model_settings).for_image_sizes(first_image_sizes(data))
                preprocessing = source.preprocessing
            else:
                source, preprocessing = None, model.applied_to(Preprocessing())
        with under_keys("stream"):
            size = image_size(data, preprocessing)
        with under_keys("model"), seeded(cpu, 0):
            if source:
                _, class_map, _ = match_classes(source, model, size, [data])
            else:
                class_map = map_without_model(model, data)
    loader = Loader(preprocessing, size, None, settings.skip_unreadable, class_map)

    # Seeds are derived from text, in which a NumPy integer is written differently.
    seed, start = operator.index(seed), operator.index(start)
    tasks = plain_tasks(data, seed, settings.batch_size, start, settings.full_batches)
    workers = 1 if settings.workers is None else settings.workers
    return (
        StreamBatch(
            task.step,
            task.segment_number,
            images.contiguous(),
            torch.tensor(loaded.labels).clamp(min=NO_LABEL),
            loaded.domains,
            loaded.keys,
            [pick.segment for pick in loaded.picks],
            [label == UNKNOWN for label in loaded.labels],
        )
        for task, loaded, images in load_tasks(tasks, loader, cpu, workers)
        if len(images)
    )
