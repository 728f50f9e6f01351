"""A module whose state dict holds everything that can change."""

import copy
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


class Stateful(nn.Module):
    """Also saves attributes that are optimisers, numbers, tensors, or lists and dicts of those.

    So resets and checkpoints need no code in a method. Create each attribute in `__init__`, and
    start its name with `_` if it never changes.
    """

    def get_extra_state(self) -> dict[str, Any]:
        return {
            name: value.state_dict() if isinstance(value, Optimizer) else value
            for name, value in vars(self).items()
            if not name.startswith("_")
            and name != "training"
            and (isinstance(value, Optimizer) or _is_data(value))
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        # Without the copy, learning would go on to change the state that a later reset loads.
        for name, value in copy.deepcopy(state).items():
            if isinstance(optimizer := getattr(self, name, None), Optimizer):
                optimizer.load_state_dict(value)
            else:
                setattr(self, name, value)


def _is_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    if type(value) in (list, tuple):
        return all(map(_is_data, value))  # type: ignore[call-overload]
    return value is None or type(value) in (bool, int, float, str, Tensor)
