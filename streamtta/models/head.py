"""This module finds a network's head, which turns its features into logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from streamtta.errors import InputError, unknown
from streamtta.models.dry_run import Trial, matrices
from streamtta.models.ensemble import members_of

_PRODUCTS = (F.linear, torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm)


class Head:
    """It finds the head in a trial, and from then on notes the features that the head is given.

    `features` names a layer whose output to take as the features instead.
    """

    def __init__(self, trial: Trial, features: str | None = None) -> None:
        network, calls = trial.network, trial.heads()
        self.outputs = trial.scores.shape[1]
        self.rows: list[int] | None = None  # of the weights, if the network returns only some
        if not calls and (selection := trial.selection()):
            calls, self.rows = [selection[0]], selection[1]
        self.layers = [call.layer for call in calls]
        self._one_input = all(call.input is calls[0].input for call in calls)
        self._inline_width = None if calls else _inline_width(trial)
        self._matrix = self._inline_width and self._find_matrix(trial, self._inline_width)
        if features is not None:
            layers = dict(members_of(network)[0].named_modules())
            if features not in layers:
                raise InputError(unknown("layer", features, filter(None, layers)), at=("features",))
            self._tapped = [layers[features]]
            layers[features].register_forward_hook(_note_output)
        else:
            self._tapped = self.layers[:1] if self._one_input else self.layers
            for layer in self._tapped:
                layer.register_forward_pre_hook(_note_input)

    @property
    def has_features(self) -> bool:
        return bool(self._tapped or self._inline_width)

    @property
    def module(self) -> nn.Module | None:
        """What holds the head's parameters."""
        if self._matrix:
            owner, name = self._matrix
            if isinstance(owner, nn.Linear):
                return owner
            return nn.ParameterList(p for n, p in owner.named_parameters() if n == name)
        return nn.ModuleList(self.layers) if len(self.layers) > 1 else next(iter(self.layers), None)

    def run(self, network: nn.Module, inputs: Tensor) -> tuple[Any, Tensor | None]:
        """Return the network's output, and the features. Those of two heads stand side by side."""
        if self._inline_width and not self._tapped:
            with _LastProduct(self.outputs) as product:
                return network(inputs), product.features
        output = network(inputs)
        noted = [vars(layer).pop("noted_features", None) for layer in self._tapped]
        flat = [each.reshape(inputs.shape[0], -1) for each in noted if each is not None]
        return output, torch.cat(flat, 1) if len(flat) > 1 else next(iter(flat), None)

    def weights(self, width: int) -> Tensor | None:
        """Return the head's matrix as (outputs, width), if it has one. Two heads are averaged."""
        found = [getattr(*self._matrix)] if self._matrix else list(map(_weights_of, self.layers))
        if not found:
            return None
        found = [weights.flatten(1) for weights in found]
        if len(found) > 1:
            joined = torch.stack(found).sum(0) if self._one_input else torch.cat(found, 1)
            found = [joined / len(found)]
        weights = found[0] if self.rows is None else found[0][self.rows]
        return next((w for w in (weights, weights.T) if w.shape == (self.outputs, width)), None)

    def _find_matrix(self, trial: Trial, width: int) -> tuple[nn.Module, str] | None:
        fitting = [
            (owner, name)
            for owner in trial.network.modules()
            if owner not in trial.calls
            for name, matrix in matrices(owner).items()
            if sorted(matrix.shape) == sorted((self.outputs, width))
        ]
        return fitting[0] if len(fitting) == 1 else None


class _LastProduct(TorchFunctionMode):
    """It notes the features of a head that is a matrix product written out in `forward`."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.features: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _PRODUCTS and args and result.shape[1:] == (self.outputs,):
            self.features = args[0]
        return result


def _inline_width(trial: Trial) -> int | None:
    with torch.no_grad(), _LastProduct(trial.scores.shape[1]) as product:
        trial.network(trial.inputs.clone())
    features = product.features
    return features.shape[1] if features is not None and len(features) == 2 else None


def _weights_of(layer: nn.Module) -> Tensor:
    weights = getattr(layer, "weight", None)
    return weights if isinstance(weights, Tensor) else next(iter(matrices(layer).values()))


def _note_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    vars(layer)["noted_features"] = _pooled(inputs[0], isinstance(layer, nn.Linear))


def _note_output(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    vars(layer)["noted_features"] = _pooled(output, isinstance(layer, nn.Linear)).clone()


def _pooled(values: Tensor, channels_last: bool) -> Tensor:
    """Average maps or tokens over their positions."""
    if values.ndim <= 2:
        return values
    if channels_last or values.ndim == 3:
        return values.flatten(1, -2).mean(1)
    return values.flatten(2).mean(2)
