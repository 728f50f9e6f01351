"""This module gives a ViT prompts, which are learnt tokens that pass through its blocks.

FOA and DPCore both learn prompts that bring the statistics of a batch back to the source's.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from streamtta.errors import InputError
from streamtta.models import architectures
from streamtta.models.checkpoints import Checkpoint
from streamtta.models.classifier import Classifier, Prediction

_ARCH = "prompted-vit"
_CLASS_TOKENS = ("cls_token", "class_token", "class_embedding")
_NEEDS_VIT = "it learns prompts for a ViT"


class PromptedVit:
    """This wrapper adds prompts to a classifier, and can run it with other prompts instead."""

    def __init__(self, model: Classifier, count: int) -> None:
        self.model, self._prompts = model, Prompts(model.network, count)
        blocks, modules = _blocks(model.network), list(model.network.modules())
        # A block's output is read after the next LayerNorm, or directly if no LayerNorm follows.
        later = modules[modules.index(blocks) + len(list(blocks.modules())) :]
        last = next((module for module in later if isinstance(module, nn.LayerNorm)), blocks[-1])
        self._summary_layers = [*(_norms(block)[0] for block in list(blocks)[1:]), last]
        names = (name for name, _ in model.network.named_parameters())
        self._has_class_token = any(name.endswith(_CLASS_TOKENS) for name in names)
        try:  # A trial pass shows whether the blocks accept further tokens.
            with torch.no_grad():
                blank = torch.zeros(2, 3, *model.size, device=model.device)
                shapes = [summary.shape for summary in self.run(blank, self.prompts)[1]]
        except (RuntimeError, ValueError, AssertionError):
            shapes = []
        if shapes != [(2, self.prompts.shape[1])] * len(blocks):
            raise InputError(
                f"{_NEEDS_VIT}, and this model's blocks cannot take further tokens, as with "
                "windows or relative positions"
            )

    @property
    def prompts(self) -> nn.Parameter:
        """These are the prompts that the model uses outside `run`, (count, width)."""
        return self._prompts.tokens

    def run(self, images: Tensor, prompts: Tensor) -> tuple[Prediction, list[Tensor]]:
        """Return the prediction under these prompts, and the class token after each block.

        Each token is taken from the output of the next LayerNorm. A ViT that has no class token
        gives the mean of the image's tokens instead.
        """
        summaries: list[Tensor] = []

        def record(layer: nn.Module, inputs: Any, output: Any) -> None:
            tokens = output[0] if isinstance(output, tuple) else output
            if tokens.ndim == 3 and self._has_class_token:
                tokens = tokens[:, 0]
            elif tokens.ndim == 3:
                # The prompts have been removed before the last layer.
                first = 1 if layer is self._summary_layers[-1] else 1 + len(prompts)
                tokens = torch.cat([tokens[:, :1], tokens[:, first:]], 1).mean(1)
            summaries.append(tokens.to(prompts.dtype, copy=True))

        with ExitStack() as undo:
            for layer in self._summary_layers:
                undo.enter_context(layer.register_forward_hook(record))
            self._prompts.tried.append(prompts)
            undo.callback(self._prompts.tried.clear)
            return self.model(images), summaries


class Prompts(nn.Module):
    """This layer stores the prompts inside a network, so they are saved and copied with it.

    They are also exported with it. The prompts are inserted before the first block and removed
    after the last, so that the network's pooling never sees them.
    """

    def __init__(self, network: nn.Module, count: int) -> None:
        super().__init__()
        blocks = _blocks(network)
        if hasattr(blocks[0], "prompts"):
            raise InputError("it adds prompts, and the model already has prompts")
        norm = _norms(blocks[0])[0]
        width = norm.normalized_shape[0]
        patches = next((m for m in network.modules() if isinstance(m, nn.Conv2d)), None)
        # The prompts start in Xavier's range for the patch embedding, as in VPT (Jia et al., 2022).
        bound = math.sqrt(6 / (width + (patches.weight[0].numel() if patches else width)))
        start = torch.empty(count, width, dtype=torch.float32).uniform_(-bound, bound)
        self.tokens = nn.Parameter(start.to(next(network.parameters())))
        self.tried: list[Tensor] = []
        """During `PromptedVit.run`, this holds the prompts that replace `tokens`."""
        blocks[0].prompts = self
        blocks[0].register_forward_pre_hook(self._insert)
        blocks[-1].register_forward_hook(self._remove)

    def _insert(self, block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        tokens, *rest = inputs
        prompts = self._active_tokens().to(tokens.dtype).expand(tokens.shape[0], -1, -1)
        return torch.cat([tokens[:, :1], prompts, tokens[:, 1:]], 1), *rest

    def _remove(self, block: nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return self._remove(block, inputs, output[0]), *output[1:]
        return torch.cat([output[:, :1], output[:, 1 + len(self._active_tokens()) :]], 1)

    def _active_tokens(self) -> Tensor:
        return self.tried[0] if self.tried else self.tokens


def mean_and_std(features: Tensor) -> Tensor:
    """Return the mean and the standard deviation over the samples, (2, width)."""
    return torch.stack([features.mean(0), features.std(0)])


def source_statistics(features: Tensor) -> Tensor:
    if len(features) < 2:
        raise InputError("`source_data` needs at least two images, to measure a standard deviation")
    return mean_and_std(features)


def with_prompted_architecture(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint, with an architecture that has prompts if its weights include any."""
    prompts = [each for name, each in checkpoint.weights.items() if name.endswith("prompts.tokens")]
    if not prompts or checkpoint.arch in (None, _ARCH):
        return checkpoint
    inner = {
        "arch": checkpoint.arch,
        "arguments": checkpoint.arguments,
        "config": checkpoint.config,
    }
    return replace(
        checkpoint, arch=_ARCH, arguments=inner | {"count": len(prompts[0])}, config=None
    )


@architectures.register_architecture(_ARCH)
def _prompted_vit(
    classes: int,
    arch: str,
    count: int,
    arguments: Mapping[str, Any] | None = None,
    config: Mapping[str, Any] | None = None,
) -> nn.Module:
    network, _ = architectures.build_untrained(arch, classes, arguments, config)
    Prompts(network, count)
    return network


def _blocks(network: nn.Module) -> nn.ModuleList | nn.Sequential:
    """Return the network's stack of transformer blocks. It must have exactly one."""

    def is_block(module: nn.Module) -> bool:
        attends = any("Attention" in type(part).__name__ for part in module.children())
        return attends and bool(_norms(module))

    found = [
        module
        for module in network.modules()
        if isinstance(module, nn.ModuleList | nn.Sequential) and len(module)
        if all(map(is_block, module))
    ]
    if len(found) != 1:
        stacks = f"{len(found)} stacks of" if found else "no"
        raise InputError(f"{_NEEDS_VIT}, and the model has {stacks} transformer blocks")
    return found[0]


def _norms(block: nn.Module) -> list[nn.LayerNorm]:
    return [part for part in block.children() if isinstance(part, nn.LayerNorm)]
