"""This module reads CIFAR-C's layout: an array of images for each corruption, and `labels.npy`."""

import io
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from streamtta.errors import InputError
from streamtta.packing.items import Dataset, DomainPath, Item
from streamtta.packing.numbering import Numbering

_LABELS = "labels.npy"
_SEVERITIES = 5


def from_arrays(sources: Sequence[Path], numbering: Numbering) -> Dataset:
    """Make a domain of each array. An array that holds five severities makes five domains."""
    files = [source for source in sources if source.name != _LABELS]

    def items() -> Iterator[Item]:
        for file in files:
            yield from _items(file, (file.stem,) if len(files) > 1 else (), numbering)

    return Dataset(numbering.classes, items())


def _items(file: Path, corruption: DomainPath, numbering: Numbering) -> Iterator[Item]:
    images, labels = _load(file), _load(file.with_name(_LABELS))
    if images.dtype != np.uint8 or images.ndim < 3 or images.shape[3:] not in ((), (3,)):
        raise InputError(
            f"{file} holds {images.dtype} of shape {images.shape}; expected uint8 of shape "
            "(images, height, width, 3), or without the 3 for grey"
        )
    if labels.shape != images.shape[:1] or labels.dtype.kind not in "iu":
        raise InputError(
            f"{_LABELS} must hold a class number for each of the {len(images):,} images in {file}"
        )

    numbering = numbering.infer_first_label(np.unique(labels).tolist())
    severities = _split_into_severities(labels)
    for severity, class_numbers in enumerate(severities):
        domain = (*corruption, str(severity + 1)) if len(severities) > 1 else corruption
        for position, class_number in enumerate(class_numbers.tolist()):
            row = severity * len(class_numbers) + position
            read, origin = partial(_encode_png, images[row]), f"{file}[{row}]"
            label = numbering.label(class_number, origin)
            yield Item(domain, f"{position:06}", label, read, origin)


def _split_into_severities(labels: NDArray[Any]) -> NDArray[Any]:
    """Return a row of labels for each severity.

    If an array holds five severities of the same images, its labels repeat five times. Labels of a
    single class would repeat anyway, so they stay in one row.
    """
    if len(labels) % _SEVERITIES == 0:
        rows = labels.reshape(_SEVERITIES, -1)
        if (rows == rows[0]).all() and len(np.unique(labels)) > 1:
            return rows
    return labels[None]


def _load(file: Path) -> NDArray[Any]:
    try:
        return np.load(file, mmap_mode="r")
    except FileNotFoundError:
        raise InputError(f"there is no {file}") from None
    except (ValueError, EOFError):
        raise InputError(f"{file} is cut short, or is not a plain NumPy array") from None


def _encode_png(pixels: NDArray[np.uint8]) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()
