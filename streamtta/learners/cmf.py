"""This module implements CMF, continual momentum filtering (Lee and Chang, ICLR 2024)."""

from streamtta.errors import InputError
from streamtta.learners.parts.teacher import move_towards, snapshot
from streamtta.learners.registry import register_learner
from streamtta.learners.roid import Roid, RoidOptions
from streamtta.models.classifier import Classifier
from streamtta.settings import Share

_VIT_B_NORM_PARAMETERS = 38400


class CmfOptions(RoidOptions):
    source_momentum: Share = 0.99
    """The hidden weights are the state of a Kalman filter. Each step keeps this share of them, and
    takes the rest from the source's weights."""
    hidden_momentum: Share = 0.99
    """Each step keeps this share of the adapted weights, and takes the rest from the hidden
    ones."""
    process_noise: Share = 0.005
    """This is the Kalman filter's process noise for a ViT-B. For another model, it is scaled by the
    number of trained parameters."""


@register_learner("cmf")
class Cmf(Roid):
    """CMF is ROID, but averages its weights with hidden ones that a Kalman filter tracks.

    >>> streamtta.check_learner(streamtta.learners.Cmf, steps=2, process_noise=0.01)
    """

    Options = CmfOptions
    options: CmfOptions

    def __init__(self, model: Classifier, options: CmfOptions) -> None:
        super().__init__(model, options)
        scale = sum(each.numel() for each in self._trained) / _VIT_B_NORM_PARAMETERS
        self._noise = options.process_noise * scale
        if self._noise >= 1:
            raise InputError(f"for this model, `process_noise` must be below {1 / scale:.3g}")
        self.hidden = snapshot(self._trained)
        self.variance = 0.0

    def _ensemble_weights(self) -> None:
        # The filter predicts that the hidden weights move towards the source's.
        momentum = self.options.source_momentum
        move_towards(self.hidden, self._source, momentum)
        variance = momentum**2 * self.variance + self._noise

        # The filter then observes the adapted weights. The bounds on `kept` are the authors'.
        kept = max((1 - self._noise) / (variance + 1 - self._noise), 0.89)
        kept = kept if kept < 0.9999 else 1
        move_towards(self.hidden, self._trained, kept)
        self.variance = kept * variance
        move_towards(self._trained, self.hidden, self.options.hidden_momentum)
