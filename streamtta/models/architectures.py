"""Networks by name: ours, plugins', timm's, torchvision's and those of `transformers`."""

import re
from collections.abc import Callable
from typing import Any

from PIL import Image
from torch import Tensor, nn

from streamtta.errors import InputError, unknown
from streamtta.models.networks import small_cnn, wide_resnet_28_10
from streamtta.vision.preprocessing import NORMALIZATIONS, Preprocessing

Builder = Callable[[int], nn.Module]

_BUILDERS: dict[str, Builder] = {"small-cnn": small_cnn, "wrn-28-10": wide_resnet_28_10}


def register_architecture(name: str) -> Callable[[Builder], Builder]:
    """Decorate a function from a number of classes to a network, to use it as `arch: name`."""

    def register(builder: Builder) -> Builder:
        _BUILDERS[name] = builder
        return builder

    return register


def untrained(arch: str, classes: int) -> tuple[nn.Module, Preprocessing]:
    """A network for a checkpoint to fill, and the normalisation usual for its kind."""
    if arch in _BUILDERS:
        return _BUILDERS[arch](classes), Preprocessing()
    library, name = _resolve(arch)
    if library == "timm":
        network, declared = _from_timm(name, num_classes=classes)
        return network, Preprocessing(mean=declared.mean, std=declared.std)
    if library == "torchvision":
        import torchvision

        mean, std = NORMALIZATIONS["imagenet"]
        network = torchvision.models.get_model(name.partition(".")[0], num_classes=classes)
        return network, Preprocessing(mean=mean, std=std)
    raise InputError(f"{arch} comes with its published weights, and cannot take a checkpoint")


def published(arch: str) -> tuple[nn.Module, Preprocessing]:
    """A network with its published weights, and the preprocessing that those declare."""
    if arch in _BUILDERS:
        raise InputError(f"{arch} has no published weights; give a checkpoint")
    library, name = _resolve(arch)
    try:
        if library == "timm":
            return _from_timm(name, pretrained=True)
        return _from_torchvision(name) if library == "torchvision" else _from_transformers(name)
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot get the published weights of {arch}: {error}") from None


def _resolve(arch: str) -> tuple[str, str]:
    library, _, name = arch.partition("/") if "/" in arch else ("", "", arch)
    if library == "transformers" and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return library, name

    import timm
    import torchvision

    zoos = {
        "timm": timm.list_models(),
        "torchvision": torchvision.models.list_models(torchvision.models),
    }
    for zoo, names in zoos.items():
        if library in ("", zoo) and name.partition(".")[0] in names:
            return zoo, name
    raise InputError(unknown("architecture", arch, [*_BUILDERS, *zoos["timm"]]))


def _from_timm(name: str, **arguments: Any) -> tuple[nn.Module, Preprocessing]:
    import timm

    if "." in name and name not in (tagged := timm.list_pretrained()):
        raise InputError(unknown("set of timm weights", name, tagged))
    network = timm.create_model(name, **arguments)
    declared = timm.data.resolve_model_data_config(network)
    crop = declared["input_size"][-1]
    return network, Preprocessing(
        resize=int(crop / declared["crop_pct"]),
        crop=crop,
        keep_aspect=declared["crop_mode"] != "squash",
        interpolation=declared["interpolation"],
        mean=declared["mean"],
        std=declared["std"],
    )


def _from_torchvision(name: str) -> tuple[nn.Module, Preprocessing]:
    import torchvision

    model, _, tag = name.partition(".")
    choices = torchvision.models.get_model_weights(model).__members__
    if (weights := choices.get(tag.upper() or "DEFAULT")) is None:
        raise InputError(unknown("set of torchvision weights", tag, map(str.lower, choices)))
    declared = weights.transforms()
    return torchvision.models.get_model(model, weights=weights), Preprocessing(
        resize=declared.resize_size[0],
        crop=declared.crop_size[0],
        keep_aspect=True,
        interpolation=declared.interpolation.value,
        mean=tuple(declared.mean),
        std=tuple(declared.std),
    )


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images).logits
        return logits


def _from_transformers(name: str) -> tuple[nn.Module, Preprocessing]:
    try:
        import transformers
    except ImportError:
        raise InputError("this architecture needs `pip install transformers`") from None

    model, loading = transformers.AutoModelForImageClassification.from_pretrained(
        name, trust_remote_code=False, use_safetensors=True, output_loading_info=True
    )
    if loading["missing_keys"]:
        raise InputError(f"{name} has no trained classifier")
    declared = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    side = declared.size.get("shortest_edge") or declared.size["height"]
    crop = declared.crop_size["height"] if getattr(declared, "do_center_crop", False) else side
    return _Logits(model), Preprocessing(
        resize=int(side / (getattr(declared, "crop_pct", None) or 1)),
        crop=crop,
        keep_aspect=bool(declared.size.get("shortest_edge")),
        interpolation=Image.Resampling(declared.resample).name.lower(),
        mean=tuple(declared.image_mean),
        std=tuple(declared.image_std),
    )
