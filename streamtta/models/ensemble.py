"""This module averages the logits of several networks, such as RMT's student and teacher."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from streamtta.models.copies import Weights, load_weights, private_copy


class Ensemble(nn.ModuleList):
    """An ensemble answers with the mean of its members' logits."""

    def forward(self, images: Tensor) -> Tensor:
        return mean_logits(member(images) for member in self)


def members_of(network: nn.Module) -> list[nn.Module]:
    """Return the members of an ensemble. For any other network, return `[network]`."""
    return list(network) if isinstance(network, Ensemble) else [network]


def copies_with_weights(network: nn.Module, members: Sequence[Weights]) -> nn.Module:
    """Load each set of weights into its own copy of `network`.

    Return the copies as an ensemble, or the bare copy if there is only one set.
    """
    copies = [private_copy(network) for _ in members]
    for copy, weights in zip(copies, members, strict=True):
        load_weights(copy, weights)
    return copies[0] if len(copies) == 1 else Ensemble(copies)


def mean_logits(logits: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(logits)).mean(0)
