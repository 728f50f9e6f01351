"""This module reads and writes checkpoints, and loads their weights into a network.

Loading has two steps. `read_checkpoint` reads a file or folder, whatever program wrote it, and
never runs code from it. `load_network` then builds the architecture that the weights belong to, and
matches the weights' names with the network's. docs/models.md lists the layouts that are understood,
and describes the format that `write_checkpoint` writes.
"""

import argparse
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from streamtta.errors import InputError, first_few, under_keys
from streamtta.files import atomic_write, check_format, read_text
from streamtta.migrate.small_formats import upgrade_checkpoint
from streamtta.models import architectures, huggingface
from streamtta.models.copies import Weights, load_weights
from streamtta.models.library_preprocessing import LibraryPreprocessing, timm_preprocessing
from streamtta.models.networks import BottleneckNet, replace_head
from streamtta.models.position_embeddings import adapt_to_image_size, stored_image_size
from streamtta.vision.preprocessing import Preprocessing
from streamtta.vision.views import Size

FORMAT = 3
_PLAIN_KEYS = ("arch", "class_names", "arguments", "config", "features", "labels", "subset")
"""These fields of `Checkpoint` are stored without conversion."""

_SHOT_FILES = ("source_F.pt", "source_B.pt", "source_C.pt")
_HUB_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_HUB_FILES = (*_HUB_WEIGHTS, "config.json")
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net")
"""Training scripts usually store their state dict under one of these keys."""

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

_TOP_LEVEL = "."
"""This value of the model's `weights` chooses the weights that have no prefix."""
_NORMALIZATION_NAME = re.compile(r"(?!running_)(\w*norm\w*\.)?(\w*_)?(mean|std|mu|sigma)")
"""A module that wraps the network keeps its normalisation constants under names like these."""
_ROBUSTBENCH_CONSTANTS = {"normalize.mean", "normalize.std"}
_BACKBONE_PREFIX = "encoder.0."
"""In a `BottleneckNet`, the names of the backbone's weights start with this."""
_WRAPPER_PREFIXES = re.compile(r"(?<![^.])((module|_orig_mod)\.)+")
"""DataParallel and torch.compile put these parts into the names of weights."""
_TRAINING_STATE_NAME = re.compile(
    r"(?<![a-z])(loss|criteri|metric|acc|opt(im|\b)|sched|scaler|rng|epoch|step|best|n_averaged)"
)
"""Tensors with names like these are needed only in training."""
_PLACEHOLDER_CLASSES = 1000
"""A network is first built with this many classes, to see which of its shapes depend on them."""


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint holds weights, and whatever else its file says about the model.

    The fields that have no docstring here are explained in `SourceModel`.
    """

    weights: Weights
    arch: str | None = None
    preprocessing: Preprocessing | None = None
    class_names: tuple[str, ...] | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] | None = None
    """A `transformers` network is built from this configuration."""
    features: str | None = None
    labels: tuple[str, ...] | None = None
    subset: tuple[int, ...] | None = None
    answering: tuple[Weights, ...] = ()
    """If other networks give the answers, as a teacher does, these are their weights."""
    published: LibraryPreprocessing | None = None
    """A library saved this preprocessing beside the weights. streamtta never writes it."""


def read_checkpoint(path: Path, key: str | None = None, arch: str | None = None) -> Checkpoint:
    """Read a checkpoint from a file or folder.

    `key` is the model's setting `weights`, which chooses among several sets of weights in a file.
    """
    if key is not None and path.is_dir():
        raise InputError(f"`weights` chooses within a file, and {path} is a folder")
    if path.name in _SHOT_FILES:
        return _read_shot_folder(path.parent)
    if (path / "config.json").is_file():
        return _read_hub_folder(path)
    if path.is_dir():
        return _read_shot_folder(path)
    if arch is None and path.name in _HUB_FILES and path.with_name("config.json").is_file():
        return _read_hub_folder(path.parent)
    content = _read_file(path)
    if "streamtta_format" not in content:
        return Checkpoint(_find_weights(content, path, key))
    if key not in (None, "state_dict"):
        raise InputError(f"{path} holds one set of weights, and none under {key!r}")
    return checkpoint_from_dict(content, path)


def load_network(
    arch: str, checkpoint: Checkpoint, path: Path, size: Size | None, key: str | None = None
) -> tuple[nn.Module, LibraryPreprocessing, dict[str, Any]]:
    """Build `arch` and load the checkpoint's weights into it.

    Return the network, its library's preprocessing, and the arguments that it was built with.
    `size` is the size of the images, if it is known, and `key` is the setting `weights`. `path` is
    used only in messages.
    """
    arguments = dict(checkpoint.arguments)

    def build(classes: int) -> tuple[nn.Module, LibraryPreprocessing]:
        with under_keys("arch"):
            return architectures.build_untrained(arch, classes, arguments, checkpoint.config)

    network, published = build(_PLACEHOLDER_CLASSES)
    with under_keys("checkpoint"):
        weights, constants = _match_names(network, checkpoint.weights, path, key)
    if architectures.unstored_arguments(network):  # The network is Inception or GoogLeNet.
        if "transform_input" not in arguments:
            raise InputError(
                f"{path} does not say whether {arch} was built with `transform_input`. Set the "
                "model's `arguments: {transform_input: true}` if it began as torchvision's "
                "published weights, and otherwise false",
                at=("checkpoint",),
            )
        if not any("aux" in name.lower() for name in weights):
            arguments["aux_logits"] = False
    classes = _stored_classes(network, weights)
    if classes != _PLACEHOLDER_CLASSES or arguments != checkpoint.arguments:
        network = build(classes)[0]
    network = _match_structure(network, weights, classes)

    has_foreign_names = weights.keys() - network.state_dict().keys()
    if has_foreign_names and isinstance(network, huggingface.TransformersClassifier):
        weights = huggingface.upgrade_weight_names(network, weights)
    differences = _differences(network, weights)
    if differences:  # The weights may be those of a vision transformer for another image size.
        is_timm = architectures.library_of(arch) == "timm"
        for sides in filter(None, [stored_image_size(network, weights), size]):
            with suppress(InputError, RuntimeError, AssertionError):
                if is_timm:
                    arguments["img_size"] = sides[0] if sides[0] == sides[1] else list(sides)
                resized = _match_structure(build(classes)[0], weights, classes)
                has_size = is_timm or adapt_to_image_size(resized, sides)
                if has_size and not _differences(resized, weights):
                    network, differences = resized, []
                    break
    if differences:
        raise InputError(
            f"{path} does not fit {arch}: {'; '.join(differences)}. Check `arch` and its "
            "`arguments`; where the two libraries share a name, choose with timm/NAME or "
            "torchvision/NAME",
            at=("checkpoint",),
        )
    load_weights(network, weights)
    if isinstance(network, BottleneckNet) and published.preprocessing.resize:
        reason = f"{path} has a bottleneck head, so it was not trained by {arch}'s library"
        published = published.requiring(f"{reason}, and it does not say at what size", "resize")
    published = architectures.check_input_size(published, network)
    return network, _with_stored_normalization(published, constants, path), arguments


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    with atomic_write(path) as file:
        torch.save(checkpoint_to_dict(checkpoint), file)


def is_checkpoint(path: Path) -> bool:
    """Return whether streamtta wrote this file as a checkpoint. Other files may raise an error."""
    return "streamtta_format" in torch.load(path, "cpu", weights_only=True, mmap=True)


def checkpoint_to_dict(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the checkpoint as a dict of tensors and plain values, for `torch.save`."""
    return {
        "streamtta_format": FORMAT,
        **{key: getattr(checkpoint, key) for key in _PLAIN_KEYS},
        "preprocessing": checkpoint.preprocessing and asdict(checkpoint.preprocessing),
        "answering": tuple(map(_on_cpu, checkpoint.answering)),
        "state_dict": _on_cpu(checkpoint.weights),
    }


def checkpoint_from_dict(content: dict[str, Any], path: Path) -> Checkpoint:
    """Reverse `checkpoint_to_dict`, upgrading older formats. `path` is only for messages."""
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


def _on_cpu(weights: Weights) -> Weights:
    return {
        name: value.detach().cpu().contiguous() if isinstance(value, Tensor) else value
        for name, value in weights.items()
    }


# The next functions read files for `read_checkpoint`.


def _read_file(path: Path) -> dict[str, Any]:
    """Read a dict from a file, unpickling only tensors and plain values."""
    if not path.is_file():
        raise InputError(f"there is no checkpoint at {path}")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with (
            torch.serialization.safe_globals(_HARMLESS_TYPES),
            warnings.catch_warnings(action="ignore"),  # Torch warns before refusing TorchScript.
        ):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A foreign file can make the unpickler raise anything.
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
    """Describe the kind of exported graph in the file, or return None if it holds no graph."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = {name.rpartition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in members:
            return "a TorchScript graph"
        if members & {"archive_format", "serialized_exported_program.json"}:
            return "a graph from `torch.export`"
    foreign = path.suffix in (".onnx", ".h5", ".keras", ".tflite", ".pb")
    return f"a graph in the {path.suffix} format" if foreign else None


def _find_weights(content: dict[str, Any], path: Path, key: str | None = None) -> Weights:
    """Return the state dict in a file's content. If there are several, `key` must choose."""
    sets = [
        name
        for name, value in content.items()
        if isinstance(value, dict) and any(_named_tensors(value))
    ]
    usual = next((name for name in _STATE_DICT_KEYS if name in sets), None)
    weights = dict(_named_tensors(content[usual] if usual else content))
    if key is not None and key != _TOP_LEVEL:
        return _weights_under(key, content, weights, path)
    if not weights:
        raise InputError(
            f"{path} holds {first_few(list(content)) or 'nothing'}, but no state dict; "
            "save `model.state_dict()`, bare or under the key `state_dict`"
        )
    others = [name for name in sets if name != usual] if usual else []
    if alternatives := [name for name in others if _is_another_set(name, content[name], weights)]:
        listed = ", ".join(f"`{name}`" for name in alternatives)
        raise InputError(
            f"{path} holds weights under `{usual}` and under {listed}. "
            f"Choose with the model's `weights: {usual}` or `weights: {alternatives[0]}`"
        )
    return weights


def _weights_under(key: str, content: dict[str, Any], state_dict: Weights, path: Path) -> Weights:
    """Return the weights under `key`, which is a key of the file or a prefix in its state dict."""
    prefix = f"{key.rstrip('.')}."
    for tensors in dict(_named_tensors(content)), state_dict:
        chosen, constants = {}, {}
        for name, tensor in tensors.items():
            if name.startswith(prefix):
                chosen[name.removeprefix(prefix)] = tensor
            elif _NORMALIZATION_NAME.fullmatch(name):  # These apply to whichever set is chosen.
                constants[name] = tensor
        if chosen:
            return constants | chosen
    known = dict.fromkeys(name.partition(".")[0] for name in [*map(str, content), *state_dict])
    raise InputError(f"{path} has no weights under {key!r}; it holds {first_few(list(known), 8)}")


def _named_tensors(content: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors at any depth under dotted names, without a leading `module.`.

    A leading `_orig_mod.` from torch.compile is dropped too.
    """
    if isinstance(content, Tensor):
        yield re.sub(r"^(module\.|_orig_mod\.)+", "", prefix[:-1]), content
    elif isinstance(content, dict):
        for name, value in content.items():
            yield from _named_tensors(value, f"{prefix}{name}.")


def _is_another_set(key: object, content: Any, weights: Weights) -> bool:
    """Return whether an item of the file holds a second, different set of the network's weights."""
    other, last = dict(_named_tensors(content)), next(reversed(weights))
    if other.keys() == weights.keys():
        return not all(torch.equal(other[name], weights[name]) for name in weights)
    is_average = re.search(r"(?<![a-z])(ema|swa)(?![a-z])", str(key).lower())
    return bool(is_average) or any(name.endswith(last) for name in other)


def _read_shot_folder(folder: Path) -> Checkpoint:
    """Read SHOT's three files, or UCon-SFDA's two, and name the weights as `BottleneckNet` does."""
    paths = [folder / name for name in _SHOT_FILES]
    backbone, neck, head = (_find_weights(_read_file(p), p) if p.is_file() else {} for p in paths)
    if "bottle.weight" in backbone:
        # UCon-SFDA's backbone file also holds the bottleneck, and a second copy of the ResNet.
        neck = {n: t for n, t in backbone.items() if n.startswith(("bottle.", "bn."))}
        others = ("bottle.", "bn.", "feature_layers.")
        backbone = {n: t for n, t in backbone.items() if not n.startswith(others)}
    parts = zip(_SHOT_FILES, (backbone, neck, head), strict=True)
    if missing := [name for name, part in parts if not part]:
        raise InputError(
            f"{folder} has no config.json from `save_pretrained`, and is not a SHOT checkpoint: "
            f"it lacks {first_few(missing)}"
        )
    weights = {f"encoder.0.{name}": tensor for name, tensor in backbone.items()}
    for name, tensor in neck.items():
        layer, _, part = name.partition(".")
        weights[f"encoder.1.{part}" if layer == "bn" else f"encoder.0.fc.{part}"] = tensor
    return Checkpoint(weights | head)


def _read_hub_folder(folder: Path) -> Checkpoint:
    """Read a folder from `save_pretrained`, or from timm's `save_for_hf`."""
    try:
        config = json.loads(read_text(folder / "config.json"))
    except ValueError as error:
        raise InputError(f"{folder / 'config.json'} is not JSON: {error}") from None
    if "architecture" in config and "model_type" not in config:  # timm wrote the folder.
        files = [folder / name for name in _HUB_WEIGHTS]
        file = next(filter(Path.is_file, files), files[0])
        preprocessing = timm_preprocessing(config.get("pretrained_cfg", config))
        pooling = {"global_pool": config["global_pool"]} if "global_pool" in config else {}
        return Checkpoint(
            _find_weights(_read_file(file), file),
            f"timm/{config['architecture']}",
            published=LibraryPreprocessing(preprocessing),
            arguments=config.get("model_args", {}) | pooling,
            labels=tuple(config.get("label_names", ())) or None,
        )
    network, published = architectures.load_published(f"transformers/{folder}")
    return Checkpoint(
        network.state_dict(),
        f"transformers/{config['model_type']}",
        published=published,
        config=huggingface.config_of(network),
        labels=huggingface.labels_of(network),
    )


# The remaining functions match weights with a network for `load_network`.


def _match_names(
    network: nn.Module, weights: Weights, path: Path, key: str | None
) -> tuple[Weights, Weights]:
    """Return the weights under the network's own names, and any normalisation constants.

    The file has such constants if the network was saved inside a module that normalises its input.
    """
    names = network.state_dict().keys()
    if weights.keys() <= names:
        return weights, {}
    weights = {n if n in names else _WRAPPER_PREFIXES.sub("", n): t for n, t in weights.items()}

    # A stored name is `prefix` + the library's name. Our name is `own_prefix` + the library's name.
    own_prefix = "model." if isinstance(network, huggingface.TransformersClassifier) else ""
    prefixes = _best_prefixes({name.removeprefix(own_prefix) for name in names}, weights)
    outer = [prefix.removesuffix(f"{_BACKBONE_PREFIX}{own_prefix}") for prefix in prefixes]
    has_bottleneck = prefixes[0] != outer[0] and f"{outer[0]}encoder.1.weight" in weights
    if has_bottleneck:  # Keep the whole `BottleneckNet`, and not only its backbone.
        prefixes, own_prefix = outer, ""
    prefix = _choose_prefix(prefixes, path, key)
    other_prefixes = tuple(each for each in prefixes if each != prefix)

    buffers = dict(network.named_buffers())
    matched: Weights = {}
    constants: Weights = {}
    unexplained = []
    for stored, tensor in weights.items():
        name, is_inside = own_prefix + stored.removeprefix(prefix), stored.startswith(prefix)
        if is_inside and name in names:
            matched[name] = tensor
        elif is_inside and name in buffers:
            # The network does not save this buffer. Keep it if it differs, to report the mismatch.
            if not torch.equal(tensor, buffers[name]):
                matched[name] = tensor
        elif stored.startswith(other_prefixes):
            continue
        elif has_bottleneck and name.startswith("classifier_q."):
            continue  # CNG-SFDA stores its head twice.
        elif tensor.numel() in (1, 3) and _NORMALIZATION_NAME.fullmatch(stored.rpartition(".")[2]):
            constants[stored.removeprefix(prefix)] = tensor
        elif _is_training_state(stored, prefix):
            continue
        elif is_inside:
            matched[name] = tensor
        else:
            unexplained.append(stored)
    if unexplained:
        raise InputError(
            f"{path} also holds {first_few(unexplained, 3)}, which are not part of this "
            "architecture. If the model needs them, register its class as an architecture. If not, "
            f"leave them out with the model's `weights: {_narrowed_key(key, prefix.rstrip('.'))}`"
        )
    if has_bottleneck:
        matched = _with_weight_norm(matched)
    return matched, constants


def _choose_prefix(prefixes: list[str], path: Path, key: str | None) -> str:
    """Return the prefix of the weights to load. Raise an error if the user must choose it."""
    if len(prefixes) == 1:
        return prefixes[0]
    if key == _TOP_LEVEL and "" in prefixes:
        return ""
    choices = [prefix.rstrip(".") or _TOP_LEVEL for prefix in sorted(prefixes)]
    hint = f"; `{_TOP_LEVEL}` is the set without a prefix" if "" in prefixes else ""
    raise InputError(
        f"{path} holds several sets of weights that fit: {first_few(choices)}. Choose one, for "
        f"example with the model's `weights: {_narrowed_key(key, choices[-1])}`{hint}"
    )


def _narrowed_key(key: str | None, part: str) -> str:
    """Return the `weights` setting that narrows the user's `key` down to the prefix `part`."""
    return part if key in (None, _TOP_LEVEL) else f"{key}.{part}"


def _best_prefixes(names: set[str], weights: Weights) -> list[str]:
    """Return the prefixes under which the greatest number of `names` are stored."""
    counts = Counter(
        name[: dot.end()]
        for name in weights
        for dot in re.finditer(r"^|\.", name)
        if name[dot.end() :] in names
    )
    most = max(counts.values(), default=0)
    best = [prefix for prefix, count in counts.items() if count == most]
    # Two matching names prove nothing, since any layer has a weight and a bias.
    return best if most > 2 or most == len(names) else [""]


def _is_training_state(name: str, prefix: str) -> bool:
    """Return whether a tensor stored beside the network at `prefix` is needed only in training."""
    # Look only at the first dot-separated part of the name that differs from the prefix.
    parts = zip_longest(name.split("."), prefix.split("."), fillvalue="")
    branch = next((part for part, prefix_part in parts if part != prefix_part), "")
    return bool(_TRAINING_STATE_NAME.search(branch.lower()))


def _with_weight_norm(weights: Weights) -> Weights:
    """Convert the weights of the classifier after a bottleneck to those of `WeightNormLinear`.

    The classifier may have been stored as a plain linear layer, or by torch's newer weight
    normalisation.
    """
    for number, name in enumerate(("fc.weight_g", "fc.weight_v")):
        if (stored := f"fc.parametrizations.weight.original{number}") in weights:
            weights[name] = weights.pop(stored)
    if (plain := weights.pop("fc.weight", None)) is not None:
        weights |= {"fc.weight_g": plain.norm(dim=1, keepdim=True), "fc.weight_v": plain}
        weights.setdefault("fc.bias", torch.zeros(len(plain)))
    return weights


def _adds_bottleneck(weights: Weights, network: nn.Module) -> bool:
    """Return whether the weights are those of a `BottleneckNet` around this network."""
    added = {"fc.weight_v", "encoder.1.weight"}
    return added <= weights.keys() and not added <= network.state_dict().keys()


def _stored_classes(network: nn.Module, weights: Weights) -> int:
    """Return the number of classes in the weights. `network` must have `_PLACEHOLDER_CLASSES`."""
    if _adds_bottleneck(weights, network):  # The backbone's head will be replaced anyway.
        return _PLACEHOLDER_CLASSES
    for name, built in reversed(network.state_dict().items()):
        if name in weights and hasattr(built, "shape"):
            for ours, theirs in zip(built.shape, weights[name].shape, strict=False):
                if ours == _PLACEHOLDER_CLASSES and theirs != _PLACEHOLDER_CLASSES:
                    return theirs
    return _PLACEHOLDER_CLASSES


def _match_structure(network: nn.Module, weights: Weights, classes: int) -> nn.Module:
    """Repeat the changes that users make to a network by hand, as far as the weights show them.

    A user may have changed the first layer to take grey images, added a bottleneck, or replaced one
    of two heads.
    """
    prefix = _BACKBONE_PREFIX if _adds_bottleneck(weights, network) else ""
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
        # The bottleneck is the layer that has `width` outputs in the file, but not in `network`.
        wide = [name for name, (_, stored) in layers.items() if len(stored) == width]
        heads = [name for name in wide if len(layers[name][0].weight) != width]
        return BottleneckNet(network, classes, width, heads or wide[-1:] or list(layers)[-1:])
    if classes != _PLACEHOLDER_CLASSES:
        # A head that the user did not replace still has ImageNet's number of classes.
        for name, (layer, stored) in layers.items():
            if len(layer.weight) == classes and len(stored) == _PLACEHOLDER_CLASSES:
                replace_head(network, name, _PLACEHOLDER_CLASSES)
    return network


def _differences(network: nn.Module, found: Weights) -> list[str]:
    """Describe how the weights fail to fit the network. The list is empty if they fit."""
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
    return [f"{kind} {first_few(names, 3)}" for kind, names in kinds.items() if names]


def _with_stored_normalization(
    published: LibraryPreprocessing, constants: Weights, path: Path
) -> LibraryPreprocessing:
    """Return the preprocessing with the normalisation constants that the file holds, if any.

    Only RobustBench's constants can be applied. For any other wrapper the formula is unknown, so
    the user must set `normalize`.
    """
    values = {
        name: tuple(round(value, 7) for value in tensor.flatten().tolist())
        for name, tensor in constants.items()
    }
    if values.keys() == _ROBUSTBENCH_CONSTANTS and all(len(each) == 3 for each in values.values()):
        stored: dict[str, Any] = {name.partition(".")[2]: each for name, each in values.items()}
        return replace(published, preprocessing=replace(published.preprocessing, **stored))
    if values:
        held = " and ".join(f"{name} {list(each)}" for name, each in values.items())
        reason = f"{path} holds {held} beside the network, and does not say how they were applied"
        return published.requiring(reason, "normalize")
    return published
