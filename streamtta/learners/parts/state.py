"""`Stateful` is a module whose state dict holds everything that can change, at any depth."""

import copy
import pickle
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from inspect import isfunction, isgenerator, ismethod, isroutine
from logging import Logger
from pathlib import PurePath
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from streamtta.errors import InputError
from streamtta.learners.parts.serialization import (
    Packer,
    Unpacker,
    UnrestorableError,
    fields_of,
    has_state_dict,
    is_constant,
    is_plain_python,
)
from streamtta.settings import Settings

MEMBERS, GRADIENTS = "_members", "_gradients"
"""These two entries of a module's extra state are notes. Every other entry is an attribute."""

_GIVEN = "_attributes_as_given"
_NOT_STATE = {*vars(nn.Module()), "_compiled_call_impl", _GIVEN}
_NOT_STATE |= {"track_running_stats", "noted_features"}  # A classifier sets these in every pass.


class Stateful(nn.Module):
    """A module that also saves its plain attributes, so that a method needs no code to be resumed.

    It saves those of the modules and other objects inside it too, and any gradients. Create each
    attribute in `__init__`, and start its name with `_` if it never changes.
    """

    def get_extra_state(self) -> dict[str, Any]:
        try:
            state = _pack_attributes(self)[0]
        except RecursionError:
            raise InputError(
                f"{type(self).__name__} cannot be saved, since it holds the module that holds it; "
                "start the name of that attribute with `_`"
            ) from None
        members = {
            name: list(child._modules or child._parameters)
            for name, child in self.named_children()
            if isinstance(child, nn.ModuleList | nn.ModuleDict | nn.ParameterList)
        }
        gradients = {name: each.grad for name, each in _parameters(self) if each.grad is not None}
        notes = {MEMBERS: members, GRADIENTS: gradients}
        return state | {key: note for key, note in notes.items() if note}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for name, value in _public_attributes(self).items():
            if name not in state and not is_constant(value):  # It was made after this state.
                path, _, attribute = name.rpartition(".")
                delattr(self.get_submodule(path), attribute)
        unpacker = Unpacker(_members(self))
        for name, saved in state.items():
            try:
                if name not in (MEMBERS, GRADIENTS):
                    unpacker.set_attribute(self, name, saved, (name,))
            except (UnrestorableError, AttributeError):
                raise self._cannot_restore(name) from None
            except (ValueError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                raise InputError(
                    f"the stored `{name}` does not fit this {type(self).__name__}'s: {error}"
                ) from error
        gradients = state.get(GRADIENTS, {})
        for name, parameter in _parameters(self):
            saved = gradients.get(name)
            if saved is not None and not saved.is_sparse:
                saved = torch.empty_like(parameter).copy_(saved)
            parameter.grad = saved

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Lists of modules and buffers may have grown or shrunk, so match their shapes first."""
        members = state.get(f"{prefix}_extra_state", {}).get(MEMBERS, {})
        for name, child in self.named_children():
            if name in members:
                self._match_members(child, members[name], state, f"{prefix}{name}.", name)
        for name, buffer in self._buffers.items():
            saved = state.get(prefix + name)
            if saved is not None and (buffer is None or buffer.shape != saved.shape):
                self._buffers[name] = torch.empty_like(saved)
        saved_names = {key[len(prefix) :].split(".")[0] for key in state if key.startswith(prefix)}
        for name in saved_names - {"_extra_state"}:
            if getattr(self, name, None) is None:
                raise self._cannot_restore(name)
        for name, part in [*self._parameters.items(), *self._modules.items()]:
            if name not in saved_names and part is not None and _holds_tensors(part):
                raise self._cannot_restore(name)
        super()._load_from_state_dict(state, prefix, *rest)

    def _match_members(
        self, container: nn.Module, keys: list[str], state: dict[str, Any], prefix: str, name: str
    ) -> None:
        if isinstance(container, nn.ParameterList):
            new = {key: nn.Parameter(torch.empty_like(state[prefix + key])) for key in keys}
            container._parameters = {key: container._parameters.get(key, new[key]) for key in keys}
            container._size = len(keys)
            return
        templates = [*container.children(), *self.modules()]
        modules: dict[str, nn.Module | None] = {}
        for key in keys:
            start = f"{prefix}{key}."
            own = {entry[len(start) :]: state[entry] for entry in state if entry.startswith(start)}
            if (module := container._modules.get(key)) is None:
                module = copy.deepcopy(next((m for m in templates if _takes(m, own)), None))
            if module is None:  # The learner has nothing like it to copy.
                raise self._cannot_restore(name)
            modules[key] = module
        container._modules = modules

    def _cannot_restore(self, name: str) -> InputError:
        return InputError(
            f"{type(self).__name__} cannot restore `{name}` at a reset or a resume; create it, "
            "and each module or optimiser in it, in `__init__`"
        )


def mark_as_given(model: nn.Module) -> None:
    """Note the attributes that a model has before a learner changes it. They are not saved."""
    for module in model.modules():
        vars(module).setdefault(_GIVEN, frozenset(vars(module)))


def is_out_of_memory(error: BaseException) -> bool:
    """For the CPU and for MPS, torch raises a plain `RuntimeError`."""
    said = any(words in str(error) for words in ("can't allocate memory", "out of memory"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def saved_checksums(module: Stateful) -> dict[str, int]:
    """Return a checksum of each entry of the state dict, under the name of its attribute."""
    checksums: dict[str, int] = {}
    for key, value in module.state_dict().items():
        path = key.removesuffix("_extra_state")
        parts = value if path != key and isinstance(value, dict) else {"": value}
        for name, part in parts.items():
            if name == GRADIENTS:
                checksums |= {f"{path}{each}.grad": _checksum(part[each]) for each in part}
            else:
                checksums[path + name] = _checksum(part)
    return checksums


def unsaved_checksums(module: Stateful) -> dict[str, int]:
    """Return a checksum of each attribute that the state dict leaves out, by its name.

    Those are the private attributes, and the constants with what they enclose.
    """
    checksums: dict[str, int] = {}
    for path, part in module.named_modules():
        if not isinstance(part, Stateful) or (path and _is_from(part, "streamtta")):
            continue
        _, packer = _pack_attributes(part)
        unsaved = {
            name: packer.pack(value, (name,))
            for name, value in _attributes(part).items()
            if _is_private(name) or is_constant(value)
        }
        opened = set()
        for place, constant in packer.constants:  # Opening a constant may add more to this list.
            if id(constant) not in opened:
                opened.add(id(constant))
                inside = packer.pack(_inside(constant), place)
                unsaved[str(place[0])] = unsaved.get(str(place[0])), inside
        for name, packed in unsaved.items():
            checksums[f"{path}.{name}".lstrip(".")] = _checksum(packed)
    return checksums


def differing(before: dict[str, int], after: dict[str, int]) -> list[str]:
    """Return the names whose checksums differ, each quoted for a message."""
    return [f"`{name}`" for name in before | after if before.get(name) != after.get(name)]


def _pack_attributes(module: Stateful) -> tuple[dict[str, Any], Packer]:
    packer = Packer(_members(module), _all_attributes)
    attributes = _public_attributes(module).items()
    packed = {
        name: packer.pack(value, (name,)) for name, value in attributes if not is_constant(value)
    }
    return packed, packer


def _members(module: nn.Module) -> dict[str, Any]:
    return dict([*module.named_modules(), *module.named_parameters(), *module.named_buffers()])


def _own_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield `root` and each module in it that does not save itself, with its prefix."""
    pending, seen = [("", root)], {id(root)}
    for prefix, module in pending:
        yield prefix, module
        for name, child in module.named_children():
            if not isinstance(child, Stateful) and id(child) not in seen:
                seen.add(id(child))
                pending.append((f"{prefix}{name}.", child))


def _parameters(root: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for prefix, module in _own_modules(root):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield prefix + name, parameter


def _attributes(root: nn.Module) -> dict[str, Any]:
    """Return what a learner has put on `root` and the modules in it, beside torch's own state."""
    found = {}
    for prefix, module in _own_modules(root):
        given = vars(module).get(_GIVEN)
        # A library's layer holds its settings, which do not change.
        is_layer = given is None and _is_from(module, "torch", "streamtta")
        for name, value in vars(module).items():
            if name in _NOT_STATE or name in (given or ()):
                continue
            if isinstance(module, Stateful) or not is_layer or has_state_dict(value):
                found[prefix + name] = value
    return found


def _public_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in _attributes(module).items() if not _is_private(name)}


def _all_attributes(module: nn.Module) -> dict[str, Any]:
    return {} if isinstance(module, Stateful) else _attributes(module)


def _is_private(name: str) -> bool:
    return name.rpartition(".")[2].startswith("_")


def _is_from(value: Any, *packages: str) -> bool:
    return type(value).__module__.partition(".")[0] in packages


def _inside(constant: Any) -> Any:
    """Return what could change within a value that is not saved."""
    fixed = isinstance(constant, type | Settings | Logger | ModuleType | PurePath)
    if fixed or _is_from(constant, "streamtta"):
        return None
    if isinstance(constant, partial):
        return constant.func, constant.args, constant.keywords
    if isfunction(constant):
        enclosed = []
        for cell in constant.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                enclosed.append(cell.cell_contents)
        return constant.__qualname__, enclosed
    if ismethod(constant) or isroutine(constant):
        return getattr(constant, "__name__", None), getattr(constant, "__self__", None)
    if isgenerator(constant):
        return constant.gi_frame and (constant.gi_frame.f_lasti, dict(constant.gi_frame.f_locals))
    with suppress(Exception):  # Pickling can fail in any way.
        return pickle.dumps(constant)
    return fields_of(constant) if is_plain_python(type(constant)) else None


def _checksum(packed: Any, running: int = 0) -> int:
    if isinstance(packed, Tensor):
        values = packed.to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return zlib.crc32(values.view(torch.uint8).numpy().data, running)
    if isinstance(packed, dict | list | tuple):
        for part in packed.items() if isinstance(packed, dict) else packed:
            running = _checksum(part, running)
        return running
    return zlib.crc32(ascii(packed).encode(), running)


def _holds_tensors(part: nn.Module | Tensor) -> bool:
    is_container = isinstance(part, Stateful | nn.ModuleList | nn.ModuleDict | nn.ParameterList)
    return isinstance(part, Tensor) or (not is_container and any(True for _ in part.parameters()))


def _takes(module: nn.Module, weights: dict[str, Any]) -> bool:
    def shapes(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: getattr(value, "shape", None) for key, value in entries.items()}

    is_container = isinstance(module, Stateful | nn.ModuleList | nn.ModuleDict)
    return bool(weights) and not is_container and shapes(module.state_dict()) == shapes(weights)
