"""This module defines streamtta's own checkpoints. docs/models.md gives their format."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from streamtta.errors import InputError
from streamtta.files import atomic_write, check_format
from streamtta.migrate.small_formats import upgrade_checkpoint
from streamtta.models.processors import Published
from streamtta.vision.preprocessing import Preprocessing

FORMAT = 3
_PLAIN_KEYS = ("arch", "class_names", "arguments", "config", "features", "labels", "subset")

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    """Weights, and as much as the file tells about them. `SourceModel` explains the fields."""

    weights: Weights
    arch: str | None = None
    preprocessing: Preprocessing | None = None
    class_names: tuple[str, ...] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    """The configuration of a `transformers` network."""
    features: str | None = None
    labels: tuple[str, ...] | None = None
    subset: tuple[int, ...] | None = None
    answering: tuple[Weights, ...] = ()
    """Where `weights` are a student's: those of the networks whose mean logits are the answer."""
    published: Published | None = None
    """The preprocessing that a library saved beside the weights. It is read, and never written."""


def digest_of(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        if isinstance(tensor, Tensor):
            digest.update(name.encode())
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def to_content(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the checkpoint as tensors and plain values."""
    return {
        "streamtta_format": FORMAT,
        **{key: getattr(checkpoint, key) for key in _PLAIN_KEYS},
        "preprocessing": checkpoint.preprocessing and asdict(checkpoint.preprocessing),
        "answering": tuple(map(_on_cpu, checkpoint.answering)),
        "state_dict": _on_cpu(checkpoint.weights),
    }


def _on_cpu(weights: Weights) -> Weights:
    return {
        name: value.detach().cpu().contiguous() if isinstance(value, Tensor) else value
        for name, value in weights.items()
    }


def from_content(content: dict[str, Any], path: Path) -> Checkpoint:
    try:
        content = upgrade_checkpoint(content)
        check_format(path, content["streamtta_format"], FORMAT)
        return Checkpoint(
            content["state_dict"],
            preprocessing=content["preprocessing"] and Preprocessing(**content["preprocessing"]),
            answering=content["answering"],
            **{key: content[key] for key in _PLAIN_KEYS},
        )
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not a checkpoint as streamtta writes them ({error})") from None


def is_checkpoint(path: Path) -> bool:
    """Tell whether streamtta wrote this file as a checkpoint. A foreign file may raise."""
    return "streamtta_format" in torch.load(path, "cpu", weights_only=True, mmap=True)


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with atomic_write(path) as file:
        torch.save(to_content(checkpoint), file)
