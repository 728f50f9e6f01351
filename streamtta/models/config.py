"""This module defines a scenario's `model`. docs/models.md describes its keys."""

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

from streamtta.errors import InputError, under
from streamtta.files import read_lines
from streamtta.settings import OneOrMore, Settings, mistake
from streamtta.vision.preprocessing import NORMALIZATIONS, Preprocessing

Side = Annotated[int, Field(gt=0, le=4096)]


class Normalization(Settings):
    """One value for all channels, or three."""

    mean: OneOrMore[float]
    std: OneOrMore[PositiveFloat]

    @field_validator("mean", "std")
    @classmethod
    def _for_each_channel(cls, values: tuple[float, ...]) -> tuple[float, ...]:
        if len(values) not in (1, 3):
            raise mistake(f"give one value or three, not {len(values)}")
        return values * (3 // len(values))


class Model(Settings):
    """What is left out comes from the checkpoint, or from the published weights."""

    checkpoint: Path | None = None
    weights: str | None = None
    """The key or prefix of the weights to take, where the checkpoint holds several sets."""
    arch: str | None = None
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for the architecture."""
    features: str | None = None
    """The layer whose output is the features, in place of the head's input."""
    resize: Side | tuple[Side, Side] | Literal["published"] | None = None
    """The side of a square, or [height, width]. `null` keeps each image's size. `published`
    resizes and crops every image as for the published weights, even one of the crop's size."""
    keep_aspect: bool | None = None
    """Resize the short side, and cut off what the long one has too much."""
    interpolation: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] | None = (
        None
    )
    crop: Side | tuple[Side, Side] | None = None
    normalize: Literal["imagenet", "none"] | Normalization | None = None
    bgr: bool | None = None
    """Whether the network takes blue first."""
    subset: (
        Annotated[tuple[NonNegativeInt, ...], Field(min_length=2)] | Literal["data"] | Path | None
    ) = None
    """The only outputs that the model may answer with: a list of numbers, a file of them, or
    `data` for the classes that the data name."""
    prompts: OneOrMore[str] | None = None
    """Makes CLIP or SigLIP a classifier. A class's name goes in at `{}`; several are averaged."""
    class_names: tuple[str, ...] | Path | None = None
    """The names of the model's outputs, in order: a list, or a file with one on each line. They
    replace the checkpoint's. With `prompts`, they are the classes to choose among."""

    @model_validator(mode="after")
    def _prompts_name_a_class(self) -> Self:
        for number, prompt in enumerate(self.prompts or ()):
            if "{}" not in prompt:
                raise mistake("a prompt needs {} where the class's name goes", "prompts", number)
        return self

    def states(self, key: str) -> bool:
        """Tell whether the user set this key. For a size, `null` is a choice too."""
        is_size = key in ("resize", "crop")
        return key in self.model_fields_set if is_size else getattr(self, key) is not None

    def applied_to(self, declared: Preprocessing) -> Preprocessing:
        """Return `declared` with the user's keys in place of its own."""
        changes: dict[str, Any] = self.model_dump(include={"resize", "crop"}, exclude_unset=True)
        if self.resize == "published":
            if declared.resize is None:
                raise InputError("this model has no published size; give one", at=("resize",))
            del changes["resize"]
        elif "resize" in changes:  # the declared crop went with the declared size
            changes = {"crop": None, "keep_aspect": False} | changes
        if changes:
            changes["truncate_crop"] = False
        if self.states("resize") or self.states("crop"):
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
        with under("class_names"):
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
        with under("subset"):
            if self.subset == "data":
                raise InputError("`subset: data` needs a stream; here, list the class numbers")
            numbers = _read_numbers(self.subset) if isinstance(self.subset, Path) else self.subset
            if twice := [number for number, count in Counter(numbers).items() if count > 1]:
                raise InputError(f"`subset` lists class {twice[0]} more than once")
        return numbers


def _read_numbers(path: Path) -> tuple[int, ...]:
    lines = read_lines(path)
    for number, line in lines or [(1, "")]:
        if not line.isdecimal():
            raise InputError(f"{path}:{number}: expected a class number: {line!r}")
    return tuple(int(line) for _, line in lines)
