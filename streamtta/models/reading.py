"""This module reads a checkpoint, whoever wrote it, and never runs code from it."""

import argparse
import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from streamtta.errors import InputError, some
from streamtta.files import read_text
from streamtta.models import architectures, huggingface
from streamtta.models.checkpoints import Checkpoint, Weights, from_content
from streamtta.models.fitting import TOP_LEVEL, WRAPPER_CONSTANT
from streamtta.models.processors import Published, timm_preprocessing

_SHOT_FILES = ("source_F.pt", "source_B.pt", "source_C.pt")
_HUB_FILES = ("model.safetensors", "pytorch_model.bin", "config.json")
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")

# Training scripts often store their arguments and a best score beside the weights.
_NUMPY_SCALAR = np.float64().__reduce__()[0]
_HARMLESS_TYPES: list[Any] = [
    argparse.Namespace,
    torch.torch_version.TorchVersion,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
]


def read_checkpoint(path: Path, key: str | None = None, arch: str | None = None) -> Checkpoint:
    """Read a file or folder. `key` chooses among several sets of weights in a file."""
    if key is not None and path.is_dir():
        raise InputError(f"`weights` chooses within a file, and {path} is a folder")
    if path.name in _SHOT_FILES:
        return _read_shot(path.parent)
    if path.is_dir():
        return _read_hub(path) if (path / "config.json").is_file() else _read_shot(path)
    if arch is None and path.name in _HUB_FILES and path.with_name("config.json").is_file():
        return _read_hub(path.parent)
    content = _load(path)
    if "streamtta_format" not in content:
        return Checkpoint(_find_weights(content, path, key))
    if key not in (None, "state_dict"):
        raise InputError(f"{path} holds one set of weights, and none under {key!r}")
    return from_content(content, path)


def _load(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"there is no checkpoint at {path}")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with (
            torch.serialization.safe_globals(_HARMLESS_TYPES),
            warnings.catch_warnings(action="ignore"),  # on TorchScript, which it goes on to refuse
        ):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a foreign file can trip the unpickler in any way
        raise InputError(_why_unreadable(path, error)) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}; save `model.state_dict()`")
    return content


def _why_unreadable(path: Path, error: Exception) -> str:
    advice = "save only the weights, with `torch.save(model.state_dict(), path)`"
    if kind := _kind_of_graph(path):
        return f"{path} is {kind}, whose layers cannot be adapted; {advice}, and set `arch`"
    if pickled := re.search(r"GLOBAL (\S+)", str(error)):
        return f"{path} holds a pickled {pickled[1]}, and unpickling could run code; {advice}"
    with path.open("rb") as file:
        start = file.read(40)
    return (
        f"{path} is not a whole PyTorch or safetensors checkpoint ({path.stat().st_size:,} bytes, "
        f"starting {start!r}); check the path, or fetch the file again"
    )


def _kind_of_graph(path: Path) -> str | None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in members:
            return "a TorchScript graph"
        if members & {"archive_format", "serialized_exported_program.json"}:
            return "a graph from `torch.export`"
    foreign = path.suffix in (".onnx", ".h5", ".keras", ".tflite", ".pb")
    return f"a graph in the {path.suffix} format" if foreign else None


def _tensors(content: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors at any depth, under dotted names without DataParallel's or compile's."""
    if isinstance(content, Tensor):
        yield re.sub(r"^(module\.|_orig_mod\.)+", "", prefix[:-1]), content
    elif isinstance(content, dict):
        for name, value in content.items():
            yield from _tensors(value, f"{prefix}{name}.")


def _find_weights(content: dict[str, Any], path: Path, key: str | None = None) -> Weights:
    sets = [
        name for name, value in content.items() if isinstance(value, dict) and any(_tensors(value))
    ]
    usual = next((name for name in _USUAL_KEYS if name in sets), None)
    weights = dict(_tensors(content[usual] if usual else content))
    if key is not None and key != TOP_LEVEL:
        start = f"{key.rstrip('.')}."
        for named in dict(_tensors(content)), weights:
            if chosen := {
                n.removeprefix(start): t for n, t in named.items() if n.startswith(start)
            }:
                # A wrapper's normalisation applies to whichever set is chosen.
                beside = (name for name in named if not name.startswith(start))
                return {n: named[n] for n in filter(WRAPPER_CONSTANT.fullmatch, beside)} | chosen
        known = dict.fromkeys(name.partition(".")[0] for name in [*map(str, content), *weights])
        raise InputError(f"{path} has no weights under {key!r}; it holds {some(list(known), 8)}")
    if not weights:
        raise InputError(
            f"{path} holds {some(list(content)) or 'nothing'}, but no state dict; "
            "save `model.state_dict()`, bare or under the key `state_dict`"
        )
    if usual and (
        rivals := [
            name for name in sets if name != usual and _is_rival(name, content[name], weights)
        ]
    ):
        raise InputError(
            f"{path} holds weights under `{usual}` and under `{'`, `'.join(map(str, rivals))}`. "
            f"Choose with the model's `weights: {usual}` or `weights: {rivals[0]}`"
        )
    return weights


def _is_rival(key: object, content: Any, weights: Weights) -> bool:
    """Tell whether a part of a file holds other weights for the same network."""
    other, last = dict(_tensors(content)), next(reversed(weights))
    if other.keys() == weights.keys():
        return not all(torch.equal(other[name], weights[name]) for name in weights)
    is_average = re.search(r"(?<![a-z])(ema|swa)(?![a-z])", str(key).lower())
    return bool(is_average) or any(name.endswith(last) for name in other)


def _read_shot(folder: Path) -> Checkpoint:
    """Read SHOT's three files, or UCon-SFDA's two, into AdaContrast's layout."""
    paths = [folder / name for name in _SHOT_FILES]
    backbone, neck, head = (_find_weights(_load(p), p) if p.is_file() else {} for p in paths)
    if "bottle.weight" in backbone:  # it holds the bottleneck too, and the ResNet a second time
        neck = {n: t for n, t in backbone.items() if n.startswith(("bottle.", "bn."))}
        others = ("bottle.", "bn.", "feature_layers.")
        backbone = {n: t for n, t in backbone.items() if not n.startswith(others)}
    if missing := [
        p.name for p, part in zip(paths, (backbone, neck, head), strict=True) if not part
    ]:
        raise InputError(
            f"{folder} has no config.json from `save_pretrained`, and is no SHOT checkpoint: it "
            f"lacks {some(missing)}"
        )
    weights = {f"encoder.0.{name}": tensor for name, tensor in backbone.items()}
    for name, tensor in neck.items():
        layer, _, part = name.partition(".")
        weights[f"encoder.1.{part}" if layer == "bn" else f"encoder.0.fc.{part}"] = tensor
    return Checkpoint(weights | head)


def _read_hub(folder: Path) -> Checkpoint:
    """Read a folder from `save_pretrained`, or from timm's `save_for_hf`."""
    try:
        config = json.loads(read_text(folder / "config.json"))
    except ValueError as error:
        raise InputError(f"{folder / 'config.json'} is not JSON: {error}") from None
    if "architecture" in config and "model_type" not in config:
        file = next((folder / n for n in _HUB_FILES[:2] if (folder / n).is_file()), None)
        file = file or folder / _HUB_FILES[0]
        return Checkpoint(
            _find_weights(_load(file), file),
            f"timm/{config['architecture']}",
            published=Published(timm_preprocessing(config.get("pretrained_cfg", config))),
            arguments=config.get("model_args", {})
            | {key: config[key] for key in ("global_pool",) if key in config},
            labels=tuple(config.get("label_names", ())) or None,
        )
    network, published = architectures.published(f"transformers/{folder}")
    return Checkpoint(
        network.state_dict(),
        f"transformers/{config['model_type']}",
        published=published,
        config=huggingface.config_of(network),
        labels=huggingface.labels_of(network),
    )
