"""CIFAR-C's layout: an array of images for each corruption, beside one `labels.npy`."""

import io
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from streamtta.errors import InputError
from streamtta.files import path_text
from streamtta.packing.items import Collection, Item, Numbering

LABELS = "labels.npy"
_SEVERITIES = 5


def from_arrays(sources: Sequence[Path], numbering: Numbering) -> Collection:
    files = [source for source in sources if source.name != LABELS]
    items = (item for file in files for item in _items(file, len(files) > 1, numbering))
    return Collection(numbering.classes, items)


def _items(file: Path, named: bool, numbering: Numbering) -> Iterator[Item]:
    images, labels = _load(file), _load(file.with_name(LABELS))
    if images.dtype != np.uint8 or images.ndim < 3 or images.shape[3:] not in ((), (3,)):
        raise InputError(
            f"{file} holds {images.dtype} of shape {images.shape}; expected uint8 of shape "
            "(images, height, width, 3), or without the 3 for grey"
        )
    if labels.shape != images.shape[:1] or labels.dtype.kind not in "iu":
        raise InputError(f"{LABELS} must hold a class number for each of {file}'s {len(images):,}")

    numbering = numbering.for_numbers(np.unique(labels).tolist())
    # Five severities of the same images show as five equal runs of labels.
    blocks = labels.reshape(_SEVERITIES, -1) if len(labels) % _SEVERITIES == 0 else labels[None]
    if (blocks != blocks[0]).any() or len(set(blocks[0].tolist())) == 1:
        blocks = labels[None]
    for block, block_labels in enumerate(blocks):
        domain = (path_text(file.stem),) * named + (str(block + 1),) * (len(blocks) > 1)
        for number, label in enumerate(block_labels.tolist()):
            row = block * len(block_labels) + number
            read, origin = partial(_png, images[row]), f"{file}[{row}]"
            yield Item(domain, f"{number:06}", numbering.label(label, origin), read, origin)


def _load(file: Path) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.load(file, mmap_mode="r")
    except FileNotFoundError:
        raise InputError(f"there is no {file}") from None
    except (ValueError, EOFError):
        raise InputError(f"{file} is cut short, or is no plain NumPy array") from None
    return array


def _png(pixels: NDArray[np.uint8]) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG")
    return buffer.getvalue()
