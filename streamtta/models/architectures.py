"""This module builds networks by name.

An architecture is streamtta's own, a plugin's, or one from timm, torchvision or `transformers`.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn

from streamtta.errors import InputError, describe_unknown, first_few
from streamtta.models import huggingface, zero_shot
from streamtta.models.library_preprocessing import (
    LibraryPreprocessing,
    timm_preprocessing,
    torchvision_preprocessing,
    unknown_preprocessing,
)
from streamtta.models.networks import resnext_29, small_cnn, wide_resnet_28_10
from streamtta.vision.preprocessing import Preprocessing, pair

Builder = Callable[..., nn.Module]
Arguments = Mapping[str, Any]

_BUILDERS: dict[str, Builder] = {
    "small-cnn": small_cnn,
    "wrn-28-10": wide_resnet_28_10,
    "resnext-29": resnext_29,
}
_FEATURES: dict[str, str | None] = {}
# Arguments may come from an untrusted checkpoint, so none may make a library open or fetch a file.
_FORBIDDEN_ARGUMENTS = re.compile(
    r"pretrained|checkpoint_path|cache_dir|weights$|.*_implementation|_"
)


def register_architecture(name: str, features: str | None = None) -> Callable[[Builder], Builder]:
    """Decorate a function that builds a network, to use it as `arch: name`.

    The function gets the number of classes, and the model's `arguments` as keywords.

    Args:
        name: Scenarios and `train` refer to the architecture by this name.
        features: The output of this layer, named as in `named_modules`, is taken as the features.
            By default they are the input of the head, which is found by running the network.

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
    """Return the name of the layer that a plugin registered as `features`, or None."""
    return _FEATURES.get(arch)


def is_from_plugin(arch: str) -> bool:
    """Return whether a plugin builds the architecture."""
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

    names_by_library = {
        "timm": timm.list_models(),
        "torchvision": torchvision.models.list_models(torchvision.models),
    }
    for candidate, names in names_by_library.items():
        if library in ("", candidate) and name.partition(".")[0] in names:
            return candidate
    raise InputError(
        describe_unknown("architecture", arch, [*_BUILDERS, *names_by_library["timm"]])
    )


def build_untrained(
    arch: str, classes: int, arguments: Arguments | None = None, config: Arguments | None = None
) -> tuple[nn.Module, LibraryPreprocessing]:
    """Build a network with random weights, and return it with its library's preprocessing.

    A `transformers` network needs no download if its `config` is given.
    """
    library, name = library_of(arch), arch.split("/", 1)[-1]
    with _building(arch, arguments) as keywords:
        if library is None:
            return _BUILDERS[arch](classes, **keywords), LibraryPreprocessing()
        if library == "timm":
            return _from_timm(name, keywords | {"num_classes": classes})
        if library == "torchvision":
            return _from_torchvision(name, keywords | {"num_classes": classes}, trained=False)
        if config and config.get("model_type") in zero_shot.TOWERS:
            return zero_shot.build_untrained(config, classes, keywords), LibraryPreprocessing()
        if config:
            return huggingface.build_classifier(config, classes, keywords), LibraryPreprocessing()
        config = huggingface.load_config(_hub_name(name))
        network = huggingface.build_classifier(config, classes, keywords)
        return network, huggingface.load_preprocessing(name)


def load_published(
    arch: str, arguments: Arguments | None = None, needs_head: bool = True
) -> tuple[nn.Module, LibraryPreprocessing]:
    """Load a network with its published weights, and return it with their preprocessing."""
    if (library := library_of(arch)) is None:
        raise InputError(f"{arch} has no published weights; give a checkpoint")
    name = arch.split("/", 1)[-1]
    with _building(arch, arguments, "get the published weights of") as keywords:
        if library == "torchvision":
            return _from_torchvision(name, keywords, trained=True)
        if library == "transformers":
            network = huggingface.load_classifier(_hub_name(name), keywords, needs_head)
            return network, huggingface.load_preprocessing(name)
        model, declared = _from_timm(name, keywords | {"pretrained": True})
        if not model.num_classes:
            if needs_head:
                raise InputError(f"{arch} has no trained classifier; add one with `train`")
            model.reset_classifier(2)
        return model, declared


def load_zero_shot(
    arch: str, arguments: Arguments, prompts: Sequence[str], class_names: Sequence[str]
) -> tuple[nn.Module, LibraryPreprocessing, str]:
    """Load CLIP or SigLIP as a classifier, and return it with its preprocessing and its digest."""
    library, _, name = arch.partition("/")
    if library != "transformers":
        raise InputError("`prompts` need a CLIP or SigLIP model, as `transformers/ORG/NAME`")
    with _building(arch, arguments, "get the published weights of") as keywords:
        network, digest = zero_shot.load_published(_hub_name(name), keywords, prompts, class_names)
        return network, huggingface.load_preprocessing(name), digest


def library_preprocessing_of(network: nn.Module) -> LibraryPreprocessing:
    """Return the preprocessing that a library publishes for a network that the user built."""
    if config := getattr(network, "pretrained_cfg", None):
        return check_input_size(LibraryPreprocessing(timm_preprocessing(config)), network)
    if name := getattr(network, "name_or_path", None):
        with suppress(OSError, ValueError):
            return huggingface.load_preprocessing(name)
    for module in network.modules():
        if library := re.match(r"(timm|torchvision|transformers)\.models", type(module).__module__):
            return unknown_preprocessing(
                f"the live model is built from {library[1]}'s networks, and does not say how its "
                "images are prepared"
            )
    return LibraryPreprocessing()


def check_input_size(published: LibraryPreprocessing, network: nn.Module) -> LibraryPreprocessing:
    """Return the preprocessing, with `resize` marked as required if the size does not fit.

    That happens if a vision transformer was built for a size other than the published crop.
    """
    size = getattr(network, "image_size", None)  # torchvision keeps the size here.
    if getattr(network, "pretrained_cfg", {}).get("fixed_input_size"):  # The network is timm's.
        size = getattr(getattr(network, "patch_embed", None), "img_size", None)
    crop = pair(published.preprocessing.crop)
    own = tuple(pair(size) or ())
    if size is None or crop is None or own == crop:
        return published
    return published.requiring(
        f"the network takes images of {own[1]} x {own[0]}, and the published preprocessing is for "
        f"{crop[1]} x {crop[0]}",
        "resize",
    )


def without_resizing(declared: Preprocessing) -> Preprocessing:
    """Return only the normalisation and channel order, for weights trained at another size."""
    return Preprocessing(mean=declared.mean, std=declared.std, bgr=declared.bgr)


def unstored_arguments(network: nn.Module) -> dict[str, Any]:
    """Return the arguments that change a network's answers, but leave no trace in its weights.

    Only torchvision's Inception and GoogLeNet have one: `transform_input`.
    """
    if type(network).__module__.startswith("torchvision.") and hasattr(network, "transform_input"):
        return {"transform_input": network.transform_input}
    return {}


@contextmanager
def _building(arch: str, given: Arguments | None, verb: str = "build") -> Iterator[dict[str, Any]]:
    """Yield the checked arguments, and report a failure to build with them as an `InputError`."""
    arguments = dict(given or {})
    if arch not in _BUILDERS and (forbidden := list(filter(_FORBIDDEN_ARGUMENTS.match, arguments))):
        raise InputError(
            f"`arguments` cannot hold {first_few(forbidden)}; give weights with `checkpoint`"
        )
    if arch in _BUILDERS and not arguments:
        # The user gave no arguments, so an error is a bug in the builder. Keep its traceback.
        yield arguments
        return
    try:
        yield arguments
    except (OSError, RuntimeError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"cannot {verb} {arch}: {error}") from None


def _hub_name(name: str) -> str:
    """Return the name, after checking that it is a folder or has the form ORG/NAME."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not Path(name).is_dir():
        raise InputError(f"{name!r} is neither ORG/NAME on Hugging Face nor a folder")
    return name


def _from_timm(name: str, arguments: Arguments) -> tuple[Any, LibraryPreprocessing]:
    import timm

    if "." in name and name not in (tagged := timm.list_pretrained()):
        raise InputError(describe_unknown("set of timm weights", name, tagged))
    network = timm.create_model(name, **arguments)
    return network, LibraryPreprocessing(timm_preprocessing(network.pretrained_cfg))


def _from_torchvision(
    name: str, arguments: Arguments, trained: bool
) -> tuple[nn.Module, LibraryPreprocessing]:
    import torchvision

    model, _, tag = name.partition(".")
    choices = torchvision.models.get_model_weights(model).__members__
    if trained and tag and tag.upper() not in choices:
        raise InputError(
            describe_unknown("set of torchvision weights", tag, map(str.lower, choices))
        )
    weights = choices.get(tag.upper(), choices["DEFAULT"])
    if not trained and model in ("googlenet", "inception_v3"):
        # Their own initialisation is slow, and prints a warning.
        arguments = {"init_weights": False, **arguments}
    network = torchvision.models.get_model(model, weights=weights if trained else None, **arguments)
    return network, LibraryPreprocessing(torchvision_preprocessing(weights.transforms()))
