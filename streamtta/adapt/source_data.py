"""This module takes source data in the forms that a caller has, and shows it to a learner."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Number
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from streamtta.adapt.images import ONE_IMAGE, Images, require_size
from streamtta.errors import InputError
from streamtta.learners.base import Batch, Labelled, Learner, studies_labels
from streamtta.shards.members import NO_LABEL
from streamtta.stream.labels import UNKNOWN

Part = Images | tuple[Images, Tensor | ArrayLike]
SourceData = Part | Iterable[Part]
SourceBatch = tuple[Batch, Any]
"""With its labels as they were given, or None. A negative label stands for none."""


def read_source_data(
    given: SourceData, batch_size: int, read: Callable[[Images], Tensor]
) -> list[tuple[Tensor, Any]]:
    """Return batches of resized images, each with its labels or None."""
    parts = [(read(images), labels) for images, labels in _batches(given, batch_size)]
    if not parts:
        raise InputError("`source_data` holds no images")
    for images, _ in parts:
        require_size(images.shape[2:], parts[0][0].shape[2:])
    return parts


def study(learner: Learner, source_data: Iterable[SourceBatch]) -> None:
    """Show the learner the source data, with the labels only if it asks for them."""
    if studies_labels(type(learner)):
        learner.study_labelled_source(_labelled(source_data, learner.model.classes))
    else:
        learner.study_source(batch for batch, _ in source_data)


def _batches(given: Any, size: int) -> Iterator[tuple[Any, Any]]:
    """One long tensor or list of images is cut into batches. Batches stay as they are."""
    images, labels = _split(given)
    if isinstance(images, Tensor) or labels is not None:
        _require_one_each(images, labels)
        for start in range(0, len(images), size):
            span = slice(start, start + size)
            yield images[span], None if labels is None else labels[span]
        return
    samples: list[tuple[Any, Any]] = []
    for item in [images] if isinstance(images, ONE_IMAGE) else images:
        if isinstance(item, ONE_IMAGE):
            samples.append((item, NO_LABEL))
        elif isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Number):
            samples.append(item)  # as torchvision's data sets give them
        else:
            yield _split(item)
    if samples:
        yield from _batches(tuple(zip(*samples, strict=True)), size)


def _split(part: Any) -> tuple[Any, Any]:
    """The images and labels of a `StreamBatch` or a pair. Anything else has no labels."""
    if hasattr(part, "images"):
        return part.images, getattr(part, "labels", None)
    if isinstance(part, list | tuple) and len(part) == 2 and not isinstance(part[0], ONE_IMAGE):
        last = part[1]
        listed = isinstance(last, list | tuple | range) and last and _is_label(last[0])
        if listed or getattr(last, "ndim", None) == 1:
            return part[0], last
    return part, None


def _is_label(value: object) -> bool:
    """A class's name counts too, so that its user is told to give numbers."""
    is_name = isinstance(value, str) and not (Path(value).suffix or Path(value).exists())
    return is_name or isinstance(value, Number)


def _labelled(source_data: Iterable[SourceBatch], classes: int) -> Iterator[Labelled]:
    """Leaves out the samples that have no label, and joins the batches that this makes small."""
    found = False
    waiting: list[Labelled] = []

    def joined() -> Labelled:
        images, labels = map(torch.cat, zip(*waiting, strict=True))
        waiting.clear()
        return images, labels

    for batch, given in source_data:
        _require_one_each(batch.images, given)
        if given is not None and (known := (labels := _class_numbers(given, classes)) >= 0).any():
            found = True
            waiting.append((batch.images[known], labels[known].to(batch.images.device)))
            if sum(len(labels) for _, labels in waiting) >= len(known):
                yield joined()
    if waiting:
        yield joined()
    if not found:
        raise InputError(
            "this learner needs the labels of `source_data`, which has none. An `Adapter` takes "
            "them as `source_data=(images, labels)`, with the classes by number"
        )


def _require_one_each(images: Sequence[Any] | Tensor, labels: Any) -> None:
    if labels is not None and len(labels) != len(images):
        raise InputError(f"`source_data` has {len(labels)} labels for {len(images)} images")


def _class_numbers(labels: Any, classes: int) -> Tensor:
    values = labels.tolist() if hasattr(labels, "tolist") else labels
    for label in values:
        if label not in range(classes) and label not in (NO_LABEL, UNKNOWN):
            raise InputError(
                f"`source_data` has the label {label!r}, but the model's classes are 0 to "
                f"{classes - 1}"
            )
    return torch.tensor([int(label) for label in values])
