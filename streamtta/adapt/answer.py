"""What an `Adapter` says about a batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from streamtta.store.tables import NO_PREDICTION


@dataclass(frozen=True)
class Answer:
    """What `Adapter.step` and `Adapter.predict` return. Its tensors are on the adapter's device.

    Args:
        logits: (batch, classes).
        features: (batch, width), as the model's head saw them.
        adapted: Whether the learner learnt in this step.
        reset: Whether `reset_every` reset it before it did.
        alarm: Whether it was reset because its outputs were not finite, or because the guard
            found it collapsed.
        diagnostics: What the learner logged, such as its loss.

    >>> import torch
    >>> answer = streamtta.Answer(torch.tensor([[0.0, 2.0]]), torch.zeros(1, 8))
    >>> answer.classes, answer.confidence
    (tensor([1]), tensor([0.8808]))
    """

    logits: Tensor
    features: Tensor
    adapted: bool = False
    reset: bool = False
    alarm: bool = False
    diagnostics: Mapping[str, Tensor | float] = field(default_factory=dict)

    @property
    def confidence(self) -> Tensor:
        """The probability of each image's class."""
        return self.logits.float().softmax(1).amax(1)

    @property
    def classes(self) -> Tensor:
        """Each image's class, or -1 where the output is not finite."""
        return torch.where(self.confidence.isfinite(), self.logits.argmax(1), NO_PREDICTION)


NO_ANSWER = Answer(torch.empty(0, 1), torch.empty(0, 1))
"""For a simulated step that is not graded, or has no images."""
