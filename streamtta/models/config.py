"""This module defines the settings under a scenario's `model`. docs/models.md explains them."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    field_validator,
    model_validator,
)

from streamtta.errors import InputError, under_keys
from streamtta.files import read_lines
from streamtta.settings import OneOrMore, Settings, validation_error
from streamtta.vision.preprocessing import NORMALIZATIONS, Preprocessing

Side = Annotated[int, Field(gt=0, le=4096)]
Interpolation = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]


class Normalization(Settings):
    """The network gets `(pixel - mean) / std`, where pixels run from 0 to 1."""

    mean: OneOrMore[float]
    """The mean is subtracted from each pixel. Give one value, or one for each channel."""
    std: OneOrMore[PositiveFloat]
    """Each pixel is then divided by this. Give one value, or one for each channel."""

    @field_validator("mean", "std")
    @classmethod
    def _expand_to_three_channels(cls, values: tuple[float, ...]) -> tuple[float, ...]:
        if len(values) not in (1, 3):
            raise validation_error(f"give one value or three, not {len(values)}")
        return values * 3 if len(values) == 1 else values


class Model(Settings):
    """These settings name the source model, and say how images are prepared for it.

    A key that is left out takes its value from the checkpoint, or from the published weights.
    """

    checkpoint: Path | None = None
    """This file or folder holds the weights. Without it, the published weights of `arch` are
    downloaded.
    """
    weights: str | None = None
    """This key or prefix, such as `ema` or `teacher`, chooses among several sets of weights in the
    checkpoint. `.` chooses the set without a prefix.
    """
    arch: str | None = None
    """The architecture is `timm/NAME`, `torchvision/NAME`, `transformers/ORG/NAME`, `wrn-28-10`,
    `resnext-29`, `small-cnn` or one that a plugin registers. A bare name is looked up in timm, and
    then in torchvision.
    """
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    """The architecture is built with these keyword arguments, such as `{global_pool: max}`."""
    features: str | None = None
    """The output of this layer, named as in `named_modules()`, is taken as the features. By
    default, the features are the input of the head.
    """
    resize: Side | tuple[Side, Side] | Literal["published"] | None = None
    """Images are resized to a square of this side, or to `[height, width]`. `null` keeps each
    image's size. A size or `null` also drops the `crop` and `keep_aspect` that came with the model.
    `published` applies the resizing and cropping of the published weights to every image, even to
    an image that already has the crop's size.
    """
    keep_aspect: bool | None = None
    """`true` resizes the short side and cuts the excess off the long side. `false` squashes the
    image to the new size.
    """
    interpolation: Interpolation | None = None
    """Images are resized with this filter. By default it is the one that came with the model, or
    else `bilinear`.
    """
    crop: Side | tuple[Side, Side] | None = None
    """The model is graded on a centre crop, which is a square of this side or has the size
    `[height, width]`. Learners cut their augmented views from the whole resized image.
    """
    normalize: Literal["imagenet", "none"] | Normalization | None = None
    """Pixels are normalised with ImageNet's constants (`imagenet`), left in the range 0 to 1
    (`none`), or normalised with your own `{mean: ..., std: ...}`. By default, the checkpoint or the
    architecture's library decides.
    """
    bgr: bool | None = None
    """`true` gives the network the blue channel first. `mean` and `std` then follow that order."""
    subset: (
        Annotated[tuple[NonNegativeInt, ...], Field(min_length=2)] | Literal["data"] | Path | None
    ) = None
    """The model chooses only among these of its outputs. Give a list of their numbers or a file
    with one number on each line. `data` selects the classes that are named in the stream's data.
    """
    prompts: OneOrMore[str] | None = None
    """These prompts turn a CLIP or SigLIP model into a zero-shot classifier. Each class's name
    replaces `{}`, and the embeddings of several prompts are averaged.
    """
    class_names: tuple[str, ...] | Path | None = None
    """These are the names of the model's outputs in order, as a list or as a file with one name on
    each line. They replace the checkpoint's names. With `prompts`, they are the classes to choose
    among.
    """

    @model_validator(mode="after")
    def _prompts_name_a_class(self) -> Self:
        for number, prompt in enumerate(self.prompts or ()):
            if "{}" not in prompt:
                raise validation_error(
                    "a prompt needs {} where the class's name goes", "prompts", number
                )
        return self

    def is_set(self, key: str) -> bool:
        """Return whether the user set this key. For `resize` and `crop`, `null` counts as set."""
        if key in ("resize", "crop"):
            return key in self.model_fields_set
        return getattr(self, key) is not None

    def applied_to(self, declared: Preprocessing) -> Preprocessing:
        """Return the preprocessing that came with the model, overridden by the user's keys."""
        changes: dict[str, Any] = self.model_dump(include={"resize", "crop"}, exclude_unset=True)
        if self.resize == "published":
            if declared.resize is None:
                raise InputError("this model has no published size; give a size", at=("resize",))
            del changes["resize"]
        elif "resize" in changes:  # The declared crop suits only the declared size.
            changes = {"crop": None, "keep_aspect": False} | changes
        if changes:
            changes["truncate_crop"] = False
        if self.is_set("resize") or self.is_set("crop"):
            changes["if_crop_size"] = "resize"
        changes |= self.model_dump(
            include={"keep_aspect", "interpolation", "bgr"}, exclude_none=True
        )
        if isinstance(self.normalize, str):
            changes["mean"], changes["std"] = NORMALIZATIONS[self.normalize]
        elif self.normalize:
            changes |= {"mean": self.normalize.mean, "std": self.normalize.std}
        return replace(declared, **changes)

    def read_class_names(self) -> tuple[str, ...]:
        """Return `class_names` as a tuple. If the setting is a path, read the file."""
        with under_keys("class_names"):
            names = self.class_names
            if isinstance(names, Path):
                names = tuple(line for _, line in read_lines(names))
            if names is None or len(names) < 2:
                raise InputError(
                    "the names of two classes or more are needed; list them in the model's "
                    "`class_names`"
                )
        return names

    def read_subset(self) -> tuple[int, ...] | None:
        """Return `subset` as a tuple. If the setting is a path, read the file."""
        with under_keys("subset"):
            if self.subset == "data":
                raise InputError("`subset: data` needs a stream; here, list the class numbers")
            numbers = (
                _read_class_numbers(self.subset) if isinstance(self.subset, Path) else self.subset
            )
            if repeated := [number for number, count in Counter(numbers).items() if count > 1]:
                raise InputError(f"`subset` lists class {repeated[0]} more than once")
        return numbers


def _read_class_numbers(path: Path) -> tuple[int, ...]:
    lines = read_lines(path)
    for number, line in lines or [(1, "")]:
        if not line.isdecimal():
            raise InputError(f"{path}:{number}: expected a class number: {line!r}")
    return tuple(int(line) for _, line in lines)
