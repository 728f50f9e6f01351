"""This module writes and reads saved states. They hold tensors and plain values only."""

import copy
import errno
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from streamtta.adapt.recipe import Recipe
from streamtta.errors import InputError
from streamtta.files import atomic_write, check_format, check_output
from streamtta.learners.parts.state import is_out_of_memory
from streamtta.migrate.states import upgrade_settings
from streamtta.models.checkpoints import from_content, to_content
from streamtta.models.copies import private_copy
from streamtta.models.source import SourceModel, from_checkpoint, from_live

FORMAT = 2
FORMAT_KEY = "streamtta_adapter"


def write_tensors(path: Path, content: dict[str, Any]) -> None:
    """Write a state. A new file is private, since a learner's bank may hold images."""
    with atomic_write(path, private=True) as file:
        torch.save(content, file)


class StateFile:
    """A saved state, read to the CPU, that knows where each of its tensors was.

    Args:
        path: The file.
        advice: What the user should do if it is damaged.
    """

    def __init__(self, path: Path, advice: str) -> None:
        self._on_accelerator: set[int] = set()
        if not path.is_file():
            raise InputError(f"there is no file {path}")
        with path.open("rb") as file, naming_lack_of_memory(path):
            try:
                self.content: Any = torch.load(file, self._note_location, weights_only=True)
            except Exception as error:  # A damaged file can trip the unpickler in any way.
                if is_out_of_memory(error):
                    raise
                raise InputError(f"{path} is damaged, or is no saved state; {advice}") from None

    def placed(self, state: Any, fresh: Any, device: torch.device) -> Any:
        """Return a part of the content with each tensor where a learner on `device` keeps it.

        A tensor that a learner on a GPU kept on the CPU stays there. A file from the CPU does not
        tell, so a tensor stays only where `fresh`, the same part of a new learner, has one like it.
        """
        if isinstance(state, Tensor):
            if self._on_accelerator:
                stays = state.untyped_storage().data_ptr() not in self._on_accelerator
            else:
                stays = isinstance(fresh, Tensor) and fresh.is_cpu and fresh.shape == state.shape
            return state if stays else state.to(device)
        if isinstance(state, dict):
            known, placed = fresh if isinstance(fresh, dict) else {}, copy.copy(state)
            placed.update({key: self.placed(state[key], known.get(key), device) for key in state})
            return placed
        if type(state) in (list, tuple):
            known = dict(enumerate(fresh)) if isinstance(fresh, list | tuple) else {}
            return type(state)(self.placed(x, known.get(n), device) for n, x in enumerate(state))
        return state

    def _note_location(self, storage: Any, location: str) -> Any:
        if location != "cpu":
            self._on_accelerator.add(storage.data_ptr())
        return storage


@contextmanager
def naming_lack_of_memory(path: Path) -> Iterator[None]:
    """Say that memory ran out, so that nobody takes the file for damaged and deletes it."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        problem = f"out of memory while loading {path}; keep the file, free some, and try again"
        raise OSError(errno.ENOMEM, problem) from error


def is_torch_file_with(key: str) -> Callable[[Path], bool]:
    """Make a test for `check_output` that looks for a key without reading the tensors."""

    def test(path: Path) -> bool:
        with zipfile.ZipFile(path) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            return key.encode() in archive.read(name)

    return test


def write_adapter(path: Path, recipe: Recipe, **rest: Any) -> None:
    """The source model goes in too, so that the file is all that a restart needs."""
    check_output(path, is_torch_file_with(FORMAT_KEY))
    model = recipe.model
    content = {
        FORMAT_KEY: FORMAT,
        "learner": recipe.learner.model_dump(mode="json", exclude_unset=True),
        "seed": recipe.seed,
        "arithmetic": recipe.arithmetic.model_dump(),
        "model": to_content(model.checkpoint(model.network)),
    }
    write_tensors(path, content | rest)


def read_adapter(path: Path) -> StateFile:
    file = StateFile(path, "give the file that `Adapter.save` wrote")
    if not isinstance(file.content, dict) or FORMAT_KEY not in file.content:
        raise InputError(
            f"`Adapter.save` did not write {path}; to start from a checkpoint, give it to "
            "`Adapter` as the model"
        )
    file.content = upgrade_settings(file.content)
    if file.content[FORMAT_KEY] not in range(1, FORMAT):
        check_format(path, file.content[FORMAT_KEY], FORMAT)
    return file


def saved_model(content: dict[str, Any], network: nn.Module | None, path: Path) -> SourceModel:
    """A live `network` supplies only the code. The weights are the saved ones."""
    checkpoint = from_content(content["model"], path)
    if not content["live"]:
        return from_checkpoint(checkpoint, path)
    if network is None:
        raise InputError(f"{path} was saved from a live model; give one of its kind as `model`")
    model = from_live(checkpoint, private_copy(network))
    try:
        model.network.load_state_dict(checkpoint.weights)
    except RuntimeError as error:
        raise InputError(f"this is not the model that {path} was saved from: {error}") from None
    return model
