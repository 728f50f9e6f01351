"""This module builds a `SourceModel` from the user's settings, a checkpoint and a library."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from torch import nn

from streamtta.errors import InputError, under_keys
from streamtta.models import architectures, huggingface
from streamtta.models.checkpoints import Checkpoint, load_network, read_checkpoint
from streamtta.models.classifier import Classifier
from streamtta.models.config import Model
from streamtta.models.copies import private_copy, unwrapped, weights_digest
from streamtta.models.ensemble import copies_with_weights, members_of
from streamtta.models.library_preprocessing import LibraryPreprocessing
from streamtta.models.networks import BottleneckNet
from streamtta.models.zero_shot import ZeroShot
from streamtta.vision.preprocessing import Preprocessing, pair
from streamtta.vision.views import Size

_HOW_TO_SET = {
    "resize": "`resize` (such as 256, with `crop: 224`; or `null` to keep each image's size)",
    "normalize": "`normalize` (`imagenet`, `{mean: ..., std: ...}`, or `none` for 0 to 1)",
}


@dataclass(eq=False)
class SourceModel:
    """The source model is the network that every run starts from, together with its settings."""

    network: nn.Module
    preprocessing: Preprocessing
    arch: str | None = None
    class_names: tuple[str, ...] | None = None
    """These are the names that `train` or the user gave to the outputs."""
    subset: tuple[int, ...] | None = None
    """The model answers only with these outputs, in this order."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """These keyword arguments build `arch` again. They include those inferred from the weights."""
    features: str | None = None
    """The features are this layer's output, or the head's input if this is None."""
    labels: tuple[str, ...] | None = None
    """These class names come from the network's library. The data may spell them differently."""
    given_settings: dict[str, Any] = field(default_factory=dict)
    """These are the `arguments` and `prompts` from the user or the checkpoint, for `identity`."""
    origin_digest: str | None = None
    """For a zero-shot model, `digest` returns this hash of the published weights and prompts.

    A hash of the network's weights would vary between machines, since the head is computed on
    loading.
    """

    def classifier(self, image_size: Size) -> Classifier:
        """Return a copy of the network as a `Classifier`, which one run may change."""
        network = private_copy(self.network)
        return Classifier(network, self.preprocessing, image_size, self.subset, self.features)

    def for_image_sizes(self, domains: Iterable[set[Size]]) -> Self:
        """Decide whether the images are already cropped, and return a model that suits them.

        `domains` gives the image sizes found in each domain. The images count as cropped if any
        domain has only images of the crop's size. `domains` is iterated only if the model's
        `resize` comes from its library.
        """
        preprocessing = self.preprocessing
        if preprocessing.if_crop_size != "pad":
            return self
        cropped = any(sizes == {pair(preprocessing.crop)} for sizes in domains)
        decided = replace(preprocessing, if_crop_size="keep" if cropped else "resize")
        return replace(self, preprocessing=decided)

    def checkpoint(self, network: nn.Module, answering: Sequence[nn.Module] = ()) -> Checkpoint:
        """Return this model's checkpoint, with the weights of an adapted copy of its network.

        If other networks give the answers, as a teacher does for a student, pass them as
        `answering`.
        """
        members = [member for each in answering or [network] for member in members_of(each)]
        network = members_of(network)[0]
        config = (
            network.tower_config
            if isinstance(network, ZeroShot)
            else huggingface.config_of(network)
        )
        return Checkpoint(
            weights=network.state_dict(),
            arch=self.arch,
            preprocessing=self.preprocessing,
            class_names=self.class_names,
            arguments=self.arguments,
            config=config,
            features=self.features,
            labels=self.labels,
            subset=self.subset,
            answering=() if members == [network] else tuple(each.state_dict() for each in members),
        )

    @property
    def identity(self) -> dict[str, Any]:
        """Return the settings that a run records. With `digest`, they identify the model."""
        optional = {**self.given_settings, "features": self.features}
        return {
            "arch": self.arch,
            "subset": self.subset,
            **self.preprocessing.as_dict(),
            **{key: value for key, value in optional.items() if value},
        }

    @cached_property
    def digest(self) -> str:
        return self.origin_digest or weights_digest(self.network.state_dict())


def open_model(settings: Model, network: nn.Module | None = None) -> SourceModel:
    """Open the model that a scenario's `model` describes.

    The caller may pass a `network` that it has built, in place of `checkpoint` and `arch`. The code
    calls this a live network.
    """
    if settings.prompts:
        model = _open_zero_shot(settings, network)
    elif network is not None:
        model = _open_live(network, settings)
    elif settings.checkpoint is None:
        model = _open_published(settings)
    else:
        with under_keys("checkpoint"):
            checkpoint = read_checkpoint(settings.checkpoint, settings.weights, settings.arch)
        model = _open_checkpoint(checkpoint, settings.checkpoint, settings)
    if settings.class_names is not None and not settings.prompts:
        model.class_names = settings.read_class_names()
    if "subset" in settings.model_fields_set:
        model.subset = settings.read_subset()
    model.features = settings.features or model.features
    return model


def model_from_checkpoint(checkpoint: Checkpoint, path: Path) -> SourceModel:
    """Open a checkpoint that has already been read. `path` is used only in messages."""
    return _open_checkpoint(checkpoint, path, Model())


def model_from_live_network(checkpoint: Checkpoint, network: nn.Module) -> SourceModel:
    """Combine a live `network` with a checkpoint's settings. The caller loads the weights."""
    return SourceModel(
        network,
        checkpoint.preprocessing or Preprocessing(),
        class_names=checkpoint.class_names,
        subset=checkpoint.subset,
        features=checkpoint.features,
        labels=checkpoint.labels,
    )


def _open_live(network: nn.Module, settings: Model) -> SourceModel:
    if not isinstance(network, nn.Module):
        raise InputError(f"a live model must be an nn.Module, not a {type(network).__name__}")
    inner = unwrapped(network)
    is_stated = settings.is_set("resize") and settings.resize != "published" and settings.normalize
    published = (
        LibraryPreprocessing() if is_stated else architectures.library_preprocessing_of(inner)
    )
    preprocessing = _resolve_preprocessing(settings, published, retrained=True)
    return SourceModel(network, preprocessing, labels=huggingface.labels_of(inner))


def _open_published(settings: Model) -> SourceModel:
    if (arch := settings.arch) is None:
        raise InputError("give the model's `checkpoint`, its `arch`, or both")
    if settings.weights is not None:
        raise InputError(
            "`weights` chooses within a `checkpoint`; published weights are chosen by name, as in "
            "`arch: timm/resnet50.a1_in1k`",
            at=("weights",),
        )
    with under_keys("arch"):
        network, published = architectures.load_published(arch, settings.arguments)
    return SourceModel(
        network,
        _resolve_preprocessing(settings, architectures.check_input_size(published, network)),
        arch,
        arguments=settings.arguments | architectures.unstored_arguments(network),
        labels=huggingface.labels_of(network),
        given_settings={"arguments": settings.arguments},
    )


def _open_zero_shot(settings: Model, live: nn.Module | None) -> SourceModel:
    folder = settings.checkpoint
    arch = f"transformers/{folder}" if folder else settings.arch
    if live is not None or arch is None or settings.weights or (folder and not folder.is_dir()):
        raise InputError(
            "`prompts` need the text tower and the tokeniser, so give an `arch` from "
            "`transformers`, or a `checkpoint` that is a folder from `save_pretrained`. A "
            "zero-shot model that streamtta saved needs no `prompts`",
            at=("prompts",),
        )
    names = settings.read_class_names()
    with under_keys("checkpoint" if folder else "arch"):
        network, published, digest = architectures.load_zero_shot(
            arch, settings.arguments, settings.prompts or (), names
        )
    return SourceModel(
        network,
        _resolve_preprocessing(settings, published),
        # A folder's path is not recorded, since the model stays the same if the folder moves.
        "transformers/zero-shot" if folder else arch,
        labels=names,
        given_settings=settings.model_dump(mode="json", include={"prompts", "arguments"}),
        origin_digest=digest,
    )


def _open_checkpoint(checkpoint: Checkpoint, path: Path, settings: Model) -> SourceModel:
    if (arch := settings.arch or checkpoint.arch) is None:
        raise InputError(f"{path} does not name its architecture; set `arch`, such as resnet50")
    saved = checkpoint.published.preprocessing if checkpoint.published else checkpoint.preprocessing
    # The network's input has the first of these sizes that is given.
    sizes = (settings.crop, settings.resize, saved and (saved.crop or saved.resize))
    size = next((pair(sides) for sides in sizes if isinstance(sides, int | tuple)), None)
    given = checkpoint.arguments | settings.arguments
    network, published, arguments = load_network(
        arch, replace(checkpoint, arguments=given), path, size, settings.weights
    )
    if checkpoint.published:  # A library saved its preprocessing beside the weights.
        preprocessing = _resolve_preprocessing(
            settings, architectures.check_input_size(checkpoint.published, network)
        )
    elif saved is None:  # The file holds only weights.
        retrained = not isinstance(network, huggingface.TransformersClassifier)
        preprocessing = _resolve_preprocessing(settings, published, retrained)
    elif settings.resize == "published" and published.preprocessing.resize:
        resized = replace(published.preprocessing, mean=saved.mean, std=saved.std)
        preprocessing = settings.applied_to(resized)
    else:
        preprocessing = settings.applied_to(saved)
    features = None if isinstance(network, BottleneckNet) else architectures.features_of(arch)
    if checkpoint.answering and settings.weights != "state_dict":
        network = copies_with_weights(network, checkpoint.answering)
    return SourceModel(
        network,
        preprocessing,
        arch,
        class_names=checkpoint.class_names,
        subset=checkpoint.subset,
        arguments=arguments,
        features=checkpoint.features or features,
        labels=checkpoint.labels,
        given_settings={"arguments": given},
    )


def _resolve_preprocessing(
    settings: Model, published: LibraryPreprocessing, retrained: bool = False
) -> Preprocessing:
    """Return the library's preprocessing with the user's keys applied.

    Raise an error if neither the library nor the user gives a value that is needed. `retrained`
    means that the user trained the weights. The user's `resize` then replaces all the library's
    resizing, even its interpolation.
    """
    default = published.preprocessing
    has_other_crop = settings.crop and pair(settings.crop) != pair(default.crop)
    if retrained and default.resize and has_other_crop:
        reason = f"the published preprocessing is for a crop of {default.crop}, not {settings.crop}"
        published = published.requiring(reason, "resize")
    if unset := [key for key in published.unknown if not settings.is_set(key)]:
        reasons = "; ".join(dict.fromkeys(published.unknown[key] for key in unset))
        keys = " and ".join(_HOW_TO_SET[key] for key in unset)
        raise InputError(f"{reasons}. Set the model's {keys}")
    if retrained and settings.is_set("resize") and settings.resize != "published":
        default = architectures.without_resizing(default)
    preprocessing = settings.applied_to(default)
    size, crop = preprocessing.size, pair(preprocessing.crop)
    has_margin = size and crop and size != crop and size[0] >= crop[0] and size[1] >= crop[1]
    if has_margin and not settings.is_set("resize"):
        # The images may be cropped already. `for_image_sizes` decides that, if it is called.
        return replace(preprocessing, if_crop_size="pad")
    return preprocessing
