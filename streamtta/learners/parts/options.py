"""This module holds the groups of options that several methods share."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator
from torch import Tensor

from streamtta.learners.base import LearnerOptions
from streamtta.learners.parts.optimizer import OptimizerOptions
from streamtta.settings import Share, validation_error
from streamtta.vision.views import Views

Length = Annotated[int, Field(gt=0, le=100_000_000)]
"""This type is for the size of a queue or a number of neighbours. Its upper limit catches typos."""
Count = Annotated[int, Field(gt=0, le=100_000)]
"""This type is for a number that multiplies a step's cost. Its limit is lower than `Length`'s."""


class FixedOptions(LearnerOptions):
    """These are the options of a method that has some settings which cannot be changed."""

    fixed: ClassVar[dict[str, Any]] = {}
    """The authors' code fixes these settings. A scenario may repeat them, but not change them."""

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
                raise validation_error(f"{problem}; remove `{name}`", name)
        return {name: value for name, value in data.items() if name not in stated}


class ScheduleOptions(FixedOptions, OptimizerOptions):
    """These are the options of a method whose learning-rate schedule counts steps from 1."""

    fixed: ClassVar[dict[str, Any]] = {"first_step": 1}


class FlipOptions(LearnerOptions):
    flip: bool = True
    """This lets augmented views be mirrored, which does not suit digits or text."""


class ViewOptions(FlipOptions):
    """These are the options of a method that trains on a weak and a strong view of each image."""

    strong_view: Literal["authors", "light"] = "authors"
    """With `authors`, the strong view is that of the authors' code. `light` leaves out its resized
    crop, as is usual on corruption benchmarks."""
    statistics: Literal["running", "batch"] = "running"
    """Predictions use the `running` BatchNorm statistics, or those of their own `batch`."""

    @field_validator("strong_view", mode="before")
    @classmethod
    def _refuse_the_full_view(cls, view: Any) -> Any:
        if view == "full":
            raise validation_error(
                "there is no `full` view; the default, `authors`, has the resized crop"
            )
        return view

    def strong(self, views: Views, images: Tensor) -> Tensor:
        """Return a strong view of the images, of the kind that `strong_view` names."""
        return views.strong(images, light=self.strong_view == "light")

    @property
    def prediction_mode(self) -> Literal["eval", "batch"]:
        return "batch" if self.statistics == "batch" else "eval"


class VotingOptions(ViewOptions, OptimizerOptions):
    """These are the options that CNG-SFDA takes over from AdaContrast."""

    lr: NonNegativeFloat = 2e-4
    """This is the learning rate."""
    weight_decay: NonNegativeFloat = 1e-4
    """This is the weight of the L2 penalty on the trained parameters."""
    teacher_momentum: Share = 0.999
    """The teacher keeps this share of its weights at each update, and takes the rest from the
    student."""
    queue_size: Length = 16384
    """The vote queue and the key queue each hold this many entries."""
    warmup: Length = 1024
    """Soft voting starts once the vote queue holds this many entries."""
    neighbours: Length = 10
    """This many of the nearest entries in the vote queue vote on a pseudo-label."""
    temperature: PositiveFloat = 0.07
    """This is the temperature of the contrastive losses."""

    @model_validator(mode="after")
    def _warmup_can_end(self) -> Self:
        if self.warmup > self.queue_size:
            problem = f"a queue of {self.queue_size} never reaches the `warmup` of {self.warmup}"
            raise validation_error(f"{problem}; lower `warmup` too", "queue_size")
        return self
