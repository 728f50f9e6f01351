"""This module chooses the parameters that a method trains, and builds and steps their optimiser."""

from collections.abc import Iterable
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.optim import Optimizer

from streamtta.errors import InputError
from streamtta.learners.base import LearnerOptions
from streamtta.models.classifier import BatchNorm, Classifier


class OptimizerOptions(LearnerOptions):
    """These are the options that `make_optimizer` reads. Subclass them to add your own.

    >>> streamtta.learners.OptimizerOptions(optimizer="adam").momentum
    0.9
    """

    optimizer: Literal["sgd", "adam"] = "sgd"
    """This chooses the optimiser, SGD or Adam."""
    lr: NonNegativeFloat = 2.5e-4
    """This is the learning rate."""
    head_lr_factor: NonNegativeFloat = 1
    """The learning rate of the bottleneck and the classifier is `lr` times this factor."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """This is SGD's momentum, or Adam's first beta."""
    nesterov: bool = True
    """This makes SGD use Nesterov's momentum, and has no effect on Adam."""
    weight_decay: NonNegativeFloat = 0
    """This is the weight of the L2 penalty on the trained parameters."""


def make_optimizer(
    model: Classifier, parameters: Iterable[nn.Parameter], options: OptimizerOptions
) -> Optimizer:
    """Unfreeze some of a model's parameters, and return their optimiser.

    Args:
        model: The classifier that a learner was given.
        parameters: The parameters to train.
        options: An `OptimizerOptions`.

    >>> from streamtta.learners import Tent, make_optimizer
    >>> class FullTent(Tent):
    ...     def __init__(self, model, options):
    ...         super().__init__(model, options)
    ...         self.optimizer = make_optimizer(model, model.parameters(), options)
    >>> streamtta.check_learner(FullTent, steps=2)
    """
    trained = [parameter.requires_grad_() for parameter in parameters]
    head = set(model.head_parameters())
    in_encoder = [parameter for parameter in trained if parameter not in head]
    in_head = [parameter for parameter in trained if parameter in head]
    head_lr = options.lr * options.head_lr_factor
    groups = [
        {"params": members, "lr": lr, "initial_lr": lr}
        for members, lr in ((in_encoder, options.lr), (in_head, head_lr))
        if members
    ]
    if options.optimizer == "adam":
        betas = (options.momentum, 0.999)
        return torch.optim.Adam(groups, betas=betas, weight_decay=options.weight_decay, fused=True)
    return torch.optim.SGD(
        groups,
        momentum=options.momentum,
        nesterov=options.nesterov and options.momentum > 0,
        weight_decay=options.weight_decay,
        foreach=True,
    )


def optimizer_step(optimizer: Optimizer, loss: Tensor | None = None) -> None:
    """Back-propagate a loss, take one step, and clear the gradients.

    Args:
        optimizer: Any torch optimiser.
        loss: The loss, whose gradients are added to those of any earlier `backward`.

    >>> import torch
    >>> weight = torch.ones(1, requires_grad=True)
    >>> streamtta.learners.optimizer_step(torch.optim.SGD([weight], lr=0.25), weight.sum())
    >>> weight.item()
    0.75
    """
    if loss is not None:
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def decay_lr(optimizer: Optimizer, progress: float, power: float) -> None:
    """Set the learning rate to its initial value times (1 + 10 progress) ** -power, as in SHOT."""
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"] * (1 + 10 * progress) ** -power


def norm_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the scales and shifts of the BatchNorm, LayerNorm and GroupNorm layers, by name.

    Args:
        model: A learner's classifier, or any network. `InputError` is raised if it has no such
            layer.

    >>> from torch import nn
    >>> list(streamtta.learners.norm_parameters(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))))
    ['1.weight', '1.bias']
    """
    network = model.network if isinstance(model, Classifier) else model
    found = {
        name: parameter
        for layer_name, layer in network.named_modules()
        if isinstance(layer, BatchNorm | nn.LayerNorm | nn.GroupNorm)
        for name, parameter in layer.named_parameters(layer_name, recurse=False)
    }
    if not found:
        raise InputError("it trains BatchNorm, LayerNorm or GroupNorm, and the model has none")
    return found


def weights_and_biases(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters named `weight` or `bias`, which are those that CoTTA and RMT train.

    That leaves out tokens, position embeddings and the weight of a weight-normalised classifier.

    Args:
        model: A learner's classifier, or any network.

    >>> from torch import nn
    >>> len(streamtta.learners.weights_and_biases(nn.Linear(2, 2)))
    2
    """
    named = model.named_parameters()
    return [parameter for name, parameter in named if name.endswith(("weight", "bias"))]
