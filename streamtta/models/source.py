"""This module resolves a model's settings, checkpoint and library into one `SourceModel`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from torch import nn

from streamtta.errors import InputError, under
from streamtta.models import architectures, huggingface
from streamtta.models.checkpoint_loading import load_network, read_checkpoint
from streamtta.models.checkpoints import Checkpoint, digest_of
from streamtta.models.classifier import Classifier
from streamtta.models.config import Model
from streamtta.models.copies import private_copy, unwrapped
from streamtta.models.ensemble import members_of, with_weights
from streamtta.models.networks import BottleneckNet
from streamtta.models.processors import Published
from streamtta.models.zero_shot import ZeroShot
from streamtta.vision.preprocessing import Preprocessing, pair
from streamtta.vision.views import Size

_HOW_TO_STATE = {
    "resize": "`resize` (such as 256, with `crop: 224`; or `null` to keep each image's size)",
    "normalize": "`normalize` (`imagenet`, `{mean: ..., std: ...}`, or `none` for 0 to 1)",
}


@dataclass(eq=False)
class SourceModel:
    """The model that every run starts from. A run uses these fields, and records the same ones."""

    network: nn.Module
    preprocessing: Preprocessing
    arch: str | None = None
    class_names: tuple[str, ...] | None = None
    """The names of its outputs, as `train` or the user gave them."""
    subset: tuple[int, ...] | None = None
    """The only outputs that it answers with, in their new order."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments that build `arch` again, with those that the weights imply."""
    features: str | None = None
    labels: tuple[str, ...] | None = None
    """The class names that its library gives. The data may well spell them otherwise."""
    chosen: dict[str, Any] = field(default_factory=dict)
    """The `arguments` and `prompts` that the user or the checkpoint chose."""
    made_from: str | None = None
    """The digest to use if some weights were computed here, and so vary in their last bits."""

    def classifier(self, image_size: Size) -> Classifier:
        """Return a copy for one run to change."""
        network = private_copy(self.network)
        return Classifier(network, self.preprocessing, image_size, self.subset, self.features)

    def for_images(self, domains: Iterable[set[Size]]) -> Self:
        """Decide whether the images are cropped already, from the sizes found in each domain.

        `domains` is read only if the model's sizes come from its library.
        """
        usual = self.preprocessing
        if usual.if_crop_size != "pad":
            return self
        cropped = any(sizes == {pair(usual.crop)} for sizes in domains)
        decided = replace(usual, if_crop_size="keep" if cropped else "resize")
        return replace(self, preprocessing=decided)

    def checkpoint(self, network: nn.Module, answering: Sequence[nn.Module] = ()) -> Checkpoint:
        """Return this model's checkpoint with the weights of `network`, a classifier's copy.

        `answering` are the copies that answer in its place, such as a teacher.
        """
        members = [member for each in answering or [network] for member in members_of(each)]
        network = members_of(network)[0]
        return Checkpoint(
            network.state_dict(),
            self.arch,
            self.preprocessing,
            self.class_names,
            self.arguments,
            network.tower_config
            if isinstance(network, ZeroShot)
            else huggingface.config_of(network),
            self.features,
            self.labels,
            self.subset,
            () if members == [network] else tuple(member.state_dict() for member in members),
        )

    @property
    def identity(self) -> dict[str, Any]:
        """What a run records. With `digest`, it tells whether two runs had the same model."""
        optional = {**self.chosen, "features": self.features}
        return {
            "arch": self.arch,
            "subset": self.subset,
            **self.preprocessing.as_dict(),
            **{key: value for key, value in optional.items() if value},
        }

    @cached_property
    def digest(self) -> str:
        return self.made_from or digest_of(self.network.state_dict())


def open_model(settings: Model, network: nn.Module | None = None) -> SourceModel:
    """Open the model of a scenario. A live `network` takes the place of `checkpoint` and `arch`."""
    if settings.prompts:
        model = _zero_shot(settings, network)
    elif network is not None:
        model = _live(network, settings)
    elif settings.checkpoint is None:
        model = _published(settings)
    else:
        with under("checkpoint"):
            checkpoint = read_checkpoint(settings.checkpoint, settings.weights, settings.arch)
        model = _stored(checkpoint, settings.checkpoint, settings)
    if settings.class_names is not None and not settings.prompts:
        model.class_names = settings.read_class_names()
    if "subset" in settings.model_fields_set:
        model.subset = settings.read_subset()
    model.features = settings.features or model.features
    return model


def from_checkpoint(checkpoint: Checkpoint, path: Path, arch: str | None = None) -> SourceModel:
    """Open a checkpoint that is in memory. `path` is where it came from, for messages."""
    return _stored(checkpoint, path, Model(arch=arch))


def from_live(checkpoint: Checkpoint, network: nn.Module) -> SourceModel:
    """Describe a live `network` as its checkpoint does. The caller loads the weights into it."""
    return SourceModel(
        network,
        checkpoint.preprocessing or Preprocessing(),
        class_names=checkpoint.class_names,
        subset=checkpoint.subset,
        features=checkpoint.features,
        labels=checkpoint.labels,
    )


def load_source_model(arch: str | None, path: Path | None) -> SourceModel:
    """Open the weights at `path`, or without one the published weights of `arch`."""
    return open_model(Model(arch=arch, checkpoint=path))


def preprocessing_for(settings: Model, declared: Preprocessing) -> Preprocessing:
    return settings.applied_to(declared)


def _resolved(settings: Model, published: Published, retrained: bool = False) -> Preprocessing:
    """Return the library's preprocessing under the user's keys, or stop if neither settles it.

    `retrained` weights are the user's own, so a `resize` of theirs replaces all of the library's
    resizing, its interpolation included.
    """
    usual = published.preprocessing
    if retrained and usual.resize and settings.crop and pair(settings.crop) != pair(usual.crop):
        reason = f"the published preprocessing is for a crop of {usual.crop}, not {settings.crop}"
        published = published.lacking(reason, "resize")
    if unset := {key: why for key, why in published.unknown.items() if not settings.states(key)}:
        reasons = "; ".join(dict.fromkeys(unset.values()))
        raise InputError(
            f"{reasons}. Set the model's {' and '.join(map(_HOW_TO_STATE.__getitem__, unset))}"
        )
    if retrained and settings.states("resize") and settings.resize != "published":
        usual = architectures.colours_only(usual)
    usual = settings.applied_to(usual)
    size, crop = usual.size, pair(usual.crop)
    has_margin = size and crop and size != crop and size[0] >= crop[0] and size[1] >= crop[1]
    if has_margin and not settings.states("resize"):
        return replace(usual, if_crop_size="pad")
    return usual


def _live(network: nn.Module, settings: Model) -> SourceModel:
    if not isinstance(network, nn.Module):
        raise InputError(f"a live model must be an nn.Module, not a {type(network).__name__}")
    inner = unwrapped(network)
    is_stated = settings.states("resize") and settings.resize != "published" and settings.normalize
    published = Published() if is_stated else architectures.published_for(inner)
    preprocessing = _resolved(settings, published, retrained=True)
    return SourceModel(network, preprocessing, labels=huggingface.labels_of(inner))


def _published(settings: Model) -> SourceModel:
    if (arch := settings.arch) is None:
        raise InputError("give the model's `checkpoint`, its `arch`, or both")
    if settings.weights is not None:
        raise InputError(
            "`weights` chooses within a `checkpoint`; published weights are chosen by name, as in "
            "`arch: timm/resnet50.a1_in1k`",
            at=("weights",),
        )
    with under("arch"):
        network, published = architectures.published(arch, settings.arguments)
    return SourceModel(
        network,
        _resolved(settings, architectures.at_own_size(published, network)),
        arch,
        arguments=settings.arguments | architectures.unstored_arguments(network),
        labels=huggingface.labels_of(network),
        chosen={"arguments": settings.arguments},
    )


def _zero_shot(settings: Model, live: nn.Module | None) -> SourceModel:
    folder = settings.checkpoint
    arch = f"transformers/{folder}" if folder else settings.arch
    if live is not None or arch is None or settings.weights or (folder and not folder.is_dir()):
        raise InputError(
            "`prompts` need the text tower and the tokeniser: an `arch` of `transformers`, or as "
            "`checkpoint` a folder from `save_pretrained`. A zero-shot model that streamtta saved "
            "needs no `prompts`",
            at=("prompts",),
        )
    names = settings.read_class_names()
    with under("checkpoint" if folder else "arch"):
        network, published, digest = architectures.prompted(
            arch, settings.arguments, settings.prompts or (), names
        )
    return SourceModel(
        network,
        _resolved(settings, published),
        "transformers/zero-shot" if folder else arch,  # a folder may move, and stay the same model
        labels=names,
        chosen=settings.model_dump(mode="json", include={"prompts", "arguments"}),
        made_from=digest,
    )


def _stored(checkpoint: Checkpoint, path: Path, settings: Model) -> SourceModel:
    if (arch := settings.arch or checkpoint.arch) is None:
        raise InputError(f"{path} does not name its architecture; set `arch`, such as resnet50")
    saved = checkpoint.published.preprocessing if checkpoint.published else checkpoint.preprocessing
    sizes = (settings.crop, settings.resize, saved and (saved.crop or saved.resize))
    size = next((pair(sides) for sides in sizes if isinstance(sides, int | tuple)), None)
    chosen = checkpoint.arguments | settings.arguments
    network, published, arguments = load_network(
        arch, replace(checkpoint, arguments=chosen), path, size, settings.weights
    )
    if checkpoint.published:
        preprocessing = _resolved(
            settings, architectures.at_own_size(checkpoint.published, network)
        )
    elif saved is None:
        retrained = not isinstance(network, huggingface.Logits)
        preprocessing = _resolved(settings, published, retrained)
    elif settings.resize == "published" and published.preprocessing.resize:
        resized = replace(published.preprocessing, mean=saved.mean, std=saved.std)
        preprocessing = settings.applied_to(resized)
    else:
        preprocessing = settings.applied_to(saved)
    features = None if isinstance(network, BottleneckNet) else architectures.features_of(arch)
    if checkpoint.answering and settings.weights != "state_dict":
        network = with_weights(network, checkpoint.answering)
    return SourceModel(
        network,
        preprocessing,
        arch,
        checkpoint.class_names,
        checkpoint.subset,
        arguments,
        checkpoint.features or features,
        checkpoint.labels,
        chosen={"arguments": chosen},
    )
