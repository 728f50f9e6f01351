"""This module reads a checkpoint, whoever wrote it, and never runs code from it."""

import argparse
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from streamtta.errors import InputError, some, under
from streamtta.files import read_text
from streamtta.models import architectures, huggingface
from streamtta.models.checkpoints import Checkpoint, Weights, from_content
from streamtta.models.dry_run import stored_size, take_size
from streamtta.models.networks import BottleneckNet, replace_head
from streamtta.models.processors import Published, timm_preprocessing
from streamtta.vision.views import Size

# MERGED fitting.py: This module builds the network that a checkpoint's weights belong to, and matches their names.


TOP_LEVEL = "."
"""As the model's `weights`, this chooses the weights that have no prefix."""
WRAPPER_CONSTANT = re.compile(r"(?!running_)(\w*norm\w*\.)?(\w*_)?(mean|std|mu|sigma)")
"""The names under which a wrapper keeps its normalisation."""

_ROBUSTBENCH_CONSTANTS = ("normalize.mean", "normalize.std")
_BACKBONE = "encoder.0."
_WRAPPERS = re.compile(r"(?<![^.])((module|_orig_mod)\.)+")
_TRAINING_STATE = re.compile(
    r"(?<![a-z])(loss|criteri|metric|acc|opt(im|\b)|sched|scaler|rng|epoch|step|best|n_averaged)"
)
_TRIAL_CLASSES = 1000


def load_network(
    arch: str, checkpoint: Checkpoint, path: Path, size: Size | None, key: str | None = None
) -> tuple[nn.Module, Published, dict[str, Any]]:
    """Return the network, its published preprocessing, and the arguments that it was built with.

    `size` is that of the images, if it is known. `key` is the model's `weights`.
    """
    arguments = dict(checkpoint.arguments)

    def build(classes: int) -> tuple[nn.Module, Published]:
        with under("arch"):
            return architectures.untrained(arch, classes, arguments, checkpoint.config)

    network, published = build(_TRIAL_CLASSES)
    with under("checkpoint"):
        weights, constants = _as_named_by(network, checkpoint.weights, path, key)
    if architectures.unstored_arguments(network):
        if "transform_input" not in arguments:
            raise InputError(
                f"{path} does not say whether {arch} was built with `transform_input`. Set the "
                "model's `arguments: {transform_input: true}` if it began as torchvision's "
                "published weights, and otherwise false",
                at=("checkpoint",),
            )
        if not any("aux" in name.lower() for name in weights):
            arguments["aux_logits"] = False
    classes = (
        _TRIAL_CLASSES if _adds_bottleneck(weights, network) else _stored_classes(network, weights)
    )
    if classes != _TRIAL_CLASSES or arguments != checkpoint.arguments:
        network = build(classes)[0]
    network = _reshaped(network, weights, classes)

    if isinstance(network, huggingface.Logits) and weights.keys() - network.state_dict().keys():
        weights = huggingface.renamed(network, weights)
    differences = _differences(network, weights)
    for side in filter(None, [stored_size(network, weights), size] if differences else []):
        with suppress(InputError, RuntimeError, AssertionError):
            if is_timm := architectures.library_of(arch) == "timm":
                arguments["img_size"] = side[0] if side[0] == side[1] else list(side)
            other = _reshaped(build(classes)[0], weights, classes)
            if (is_timm or take_size(other, side)) and not _differences(other, weights):
                network, differences = other, []
                break
    if differences:
        raise InputError(
            f"{path} does not fit {arch}: {'; '.join(differences)}. Check `arch` and its "
            "`arguments`; where the two libraries share a name, choose with timm/NAME or "
            "torchvision/NAME",
            at=("checkpoint",),
        )
    state = network.state_dict()  # it carries the layers' versions, without which MNASNet refuses
    state.update(weights)
    network.load_state_dict(state)
    if isinstance(network, BottleneckNet) and published.preprocessing.resize:
        reason = f"{path} has a bottleneck head, so it was not trained by {arch}'s library"
        published = published.lacking(f"{reason}, and it does not say at what size", "resize")
    published = architectures.at_own_size(published, network)
    return network, _with_constants(published, constants, path), arguments


def _with_constants(published: Published, constants: Weights, path: Path) -> Published:
    """Use RobustBench's normalisation. How another wrapper applied its constants is not known."""
    values = {
        name: tuple(round(value, 7) for value in tensor.flatten().tolist())
        for name, tensor in constants.items()
    }
    if {name: len(each) for name, each in values.items()} == dict.fromkeys(
        _ROBUSTBENCH_CONSTANTS, 3
    ):
        stored: dict[str, Any] = {name.partition(".")[2]: each for name, each in values.items()}
        return replace(published, preprocessing=replace(published.preprocessing, **stored))
    if values:
        held = " and ".join(f"{name} {list(each)}" for name, each in values.items())
        reason = f"{path} holds {held} beside the network, and does not say how they were applied"
        return published.lacking(reason, "normalize")
    return published


def _as_named_by(
    network: nn.Module, weights: Weights, path: Path, key: str | None
) -> tuple[Weights, Weights]:
    """Return the weights under the network's own names, and a wrapper's normalisation constants."""
    names = network.state_dict().keys()
    if weights.keys() <= names:
        return weights, {}
    weights = {n if n in names else _WRAPPERS.sub("", n): t for n, t in weights.items()}
    inner = "model." if isinstance(network, huggingface.Logits) else ""
    fitting = _best_prefixes({name.removeprefix(inner) for name in names}, weights)
    outer = [prefix.removesuffix(f"{_BACKBONE}{inner}") for prefix in fitting]
    if bottleneck := fitting[0] != outer[0] and f"{outer[0]}encoder.1.weight" in weights:
        fitting, inner = outer, ""
    prefix = min(fitting, key=len)
    outside = f"{key}." if key not in (None, TOP_LEVEL) else ""
    if len(fitting) > 1 and not (key == TOP_LEVEL and prefix == ""):
        choices = [each.rstrip(".") or TOP_LEVEL for each in sorted(fitting)]
        raise InputError(
            f"{path} holds several sets of weights that fit: {some(choices)}. Choose one, as with "
            f"the model's `weights: {outside}{choices[-1]}`"
            + f"; `{TOP_LEVEL}` is the set without a prefix"
            * (prefix == "")
        )
    unchosen = tuple(each for each in fitting if each != prefix)
    buffers = dict(network.named_buffers())
    own: Weights = {}
    constants: Weights = {}
    strangers = []
    for stored, tensor in weights.items():
        name, is_inside = inner + stored.removeprefix(prefix), stored.startswith(prefix)
        if is_inside and name in names:
            own[name] = tensor
        elif is_inside and name in buffers:  # the network has it already, outside its state dict
            own |= {} if torch.equal(tensor, buffers[name]) else {name: tensor}
        elif stored.startswith(unchosen) or (bottleneck and name.startswith("classifier_q.")):
            continue  # CNG-SFDA stores its head twice
        elif tensor.numel() in (1, 3) and WRAPPER_CONSTANT.fullmatch(stored.rpartition(".")[2]):
            constants[stored.removeprefix(prefix)] = tensor
        elif _is_training_state(stored, prefix):
            continue
        elif is_inside:
            own[name] = tensor
        else:
            strangers.append(stored)
    if strangers:
        raise InputError(
            f"{path} also holds {some(strangers, 3)}, which are no part of this architecture. If "
            "the model needs them, register its class as an architecture. If not, leave them out "
            f"with the model's `weights: {outside}{prefix.rstrip('.')}`"
        )
    return _with_weight_norm(own) if bottleneck else own, constants


def _is_training_state(name: str, prefix: str) -> bool:
    """Tell whether a tensor beside the network at `prefix` is one that only training needs."""
    parts = zip_longest(name.split("."), prefix.split("."), fillvalue="")
    branch = next((own for own, networks in parts if own != networks), "")
    return bool(_TRAINING_STATE.search(branch.lower()))


def _best_prefixes(names: set[str], weights: Weights) -> list[str]:
    """Return the prefixes after which the most of `names` are stored."""
    counts = Counter(
        name[: dot.end()]
        for name in weights
        for dot in re.finditer(r"^|\.", name)
        if name[dot.end() :] in names
    )
    most = max(counts.values(), default=0)
    best = [prefix for prefix, count in counts.items() if count == most]
    return best if most > 2 or most == len(names) else [""]  # any layer has a weight and a bias


def _with_weight_norm(weights: Weights) -> Weights:
    """The classifier after a bottleneck may be stored plain, or by torch's newer weight norm."""
    for number, name in enumerate(("fc.weight_g", "fc.weight_v")):
        if (stored := f"fc.parametrizations.weight.original{number}") in weights:
            weights[name] = weights.pop(stored)
    if (plain := weights.pop("fc.weight", None)) is not None:
        weights |= {"fc.weight_g": plain.norm(dim=1, keepdim=True), "fc.weight_v": plain}
        weights.setdefault("fc.bias", torch.zeros(len(plain)))
    return weights


def _adds_bottleneck(weights: Weights, network: nn.Module) -> bool:
    """Tell whether the weights are those of a `BottleneckNet` around the network."""
    added = {"fc.weight_v", "encoder.1.weight"}
    return added <= weights.keys() and not added <= network.state_dict().keys()


def _stored_classes(network: nn.Module, weights: Weights) -> int:
    """Count the stored classes, where the built network has the trial number of them."""
    for name, built in reversed(network.state_dict().items()):
        if name in weights and hasattr(built, "shape"):
            for ours, theirs in zip(built.shape, weights[name].shape, strict=False):
                if ours == _TRIAL_CLASSES != theirs:
                    return theirs
    return _TRIAL_CLASSES


def _reshaped(network: nn.Module, weights: Weights, classes: int) -> nn.Module:
    """Repeat what users change by hand: a grey first layer, a bottleneck, or one head of two."""
    prefix = _BACKBONE if _adds_bottleneck(weights, network) else ""
    layers = {
        name: (layer, weights[f"{prefix}{name}.weight"])
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and f"{prefix}{name}.weight" in weights
    }
    for layer, stored in layers.values():
        if (
            isinstance(layer, nn.Conv2d)
            and layer.weight.shape[1] == 3
            and stored.shape[1:2] == (1,)
        ):
            layer.in_channels, layer.weight = 1, nn.Parameter(layer.weight[:, :1].detach().clone())
    if prefix:
        classes, width = weights["fc.weight_v"].shape
        wide = [name for name, (_, stored) in layers.items() if len(stored) == width]
        heads = [name for name in wide if len(layers[name][0].weight) != width]
        return BottleneckNet(network, classes, width, heads or wide[-1:] or list(layers)[-1:])
    for name, (layer, stored) in layers.items():
        if len(layer.weight) == classes and len(stored) == _TRIAL_CLASSES != classes:
            replace_head(network, name, _TRIAL_CLASSES)
    return network


def _differences(network: nn.Module, found: Weights) -> list[str]:
    expected = network.state_dict()
    missing = [
        name for name in expected if name not in found and not name.endswith("batches_tracked")
    ]
    extra = [name for name in found if name not in expected]
    reshaped = [
        f"{name} ({list(found[name].shape)}, not {list(tensor.shape)})"
        for name, tensor in expected.items()
        if name in found and hasattr(tensor, "shape") and found[name].shape != tensor.shape
    ]
    kinds = {"it lacks": missing, "it also holds": extra, "shapes differ in": reshaped}
    return [f"{kind} {some(names, 3)}" for kind, names in kinds.items() if names]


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
