"""This module runs a network on two made-up images, to see what it takes and what it returns.

That shows its number of channels, its memory layout, the form of its output, and which of its
layers score the classes.
"""

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from streamtta.errors import InputError, some
from streamtta.models.ensemble import members_of
from streamtta.vision.views import Size

# MERGED sizes.py: This module lets a network built for one size of image, such as a ViT, take another.


def take_size(network: nn.Module, size: Size) -> bool:
    """Have the network's own library interpolate its position embeddings, if it can."""
    return all(_take_size(member, size) for member in members_of(network))


def _take_size(network: nn.Module, size: Size) -> bool:
    for module in network.modules():
        if hasattr(module, "set_input_size"):
            _resize_timm(module, size)
        elif type(module).__module__ == "torchvision.models.vision_transformer":
            _resize_torchvision(module, size)
        elif "interpolate_pos_encoding" in inspect.signature(type(module).forward).parameters:
            module.register_forward_pre_hook(_ask_to_interpolate, with_kwargs=True)
        else:
            continue
        return True
    return False


def stored_size(network: nn.Module, weights: dict[str, Tensor]) -> Size | None:
    """Return the square size of image that the weights' position embeddings were made for."""
    patches = next((m for m in network.modules() if isinstance(m, nn.Conv2d)), None)
    for name, embeddings in weights.items():
        if patches and "pos" in name and embeddings.ndim == 3:
            side = math.isqrt(embeddings.shape[1]) * patches.stride[0]  # class tokens round off
            return side, side
    return None


def _resize_timm(network: Any, size: Size) -> None:
    kept = {}
    if "window_size" in inspect.signature(network.set_input_size).parameters:
        # Or Swin would choose other windows than those that it was trained with.
        windows = (m.window_size for m in network.modules() if hasattr(m, "window_size"))
        kept["window_size"] = next(windows)
    network.set_input_size(img_size=size, **kept)


def _resize_torchvision(network: Any, size: Size) -> None:
    from torchvision.models.vision_transformer import interpolate_embeddings

    name = "encoder.pos_embedding"
    old = OrderedDict({name: network.encoder.pos_embedding.detach()})
    new = interpolate_embeddings(size[0], network.patch_size, old)[name]
    network.encoder.pos_embedding = nn.Parameter(new.contiguous())
    network.image_size = size[0]


def _ask_to_interpolate(
    network: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return args, kwargs | {"interpolate_pos_encoding": True}


MISFITS = (RuntimeError, AssertionError, ValueError, TypeError, IndexError)
"""What a network raises when it cannot take its input."""


@dataclass(frozen=True)
class OutputForm:
    """Where the class scores are in a network's output, and whether they are probabilities."""

    place: int
    are_probabilities: bool

    def logits(self, output: Any, samples: int, dtype: torch.dtype) -> Tensor:
        """Return the logits. One score is that of class 1 against class 0, so it becomes two."""
        scores = scores_of(output, samples, self.place).to(dtype)
        binary = scores.shape[1] == 1
        if self.are_probabilities:
            tiny = torch.finfo(dtype).tiny
            scores = scores.logit(1e-7) if binary else scores.clamp(min=tiny).log()
        return F.pad(scores, (1, 0)) if binary else scores


@dataclass(frozen=True)
class Call:
    """What went into a layer, and what came out."""

    layer: nn.Module
    input: Tensor
    output: Tensor

    @property
    def is_flat(self) -> bool:
        """Whether it gave one vector an image, and not one for each position."""
        return self.output.squeeze().ndim <= 2

    @property
    def scores(self) -> Tensor:
        """A view of the output with the layer's units last."""
        return self.output if isinstance(self.layer, nn.Linear) else self.output.movedim(1, -1)


class Trial:
    """One pass of a network. `heads` and `selection` need it to be in evaluation mode."""

    def __init__(self, network: nn.Module, inputs: Tensor) -> None:
        self.network, self.inputs = network, inputs
        output, self.calls = self._run()
        self.place = self._place_of_scores(output)
        self.scores = scores_of(output, len(inputs), self.place)
        if len(self.scores) != len(inputs):
            raise ValueError(f"it answers {len(inputs)} images with {len(self.scores)} rows")

    @property
    def form(self) -> OutputForm:
        return OutputForm(self.place, self._gives_probabilities())

    def heads(self) -> list[Call]:
        """Return the layers whose outputs become the scores. A distilled network has two."""
        classes = self.scores.shape[1]
        fitting = [call for call in self.calls.values() if call.scores.shape[-1] == classes]
        flat = [call for call in fitting if call.is_flat]
        if len(flat) == 1 and flat[0].output.data_ptr() == self.scores.data_ptr():
            return flat
        found: list[Call] = []
        for call in reversed(flat):
            if self._decides(call, found):
                found.insert(0, call)
        # SqueezeNet scores every position, and then pools.
        last = [call for call in fitting if not call.is_flat][-1:]
        return found or [call for call in last if self._decides(call, [])]

    def selection(self) -> tuple[Call, list[int]] | None:
        """Return a layer of whose outputs the network returns only some, and which those are."""
        for call in reversed(self.calls.values()):
            if call.output.ndim == 2 and torch.isin(self.scores, call.output).all():
                same = self.scores[0, :, None] == call.output[0]
                return call, same.int().argmax(1).tolist()
        return None

    def _gives_probabilities(self) -> bool:
        """Tell whether the network ends in a softmax, or with one output in a sigmoid."""
        scores = self.scores
        if scores.shape[1] > 1:
            return bool((scores >= 0).all() and ((scores.sum(1) - 1).abs() < 1e-5).all())
        outputs = (call.output.reshape(-1, 1) for call in self.calls.values())
        return any(torch.equal(output.sigmoid(), scores) for output in outputs)

    def _decides(self, call: Call, later_heads: list[Call]) -> bool:
        """Tell whether raising an output of the layer raises that class, by no other head."""
        weakest = self.scores.argmin(1)

        def raise_weakest(changed: Call) -> None:
            if changed.layer is call.layer:
                for row, unit in zip(changed.scores, weakest, strict=True):
                    row[..., unit] += 10 + 10 * call.output.abs().max()

        output, calls = self._run(raise_weakest)
        rise = scores_of(output, len(self.inputs), self.place) - self.scores
        return (
            bool(rise.max() > 0)
            and torch.equal(rise.argmax(1), weakest)
            and all(_alike(calls[head.layer].input, head.input) for head in later_heads)
        )

    def _place_of_scores(self, output: Any) -> int:
        """Find the logits in a tuple. They come first, unless features or their own softmax do."""
        if isinstance(output, tuple | list):
            for place, member in enumerate(output):
                if _is_made_from(output[0], member) or any(
                    call.input is output[0] and call.output is member
                    for call in self.calls.values()
                ):
                    return place
        return 0

    def _run(
        self, change: Callable[[Call], None] = lambda call: None
    ) -> tuple[Any, dict[nn.Module, Call]]:
        """Return the output, and the last call of each innermost layer with weights, in order."""
        calls: dict[nn.Module, Call] = {}

        def note(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            if (
                inputs
                and isinstance(inputs[0], Tensor)
                and isinstance(output, Tensor)
                and output.ndim > 1
                and len(output) == len(self.inputs)
                and not any(inner in calls for inner in layer.modules() if inner is not layer)
            ):
                calls.pop(layer, None)
                calls[layer] = Call(layer, inputs[0], output)
                change(calls[layer])

        with ExitStack() as hooks, torch.no_grad():
            for layer in filter(_has_weights, self.network.modules()):
                if layer is not self.network:
                    hooks.enter_context(layer.register_forward_hook(note))
            return self.network(self.inputs.clone()), calls


def try_out(network: nn.Module, size: Size) -> tuple[Trial, torch.memory_format]:
    """Run the network in colour or else in grey, and leave it in the fastest layout that works.

    The network must be on the CPU and in evaluation mode.
    """
    try:
        return _first_that_runs(network, size)
    except MISFITS as error:
        failure = error
    with suppress(*MISFITS):
        if take_size(network, size):
            return _first_that_runs(network.eval(), size)
    raise InputError(
        f"the model cannot take images of {size[1]} x {size[0]} ({failure}); check `resize` and "
        "`crop`"
    )


def _first_that_runs(network: nn.Module, size: Size) -> tuple[Trial, torch.memory_format]:
    layouts = [torch.channels_last, torch.contiguous_format]  # `view` needs the second
    if any(map(_crashes_with_channels_last, network.modules())):
        del layouts[0]
    failures = {}
    for channels in 3, 1:
        images = made_up_images(channels, size)
        for layout in layouts:
            try:
                set_layout(network, layout)
                return Trial(network, images.contiguous(memory_format=layout)), layout
            except MISFITS as error:
                failures[channels] = error
    raise failures[3]


def _crashes_with_channels_last(layer: nn.Module) -> bool:
    """On some CPUs, torch 2.14 corrupts memory in the backward pass of such a narrow shortcut."""
    return (
        isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1) != layer.stride
        and layer.in_channels < 16
    )


def set_layout(network: nn.Module, layout: torch.memory_format) -> None:
    network.to(memory_format=layout)


def scores_of(output: Any, samples: int, place: int = 0) -> Tensor:
    """Return the class scores as (samples, outputs). In a tuple, they are at `place`."""
    if isinstance(output, tuple | list):  # Inception adds its auxiliary logits when training
        output = output[place]
    elif isinstance(output, Mapping):
        if "logits" not in output:
            raise InputError(f"the model returns {some(list(output))}, but no `logits`")
        output = output["logits"]
    scores = output if isinstance(output, Tensor) else getattr(output, "logits", None)
    if not isinstance(scores, Tensor) or not scores.is_floating_point():
        kind = scores.dtype if isinstance(scores, Tensor) else type(output).__name__
        raise InputError(f"the model must return logits, and returns {kind}")
    if scores.ndim == 2:
        return scores
    if scores.squeeze().ndim > 2:
        raise InputError(
            f"the model must return one logit a class, and returns {list(scores.shape[1:])} "
            "values an image"
        )
    return scores.reshape(samples, -1)


def working_dtype() -> torch.dtype:
    """Return single precision, unless torch's default for a learner's tensors is double."""
    return torch.promote_types(torch.get_default_dtype(), torch.float32)


def made_up_images(channels: int, size: tuple[int, int]) -> Tensor:
    count = 2 * channels * size[0] * size[1]
    return torch.arange(count, dtype=working_dtype()).sin().view(2, channels, *size)


def matrices(layer: nn.Module) -> dict[str, Tensor]:
    """Return the layer's own weights, without its biases and scales."""
    own = chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False))
    return {name: tensor for name, tensor in own if tensor.ndim > 1 and tensor.is_floating_point()}


def _is_made_from(first: Any, logits: Any) -> bool:
    """Tell whether `first` holds the probabilities or the predicted classes of these logits."""
    if not (isinstance(first, Tensor) and isinstance(logits, Tensor)):
        return False
    if first is logits or logits.ndim != 2 or not logits.is_floating_point():
        return False
    made = logits.softmax(1), logits.sigmoid(), logits.argmax(1)
    return any(
        (each.shape, each.dtype) == (first.shape, first.dtype) and torch.allclose(each, first)
        for each in made
    ) and not torch.equal(first, logits)


def _alike(one: Tensor, other: Tensor) -> bool:
    """Two passes over the same images may round otherwise."""
    return torch.allclose(one, other, rtol=1e-3, atol=1e-3)


def _has_weights(layer: nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule):  # it takes no hooks
        return False
    return isinstance(layer, nn.Linear | nn.Conv2d) or bool(matrices(layer))
