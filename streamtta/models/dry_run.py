"""This module runs a network on two dummy images, to see what it takes and what it returns.

Such a dry run shows the network's number of input channels, the memory layout that it accepts, the
form of its output, and which of its layers score the classes.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from streamtta.errors import InputError, first_few
from streamtta.models.position_embeddings import adapt_to_image_size
from streamtta.vision.views import Size

BAD_INPUT_ERRORS = (RuntimeError, AssertionError, ValueError, TypeError, IndexError)
"""A network raises one of these when it cannot take its input."""


def find_working_input(network: nn.Module, size: Size) -> tuple["DryRun", torch.memory_format]:
    """Find an input that the network accepts, and return its dry run and its memory layout.

    Colour is tried before grey, and the faster layout first. The network must be on the CPU and in
    evaluation mode. It is left in the layout that was found, and is adapted to `size` if it was
    built for another size.
    """
    try:
        return _try_inputs(network, size)
    except BAD_INPUT_ERRORS as error:
        failure = error
    with suppress(*BAD_INPUT_ERRORS):
        if adapt_to_image_size(network, size):
            return _try_inputs(network.eval(), size)
    raise InputError(
        f"the model cannot take images of {size[1]} x {size[0]} ({failure}); check `resize` and "
        "`crop`"
    )


@dataclass(frozen=True)
class OutputForm:
    """This says where the scores are in a network's output, and whether they are probabilities."""

    index: int
    """If the output is a tuple, the scores have this index in it."""
    are_probabilities: bool

    def logits(self, output: Any, samples: int, dtype: torch.dtype) -> Tensor:
        """Return the logits in an output.

        A binary classifier's single score becomes two logits, with 0 for class 0.
        """
        scores = class_scores(output, samples, self.index).to(dtype)
        binary = scores.shape[1] == 1
        if self.are_probabilities:
            tiny = torch.finfo(dtype).tiny
            scores = scores.logit(1e-7) if binary else scores.clamp(min=tiny).log()
        return F.pad(scores, (1, 0)) if binary else scores


@dataclass(frozen=True)
class LayerCall:
    """A layer call records the input and the output of one layer in a forward pass."""

    layer: nn.Module
    input: Tensor
    output: Tensor

    @property
    def is_flat(self) -> bool:
        """Return whether the layer gave one vector for each image, and not for each position."""
        return self.output.squeeze().ndim <= 2

    @property
    def scores(self) -> Tensor:
        """Return a view of the output that has the layer's units on its last axis."""
        return self.output if isinstance(self.layer, nn.Linear) else self.output.movedim(1, -1)


class DryRun:
    """A dry run is one forward pass that records the input and output of each layer with weights.

    `heads` and `subset_head` work only if the network is in evaluation mode.
    """

    def __init__(self, network: nn.Module, inputs: Tensor) -> None:
        self.network, self.inputs = network, inputs
        output, self.calls = self._run()
        self.index = self._index_of_scores(output)
        self.scores = class_scores(output, len(inputs), self.index)
        if len(self.scores) != len(inputs):
            raise ValueError(f"it answers {len(inputs)} images with {len(self.scores)} rows")

    @property
    def form(self) -> OutputForm:
        return OutputForm(self.index, self._gives_probabilities())

    def heads(self) -> list[LayerCall]:
        """Return the calls of the layers whose outputs become the class scores.

        A distilled network has two such layers.
        """
        classes = self.scores.shape[1]
        candidates = [call for call in self.calls.values() if call.scores.shape[-1] == classes]
        flat = [call for call in candidates if call.is_flat]
        # Usually, the network returns the output of one layer unchanged.
        if len(flat) == 1 and flat[0].output.data_ptr() == self.scores.data_ptr():
            return flat
        found: list[LayerCall] = []
        for call in reversed(flat):
            if self._is_head(call, found):
                found.insert(0, call)
        # Failing that, the head may score every position before the pooling, as SqueezeNet's does.
        last = [call for call in candidates if not call.is_flat][-1:]
        return found or [call for call in last if self._is_head(call, [])]

    def subset_head(self) -> tuple[LayerCall, list[int]] | None:
        """Find the head of a network that returns only some of its head's outputs.

        Return the head's call and the indices of those outputs, or None if there is no such layer.
        """
        for call in reversed(self.calls.values()):
            if call.output.ndim == 2 and torch.isin(self.scores, call.output).all():
                same = self.scores[0, :, None] == call.output[0]
                return call, same.int().argmax(1).tolist()
        return None

    def _gives_probabilities(self) -> bool:
        """Return whether the network ends in a softmax, or in a sigmoid if it has one output."""
        scores = self.scores
        if scores.shape[1] > 1:
            return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-5).all())
        outputs = (call.output.reshape(-1, 1) for call in self.calls.values())
        return any(torch.equal(output.sigmoid(), scores) for output in outputs)

    def _is_head(self, call: LayerCall, later_heads: list[LayerCall]) -> bool:
        """Test whether a layer is a head, by increasing its output for the lowest-scoring class.

        The layer is a head if that class's score rises the most, and the inputs of `later_heads` do
        not change.
        """
        weakest = self.scores.argmin(1)

        def raise_weakest(changed: LayerCall) -> None:
            if changed.layer is call.layer:
                for row, unit in zip(changed.scores, weakest, strict=True):
                    row[..., unit] += 10 + 10 * call.output.abs().max()

        output, calls = self._run(raise_weakest)
        rise = class_scores(output, len(self.inputs), self.index) - self.scores
        return (
            bool(rise.max() > 0)
            and torch.equal(rise.argmax(1), weakest)
            and all(_nearly_equal(calls[head.layer].input, head.input) for head in later_heads)
        )

    def _index_of_scores(self, output: Any) -> int:
        """Return the index of the logits, if the output is a tuple.

        The index is 0, unless the first item holds the features, probabilities or predicted
        classes.
        """
        if isinstance(output, tuple | list):
            for index, member in enumerate(output):
                if _is_derived_from(output[0], member) or any(
                    call.input is output[0] and call.output is member
                    for call in self.calls.values()
                ):
                    return index
        return 0

    def _run(
        self, change: Callable[[LayerCall], None] = lambda call: None
    ) -> tuple[Any, dict[nn.Module, LayerCall]]:
        """Run the network, and return its output and the last call of each layer, in order.

        Only the innermost layers with weights are recorded. `change` may alter a layer's output in
        place, before the network goes on.
        """
        calls: dict[nn.Module, LayerCall] = {}

        def record(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            if (
                inputs
                and isinstance(inputs[0], Tensor)
                and isinstance(output, Tensor)
                and output.ndim > 1
                and len(output) == len(self.inputs)
                and not any(inner in calls for inner in layer.modules() if inner is not layer)
            ):
                calls.pop(layer, None)
                calls[layer] = LayerCall(layer, inputs[0], output)
                change(calls[layer])

        with ExitStack() as hooks, torch.no_grad():
            for layer in filter(_has_weights, self.network.modules()):
                if layer is not self.network:
                    hooks.enter_context(layer.register_forward_hook(record))
            return self.network(self.inputs.clone()), calls


def class_scores(output: Any, samples: int, index: int = 0) -> Tensor:
    """Return the class scores in a network's output, with the shape (samples, outputs).

    If the output is a tuple, `index` is their index in it.
    """
    if isinstance(output, tuple | list):  # In training, Inception adds its auxiliary logits.
        output = output[index]
    elif isinstance(output, Mapping):
        if "logits" not in output:
            raise InputError(f"the model returns {first_few(list(output))}, but no `logits`")
        output = output["logits"]
    scores = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    if not isinstance(scores, Tensor) or not scores.is_floating_point():
        kind = scores.dtype if isinstance(scores, Tensor) else type(output).__name__
        raise InputError(f"the model must return logits, but returns {kind}")
    if scores.ndim == 2:
        return scores
    if scores.squeeze().ndim > 2:
        raise InputError(
            f"the model must return one logit per class, but returns {list(scores.shape[1:])} "
            "values per image"
        )
    return scores.reshape(samples, -1)


def working_dtype() -> torch.dtype:
    """Return the type that networks run in: float32, or float64 if that is torch's default."""
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def dummy_images(channels: int, size: tuple[int, int]) -> Tensor:
    """Return two fixed images, which are made without using any random generator."""
    count = 2 * channels * size[0] * size[1]
    return torch.arange(count, dtype=working_dtype()).sin().view(2, channels, *size)


def weight_matrices(layer: nn.Module) -> dict[str, Tensor]:
    """Return the layer's own weight matrices, without its biases and scales."""
    own = chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False))
    return {name: tensor for name, tensor in own if tensor.ndim > 1 and tensor.is_floating_point()}


def _try_inputs(network: nn.Module, size: Size) -> tuple[DryRun, torch.memory_format]:
    """Try each number of channels and each layout, and return the first dry run that succeeds."""
    # Channels-last is faster, but a network that calls `view` may need the contiguous layout.
    layouts = [torch.channels_last, torch.contiguous_format]
    if any(map(_crashes_with_channels_last, network.modules())):
        del layouts[0]
    failures = {}
    for channels in 3, 1:
        images = dummy_images(channels, size)
        for layout in layouts:
            try:
                network.to(memory_format=layout)
                return DryRun(network, images.contiguous(memory_format=layout)), layout
            except BAD_INPUT_ERRORS as error:
                failures[channels] = error
    raise failures[3]


def _crashes_with_channels_last(layer: nn.Module) -> bool:
    """Return whether this is a narrow, strided 1 x 1 convolution.

    On some CPUs, torch 2.14 corrupts memory in such a layer's backward pass with channels-last.
    """
    return (
        isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1)
        and layer.stride != (1, 1)
        and layer.in_channels < 16
    )


def _is_derived_from(first: Any, logits: Any) -> bool:
    """Return whether `first` holds the probabilities or the predicted classes of these logits."""
    if not (isinstance(first, Tensor) and isinstance(logits, Tensor)):
        return False
    if first is logits or logits.ndim != 2 or not logits.is_floating_point():
        return False
    made = logits.softmax(1), logits.sigmoid(), logits.argmax(1)
    return any(
        (each.shape, each.dtype) == (first.shape, first.dtype) and torch.allclose(each, first)
        for each in made
    ) and not torch.equal(first, logits)


def _nearly_equal(one: Tensor, other: Tensor) -> bool:
    """Compare loosely, since two passes over the same images may round differently."""
    return torch.allclose(one, other, rtol=1e-3, atol=1e-3)


def _has_weights(layer: nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule):  # TorchScript modules take no hooks.
        return False
    return isinstance(layer, nn.Linear | nn.Conv2d) or bool(weight_matrices(layer))
