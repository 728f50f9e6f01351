"""This module finds a network's head, which turns its features into logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from streamtta.errors import InputError, describe_unknown
from streamtta.models.dry_run import DryRun, weight_matrices
from streamtta.models.ensemble import members_of

_PRODUCTS = (F.linear, torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mm)


class Head:
    """A `Head` finds a network's head in a dry run, and captures its input in later passes.

    The head is one layer, two layers whose logits are averaged, or a matrix product that is written
    out in `forward`. This module calls the last kind an inline head.

    If `features` names a layer, that layer's output is captured instead.
    """

    def __init__(self, dry_run: DryRun, features: str | None = None) -> None:
        network, calls = dry_run.network, dry_run.heads()
        self.outputs = dry_run.scores.shape[1]
        self.rows: list[int] | None = None
        """If the network returns only a subset of the head's outputs, these are their indices."""
        if not calls and (found := dry_run.subset_head()):
            call, self.rows = found
            calls = [call]
        self.layers = [call.layer for call in calls]
        self._layers_share_input = all(call.input is calls[0].input for call in calls)
        self._inline_width = None if calls else _inline_width(dry_run)
        self._inline_matrix = (
            self._find_inline_matrix(dry_run, self._inline_width) if self._inline_width else None
        )
        if features is not None:
            layers = dict(members_of(network)[0].named_modules())
            if features not in layers:
                raise InputError(
                    describe_unknown("layer", features, filter(None, layers)), at=("features",)
                )
            self._hooked_layers = [layers[features]]
            layers[features].register_forward_hook(_capture_output)
        else:
            self._hooked_layers = self.layers[:1] if self._layers_share_input else self.layers
            for layer in self._hooked_layers:
                layer.register_forward_pre_hook(_capture_input)

    @property
    def has_features(self) -> bool:
        return bool(self._hooked_layers or self._inline_width)

    @property
    def module(self) -> nn.Module | None:
        """Return the module that holds the head's parameters, or None if no head was found."""
        if self._inline_matrix:
            owner, name = self._inline_matrix
            if isinstance(owner, nn.Linear):
                return owner
            return nn.ParameterList(p for n, p in owner.named_parameters() if n == name)
        if len(self.layers) > 1:
            return nn.ModuleList(self.layers)
        return self.layers[0] if self.layers else None

    def run(self, network: nn.Module, inputs: Tensor) -> tuple[Any, Tensor | None]:
        """Run the network, and return its output and the features.

        If two head layers have different inputs, those inputs are concatenated as the features.
        """
        if self._inline_width and not self._hooked_layers:
            with _LastProduct(self.outputs) as product:
                return network(inputs), product.features
        output = network(inputs)
        captured = [vars(layer).pop("noted_features", None) for layer in self._hooked_layers]
        flat = [each.reshape(inputs.shape[0], -1) for each in captured if each is not None]
        if len(flat) > 1:
            return output, torch.cat(flat, 1)
        return output, flat[0] if flat else None

    def weights(self, width: int) -> Tensor | None:
        """Return the head's matrix, of shape (outputs, width), or None. Two heads are averaged."""
        if self._inline_matrix:
            found = [getattr(*self._inline_matrix)]
        elif self.layers:
            found = [_weights_of(layer) for layer in self.layers]
        else:
            return None
        found = [weights.flatten(1) for weights in found]
        if len(found) > 1:
            joined = torch.stack(found).sum(0) if self._layers_share_input else torch.cat(found, 1)
            found = [joined / len(found)]
        weights = found[0] if self.rows is None else found[0][self.rows]
        return next((w for w in (weights, weights.T) if w.shape == (self.outputs, width)), None)

    def _find_inline_matrix(self, dry_run: DryRun, width: int) -> tuple[nn.Module, str] | None:
        """Return the module and the name of an inline head's weights, if only one matrix fits."""
        candidates = [
            (owner, name)
            for owner in dry_run.network.modules()
            if owner not in dry_run.calls
            for name, matrix in weight_matrices(owner).items()
            if sorted(matrix.shape) == sorted((self.outputs, width))
        ]
        return candidates[0] if len(candidates) == 1 else None


class _LastProduct(TorchFunctionMode):
    """This torch mode keeps the input of the last matrix product that gives class scores."""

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


def _inline_width(dry_run: DryRun) -> int | None:
    """Return the number of features of an inline head, or None if the network has none."""
    with torch.no_grad(), _LastProduct(dry_run.scores.shape[1]) as product:
        dry_run.network(dry_run.inputs.clone())
    features = product.features
    return features.shape[1] if features is not None and len(features) == 2 else None


def _weights_of(layer: nn.Module) -> Tensor:
    weights = getattr(layer, "weight", None)
    return weights if isinstance(weights, Tensor) else next(iter(weight_matrices(layer).values()))


def _capture_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    vars(layer)["noted_features"] = _pooled(inputs[0], isinstance(layer, nn.Linear))


def _capture_output(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    vars(layer)["noted_features"] = _pooled(output, isinstance(layer, nn.Linear)).clone()


def _pooled(values: Tensor, channels_last: bool) -> Tensor:
    """Average feature maps or tokens over their positions."""
    if values.ndim <= 2:
        return values
    if channels_last or values.ndim == 3:
        return values.flatten(1, -2).mean(1)
    return values.flatten(2).mean(2)
