"""This module presents any network to a learner in one way: images in, logits and features out."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

import torch
from torch import Tensor, nn

from streamtta.errors import InputError
from streamtta.models.copies import convert_plain_tensors
from streamtta.models.dry_run import MISFITS, OutputForm, Trial, set_layout, try_out, working_dtype
from streamtta.models.head import Head
from streamtta.models.networks import BottleneckNet
from streamtta.vision.preprocessing import Preprocessing, pair
from streamtta.vision.views import Size

BatchNorm = nn.modules.batchnorm._BatchNorm
Mode = Literal["eval", "batch", "train"]


@dataclass(frozen=True)
class Prediction:
    """What a model, or a learner's `predict`, says of a batch.

    Args:
        logits: (batch, classes). Their softmax is the probability of each class.
        features: (batch, width), as the model's head was given them.
        passes: The network's passes behind logits that were combined or corrected, so that
            `adapt` need not repeat them.

    >>> import torch
    >>> seen = streamtta.Prediction(torch.tensor([[0.0, 2.0]]), features=torch.ones(1, 8))
    >>> seen.logits.argmax(1)
    tensor([1])
    """

    logits: Tensor
    features: Tensor
    passes: tuple["Prediction", ...] = ()


class Classifier(nn.Module):
    """Any classification network as an encoder and a head, with its crop and normalisation.

    It takes the network over, which must be on the CPU. `classes` and `width` count its logits
    and features; `size` is the (height, width) of the views that it takes. `features` names a
    layer whose output to take as the features, in place of the head's input.
    """

    _scale: Tensor
    _shift: Tensor
    _subset: Tensor | None

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        image_size: Size,
        subset: tuple[int, ...] | None = None,
        features: str | None = None,
    ) -> None:
        super().__init__()
        self.network = network.to(working_dtype())
        convert_plain_tensors(network, _in_working_dtype)
        self.size = pair(preprocessing.crop) or image_size
        if self.size[0] > image_size[0] or self.size[1] > image_size[1]:
            raise InputError(
                f"cannot crop {preprocessing.crop} px from images of {image_size[1]} x "
                f"{image_size[0]}; set `resize`, or a smaller `crop`"
            )
        self.bf16 = False
        self._preprocessing = preprocessing
        self._calls_train = any(map(_has_own_train, network.modules()))
        self._set_mode("eval")
        trial, self._layout = try_out(network, self.size)
        for parameter in network.parameters():
            parameter.requires_grad_(False)
        for module in network.modules():
            if isinstance(module, BatchNorm):
                module.register_forward_pre_hook(_spare_a_single_value)
        self._form, self._form_in_training = trial.form, self._try_training(trial)
        self._head = Head(trial, features)
        self._grey = trial.inputs.shape[1] == 1

        constants = torch.tensor([preprocessing.mean, preprocessing.std], dtype=working_dtype())
        mean, std = (constants.mean(1) if self._grey else constants).view(2, -1, 1, 1)
        self.register_buffer("_scale", 1 / std, persistent=False)
        self.register_buffer("_shift", -mean / std, persistent=False)
        self.register_buffer("_subset", subset and torch.tensor(subset), persistent=False)  # type: ignore[arg-type]
        outputs = max(self._head.outputs, 2)
        if subset and max(subset) >= outputs:
            raise InputError(
                f"`subset` has class {max(subset)}, but the model's classes are 0 to {outputs - 1}"
            )
        self.classes = len(subset) if subset else outputs
        with torch.no_grad():
            self.width = self(torch.zeros(2, 3, *self.size)).features.shape[1]

    @property
    def device(self) -> torch.device:
        return self._scale.device

    @property
    def head(self) -> nn.Module | None:
        """The layer that turns features into logits, or a list of them, if any was found."""
        return self._head.module

    @property
    def has_features(self) -> bool:
        """Whether features were found. If not, the logits stand in for them."""
        return self._head.has_features

    def forward(self, images: Tensor, mode: Mode = "eval") -> Prediction:
        """Classify a batch's uint8 images, or float views of them.

        `mode` sets what BatchNorm does: `eval` uses the running statistics, `batch` uses the
        batch's own and keeps no trace of them, and `train` also updates the running ones and
        turns dropout on.
        """
        inputs = self._inputs(images)
        self._set_mode(mode)
        kind = self.device.type  # learners are sized on `meta`, which has no autocast
        with nullcontext() if kind == "meta" else torch.autocast(kind, torch.bfloat16, self.bf16):
            output, features = self._head.run(self.network, inputs)
        form = self._form_in_training if mode == "train" else self._form
        logits = form.logits(output, images.shape[0], inputs.dtype)
        return Prediction(
            logits if self._subset is None else logits[:, self._subset],
            logits if features is None else features.to(inputs.dtype),
        )

    if TYPE_CHECKING:  # nn.Module's own signature returns Any

        def __call__(self, images: Tensor, mode: Mode = "eval") -> Prediction: ...

    def class_weights(self) -> Tensor | None:
        """Return the head's weights, (classes, width), if it is linear."""
        if (weights := self._head.weights(self.width)) is None:
            return None
        if len(weights) == 1:  # as a softmax sees it, one logit is half for and half against
            weights = torch.cat([-weights, weights]) / 2
        return weights if self._subset is None else weights[self._subset]

    def head_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of the head, and of the bottleneck where there is one."""
        parts = [m.bottleneck() for m in self.network.modules() if isinstance(m, BottleneckNet)]
        layers = (layer for layer in (self.head, *parts) if layer is not None)
        return [parameter for layer in layers for parameter in layer.parameters()]

    def _try_training(self, trial: Trial) -> OutputForm:
        """Find the form of the output in training mode, where many networks skip their softmax."""
        buffers = [
            (module, name, buffer, buffer.clone())
            for module in self.network.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        form = trial.form
        self._set_mode("train")
        # A network that cannot train on these images says so itself, if a learner asks it to.
        with torch.random.fork_rng(devices=[]), suppress(InputError, *MISFITS):
            form = Trial(self.network, trial.inputs).form
        self._set_mode("eval")
        for module, name, buffer, before in buffers:
            buffer.data = before
            setattr(module, name, buffer)  # a layer may have replaced it
        return form

    def _inputs(self, images: Tensor) -> Tensor:
        whole = images.dtype == torch.uint8
        if whole:
            top, left = map(self._preprocessing.margin, images.shape[2:], self.size)
            images = images[:, :, top : top + self.size[0], left : left + self.size[1]]
        images = images.to(self._scale.dtype)
        if self._grey:  # as Pillow converts
            red, green, blue = images.split(1, 1)
            images = 0.299 * red + 0.587 * green + 0.114 * blue
            images = images.round() if whole else images
        elif self._preprocessing.bgr:
            images = images.flip(1)
        inputs = torch.addcmul(self._shift, images / 255 if whole else images, self._scale)
        return inputs.contiguous(memory_format=self._layout)

    def _set_mode(self, mode: Mode) -> None:
        modules = list(self.network.modules())
        for module in modules:  # nn.Module's own setter is slow enough to show on small models
            vars(module)["training"] = mode == "train" and not self._calls_train
        if self._calls_train:
            for module in modules:
                if hasattr(module, "attention_bias_cache"):
                    module.train()  # LeViT empties its cache only then, and weights may have moved
            self.network.train(mode == "train")
        for module in modules:
            if isinstance(module, BatchNorm):
                flags = vars(module)
                flags["training"] |= mode == "batch"
                flags["track_running_stats"] = mode != "batch" and module.running_mean is not None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move or convert every tensor of the network. `to`, `cuda` and `cpu` call this."""
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        convert_plain_tensors(self.network, fn)
        if self.device.type == "mps":  # there BatchNorm's gradient is wrong with the channels last
            self._layout = torch.contiguous_format
            set_layout(self.network, self._layout)
        return self


def _in_working_dtype(tensor: Tensor) -> Tensor:
    return tensor.to(working_dtype()) if tensor.is_floating_point() else tensor


def _has_own_train(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train or isinstance(module, torch.jit.ScriptModule)


def _spare_a_single_value(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """One value per channel has no variance, so the running statistics stand in."""
    if norm.training and inputs[0].numel() == inputs[0].shape[1]:
        norm.training = False
