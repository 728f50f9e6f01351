"""This module builds networks by name: its own, plugins', and those of three libraries."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from streamtta.errors import InputError, some, unknown
from streamtta.models import huggingface, zero_shot
from streamtta.models.networks import resnext_29, small_cnn, wide_resnet_28_10
from streamtta.models.processors import (
    Published,
    timm_preprocessing,
    torchvision_preprocessing,
    unpublished,
)
from streamtta.vision.preprocessing import Preprocessing, pair

Builder = Callable[..., nn.Module]
Arguments = Mapping[str, Any]

_BUILDERS: dict[str, Builder] = {
    "small-cnn": small_cnn,
    "wrn-28-10": wide_resnet_28_10,
    "resnext-29": resnext_29,
}
_FEATURES: dict[str, str | None] = {}
# A checkpoint's arguments are a stranger's, and must not make a library open or fetch anything.
_RESERVED = re.compile(r"pretrained|checkpoint_path|cache_dir|weights$|.*_implementation|_")


def register_architecture(name: str, features: str | None = None) -> Callable[[Builder], Builder]:
    """Decorate a function that builds a network, to use it as `arch: name`.

    The function gets the number of classes, and the model's `arguments` as keywords.

    Args:
        name: What scenarios and `train` call it.
        features: The layer whose output is the features, as `named_modules` calls it. Left out,
            they are the input of the head, which is found by running the network.

    >>> from torch import nn
    >>> @streamtta.register_architecture("probe")
    ... def probe(classes, side=28):
    ...     return nn.Sequential(nn.Flatten(), nn.Linear(3 * side * side, classes))
    """

    def register(builder: Builder) -> Builder:
        _BUILDERS[name], _FEATURES[name] = builder, features
        return builder

    return register


def features_of(arch: str) -> str | None:
    return _FEATURES.get(arch)


def is_registered(arch: str) -> bool:
    """Tell whether a plugin builds the architecture."""
    return arch in _BUILDERS and not _BUILDERS[arch].__module__.startswith("streamtta.")


def library_of(arch: str) -> str | None:
    """Return the library that builds the architecture, or None for streamtta's and plugins'."""
    if arch in _BUILDERS:
        return None
    library, _, name = arch.partition("/") if "/" in arch else ("", "", arch)
    if library == "transformers":
        return library

    import timm
    import torchvision

    zoos = {
        "timm": timm.list_models(),
        "torchvision": torchvision.models.list_models(torchvision.models),
    }
    for zoo, names in zoos.items():
        if library in ("", zoo) and name.partition(".")[0] in names:
            return zoo
    raise InputError(unknown("architecture", arch, [*_BUILDERS, *zoos["timm"]]))


def untrained(
    arch: str, classes: int, arguments: Arguments | None = None, config: Arguments | None = None
) -> tuple[nn.Module, Published]:
    """Return a network for a checkpoint to fill, and the preprocessing of its published weights.

    With its `config`, a `transformers` network needs no download.
    """
    library, name = library_of(arch), arch.split("/", 1)[-1]
    with _building(arch, arguments) as keywords:
        if library is None:
            return _BUILDERS[arch](classes, **keywords), Published()
        if library == "timm":
            return _from_timm(name, keywords | {"num_classes": classes})
        if library == "torchvision":
            return _from_torchvision(name, keywords | {"num_classes": classes}, trained=False)
        if config and config.get("model_type") in zero_shot.TOWERS:
            return zero_shot.untrained(config, classes, keywords), Published()
        if config:
            return huggingface.untrained(config, classes, keywords), Published()
        config = huggingface.published_config(_hub_name(name))
        return huggingface.untrained(config, classes, keywords), huggingface.preprocessing(name)


def published(
    arch: str, arguments: Arguments | None = None, needs_head: bool = True
) -> tuple[nn.Module, Published]:
    """Return a network with its published weights, and the preprocessing that those declare."""
    if (library := library_of(arch)) is None:
        raise InputError(f"{arch} has no published weights; give a checkpoint")
    name = arch.split("/", 1)[-1]
    with _building(arch, arguments, "get the published weights of") as keywords:
        if library == "torchvision":
            return _from_torchvision(name, keywords, trained=True)
        if library == "transformers":
            network = huggingface.published(_hub_name(name), keywords, needs_head)
            return network, huggingface.preprocessing(name)
        model, declared = _from_timm(name, keywords | {"pretrained": True})
        if not model.num_classes:
            if needs_head:
                raise InputError(f"{arch} has no trained classifier; `train` gives it one")
            model.reset_classifier(2)
        return model, declared


def prompted(
    arch: str, arguments: Arguments, prompts: Sequence[str], class_names: Sequence[str]
) -> tuple[nn.Module, Published, str]:
    """Return a zero-shot network, its preprocessing, and the digest of what it was made from."""
    library, _, name = arch.partition("/")
    if library != "transformers":
        raise InputError("`prompts` need a CLIP or SigLIP model, as `transformers/ORG/NAME`")
    with _building(arch, arguments, "get the published weights of") as keywords:
        network, digest = zero_shot.published(_hub_name(name), keywords, prompts, class_names)
        return network, huggingface.preprocessing(name), digest


def published_for(network: nn.Module) -> Published:
    """Return the preprocessing that a live network's library publishes for it."""
    if config := getattr(network, "pretrained_cfg", None):
        return at_own_size(Published(timm_preprocessing(config)), network)
    if name := getattr(network, "name_or_path", None):
        with suppress(OSError, ValueError):
            return huggingface.preprocessing(name)
    for module in network.modules():
        if library := re.match(r"(timm|torchvision|transformers)\.models", type(module).__module__):
            return unpublished(
                f"the live model is built from {library[1]}'s networks, and does not say how its "
                "images are prepared"
            )
    return Published()


def at_own_size(published: Published, network: nn.Module) -> Published:
    """Mark the published size as unknown if this vision transformer was built for another."""
    size = getattr(network, "image_size", None)  # torchvision's
    if getattr(network, "pretrained_cfg", {}).get("fixed_input_size"):
        size = getattr(getattr(network, "patch_embed", None), "img_size", None)
    crop = pair(published.preprocessing.crop)
    if size is None or crop is None or (own := tuple(pair(size) or ())) == crop:
        return published
    return published.lacking(
        f"the network takes images of {own[1]} x {own[0]}, and the published preprocessing is for "
        f"{crop[1]} x {crop[0]}",
        "resize",
    )


def colours_only(declared: Preprocessing) -> Preprocessing:
    """Keep the normalisation and the channels' order, for weights with a size of their own."""
    return replace(Preprocessing(), mean=declared.mean, std=declared.std, bgr=declared.bgr)


def unstored_arguments(network: nn.Module) -> dict[str, Any]:
    """Return what torchvision's Inception or GoogLeNet was built with, and its weights omit."""
    if type(network).__module__.startswith("torchvision.") and hasattr(network, "transform_input"):
        return {"transform_input": network.transform_input}
    return {}


@contextmanager
def _building(arch: str, given: Arguments | None, verb: str = "build") -> Iterator[dict[str, Any]]:
    arguments = dict(given or {})
    if arch not in _BUILDERS and (reserved := list(filter(_RESERVED.match, arguments))):
        raise InputError(f"`arguments` cannot hold {some(reserved)}; `checkpoint` names weights")
    if arch in _BUILDERS and not arguments:  # a plugin's own mistake deserves its traceback
        yield arguments
        return
    try:
        yield arguments
    except (OSError, RuntimeError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"cannot {verb} {arch}: {error}") from None


def _hub_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name).is_dir():
        raise InputError(f"{name!r} is neither ORG/NAME on Hugging Face nor a folder")
    return name


def _from_timm(name: str, arguments: Arguments) -> tuple[Any, Published]:
    import timm

    if "." in name and name not in (tagged := timm.list_pretrained()):
        raise InputError(unknown("set of timm weights", name, tagged))
    network = timm.create_model(name, **arguments)
    return network, Published(timm_preprocessing(network.pretrained_cfg))


def _from_torchvision(
    name: str, arguments: Arguments, trained: bool
) -> tuple[nn.Module, Published]:
    import torchvision

    model, _, tag = name.partition(".")
    choices = torchvision.models.get_model_weights(model).__members__
    if trained and tag and tag.upper() not in choices:
        raise InputError(unknown("set of torchvision weights", tag, map(str.lower, choices)))
    weights = choices.get(tag.upper(), choices["DEFAULT"])
    if not trained and model in ("googlenet", "inception_v3"):
        arguments = {"init_weights": False, **arguments}  # their own scheme is slow, and warns
    network = torchvision.models.get_model(model, weights=weights if trained else None, **arguments)
    return network, Published(torchvision_preprocessing(weights.transforms()))
