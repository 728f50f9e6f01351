"""The file that `Adapter.save` writes. It holds tensors and plain values only."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from streamtta.adapt.recipe import Recipe
from streamtta.errors import InputError
from streamtta.files import atomic_write, check_format
from streamtta.models.checkpoints import from_content, to_content
from streamtta.models.copies import private_copy
from streamtta.models.settings import Model
from streamtta.models.source import SourceModel, from_checkpoint, open_model

FORMAT = 1


def write_tensors(path: Path, content: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch hides a full disk behind an error of its own
            raise error.__context__ or error from None


def read_tensors(path: Path, device: torch.device, advice: str) -> dict[str, Any]:
    try:
        content: dict[str, Any] = torch.load(path, device, weights_only=True)
    except FileNotFoundError:
        raise InputError(f"there is no file {path}") from None
    except Exception:  # a damaged file can trip the unpickler in any way
        raise InputError(f"{path} is damaged, or is no saved state; {advice}") from None
    return content


def write_adapter(path: Path, recipe: Recipe, live: Model | None, **state: Any) -> None:
    """The source model goes in too, so that the file is all that a restart needs."""
    model = recipe.model
    content = {
        "streamtta_adapter": FORMAT,
        "learner": recipe.learner.model_dump(mode="json", exclude_unset=True),
        "seed": recipe.seed,
        "arithmetic": recipe.arithmetic.model_dump(),
        "model": to_content(model.checkpoint(model.network)),
        "live": live and live.model_dump(mode="json", exclude_unset=True, exclude={"subset"}),
    }
    write_tensors(path, content | state)


def read_adapter(path: Path, device: torch.device) -> dict[str, Any]:
    content = read_tensors(path, device, "give the file that `Adapter.save` wrote")
    if not isinstance(content, dict) or "streamtta_adapter" not in content:
        raise InputError(
            f"`Adapter.save` did not write {path}; to start from a checkpoint, give it to "
            "`Adapter` as the model"
        )
    check_format(path, content["streamtta_adapter"], FORMAT)
    return content


def saved_model(content: dict[str, Any], network: nn.Module | None, path: Path) -> SourceModel:
    """A live `network` supplies only the code. The weights are the saved ones."""
    checkpoint = from_content(content["model"], path)
    if content["live"] is None:
        return from_checkpoint(checkpoint, path)
    if network is None:
        raise InputError(f"{path} was saved from a live model; give one of its kind as `model`")
    model = open_model(Model.model_validate(content["live"]), private_copy(network))
    try:
        model.network.load_state_dict(checkpoint.weights)
    except RuntimeError as error:
        raise InputError(f"this is not the model that {path} was saved from: {error}") from None
    return replace(model, subset=checkpoint.subset)
