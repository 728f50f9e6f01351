"""This module holds the groups of options that several methods share."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator
from torch import Tensor

from streamtta.learners.base import LearnerOptions
from streamtta.learners.parts.optimizer import OptimizerOptions
from streamtta.settings import Share, mistake
from streamtta.vision.views import Views

Length = Annotated[int, Field(gt=0, le=100_000_000)]
"""A number of samples to hold or to search. The limit catches a slip of the finger."""
Count = Annotated[int, Field(gt=0, le=100_000)]
"""A number that multiplies the time or the memory of every step."""


class FixedOptions(LearnerOptions):
    fixed: ClassVar[dict[str, Any]] = {}
    """These are choices of the authors' code. A scenario may state them, but not change them."""

    @model_validator(mode="before")
    @classmethod
    def _check_fixed_choices(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        stated = (data.keys() & cls.fixed.keys()) - cls.model_fields.keys()
        for name in sorted(stated):
            value = str(cls.fixed[name]).lower()  # A scenario's values arrive as text.
            if str(data[name]).lower() != value:
                problem = f"the method always runs as its authors' code does, with {name}: {value}"
                raise mistake(f"{problem}; remove `{name}`", name)
        return {name: value for name, value in data.items() if name not in stated}


class ScheduleOptions(FixedOptions, OptimizerOptions):
    fixed: ClassVar[dict[str, Any]] = {"first_step": 1}


class FlipOptions(LearnerOptions):
    flip: bool = True
    """Whether views may be mirrored. Turn it off for digits and text."""


class ViewOptions(FlipOptions):
    strong_view: Literal["authors", "light"] = "authors"
    """`authors` is the view of the method's own code. `light` has no resized crop, as is usual on
    corruption benchmarks."""
    statistics: Literal["running", "batch"] = "running"
    """The BatchNorm statistics that predictions use."""

    @field_validator("strong_view", mode="before")
    @classmethod
    def _refuse_the_full_view(cls, view: Any) -> Any:
        if view == "full":
            raise mistake("there is no `full` view; the default, `authors`, has the resized crop")
        return view

    def strong(self, views: Views, images: Tensor) -> Tensor:
        return views.strong(images, self.strong_view == "light")

    @property
    def prediction_mode(self) -> Literal["eval", "batch"]:
        return "batch" if self.statistics == "batch" else "eval"


class VotingOptions(ViewOptions, OptimizerOptions):
    """What CNG-SFDA takes over from AdaContrast."""

    lr: NonNegativeFloat = 2e-4
    weight_decay: NonNegativeFloat = 1e-4
    teacher_momentum: Share = 0.999
    queue_size: Length = 16384
    """The length of the vote queue and of the key queue."""
    warmup: Length = 1024
    """Soft voting starts once the vote queue holds this many entries."""
    neighbours: Length = 10
    """How many queue entries vote on a pseudo-label."""
    temperature: PositiveFloat = 0.07
    """Of the contrastive losses."""

    @model_validator(mode="after")
    def _warmup_can_end(self) -> Self:
        if self.warmup > self.queue_size:
            problem = f"a queue of {self.queue_size} never holds the {self.warmup} of `warmup`"
            raise mistake(f"{problem}; lower `warmup` too", "queue_size")
        return self
