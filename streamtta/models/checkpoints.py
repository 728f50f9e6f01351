"""Our checkpoint files. docs/models.md gives their format."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from streamtta.errors import InputError
from streamtta.files import atomic_write, check_format
from streamtta.vision.preprocessing import Preprocessing

FORMAT = 2
_SINCE_FORMAT_2 = ("arguments", "config", "features", "labels", "subset", "answering")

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
    """Of a `transformers` network."""
    features: str | None = None
    labels: tuple[str, ...] | None = None
    subset: tuple[int, ...] | None = None
    answering: tuple[Weights, ...] = ()
    """Where `weights` are a student's: those of the networks whose mean logits are the answer."""


def digest_of(weights: Weights) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        if isinstance(tensor, Tensor):
            digest.update(name.encode())
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def to_content(checkpoint: Checkpoint) -> dict[str, Any]:
    """As tensors and plain values, in the oldest format that holds them all."""
    later = {key: value for key in _SINCE_FORMAT_2 if (value := getattr(checkpoint, key))}
    if checkpoint.answering:
        later["answering"] = tuple(map(_on_cpu, checkpoint.answering))
    usual = checkpoint.preprocessing or Preprocessing()
    oblong = isinstance(usual.resize, tuple) or isinstance(usual.crop, tuple)
    return {
        "streamtta_format": 2 if later or oblong or usual.bgr or usual.truncate_crop else 1,
        "arch": checkpoint.arch,
        "preprocessing": checkpoint.preprocessing and checkpoint.preprocessing.as_dict(),
        "class_names": checkpoint.class_names,
        **later,
        "state_dict": _on_cpu(checkpoint.weights),
    }


def _on_cpu(weights: Weights) -> Weights:
    return {
        name: value.detach().cpu().contiguous() if isinstance(value, Tensor) else value
        for name, value in weights.items()
    }


def from_content(content: dict[str, Any], path: Path) -> Checkpoint:
    if content["streamtta_format"] != 1:
        check_format(path, content["streamtta_format"], FORMAT)
    try:
        return Checkpoint(
            content["state_dict"],
            content["arch"],
            content["preprocessing"] and Preprocessing(**content["preprocessing"]),
            content["class_names"],
            **{key: content[key] for key in _SINCE_FORMAT_2 if key in content},
        )
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not a checkpoint as streamtta writes them ({error})") from None


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with atomic_write(path) as file:
        torch.save(to_content(checkpoint), file)
