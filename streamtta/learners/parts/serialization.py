"""This module turns attributes into data that `torch.load(weights_only=True)` reads, and back.

Tensors, numbers, text, and lists, tuples and dicts of those stay as they are. Anything else
becomes `{TAG: kind, "content": ..., "class": ...}`.
"""

import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from streamtta.settings import Settings
from streamtta.vision.views import Views

TAG = "streamtta packed 1"

Place = tuple[str | int, ...]
"""The way to a value: an attribute's name, and then a key or an index for each level below it."""

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_COLLECTIONS = (deque, set, frozenset, list, tuple)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_PLUGIN_MODULE = "streamtta_plugin_"  # The rest of the name depends on where the file lies.


class UnrestorableError(Exception):
    """A value cannot be made again from what was saved."""


def is_constant(value: Any) -> bool:
    """Tell whether a value is left as it is, such as a function, a path or an open file."""
    if isinstance(value, type | Settings | Views):
        return True
    kinds = (*_PLAIN, *_COLLECTIONS, *_GENERATORS, dict, Tensor, Enum)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "OVT"
    return not (isinstance(value, kinds) or has_state_dict(value) or _is_record(type(value)))


def has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_plain_python(kind: Any) -> bool:
    """Tell whether a class has no part in C, whose state its attributes would not show."""
    return kind.__new__ is object.__new__


def fields_of(value: Any) -> dict[str, Any]:
    """Return the attributes in an object's `__dict__` and its `__slots__`."""
    state: Any = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return {**(own or {}), **(slots or {})}


class Packer:
    """Packs values. One that it meets again becomes an alias, so that the two stay one object.

    Args:
        members: The modules, parameters and buffers that the state dict holds already, by name.
        attributes_of: Returns what a module's own state dict leaves out, by dotted name.
    """

    def __init__(
        self, members: Mapping[str, Any], attributes_of: Callable[[nn.Module], dict[str, Any]]
    ) -> None:
        self._attributes_of = attributes_of
        # Each value is kept beside its place, so that its id cannot pass to another.
        self._met: dict[int, tuple[Place, Any]] = {
            id(member): ((name,), member) for name, member in members.items()
        }
        self.constants: list[tuple[Place, Any]] = []
        """The values that were left as they are."""

    def pack(self, value: Any, place: Place) -> Any:
        def tagged(kind: str, content: Any = None) -> dict[str, Any]:
            return {TAG: kind, "content": content, "class": _class_name(value)}

        def each(items: Any) -> list[Any]:
            return [self.pack(item, (*place, index)) for index, item in enumerate(items)]

        def named(items: Mapping[Any, Any]) -> dict[Any, Any]:
            return {key: self.pack(item, (*place, key)) for key, item in items.items()}

        if type(value) in _PLAIN:
            return value
        if type(value) is tuple:
            return tuple(each(value))
        if isinstance(value, Enum):
            return tagged("enum", value.name)
        if is_constant(value):
            self.constants.append((place, value))
            return tagged("constant")
        if id(value) in self._met:
            return tagged("alias", self._met[id(value)][0])
        self._met[id(value)] = place, value

        if isinstance(value, Tensor):
            if _is_weight(value):
                return tagged("weight", (value.detach(), value.requires_grad))
            return value.detach()
        if type(value) is list:
            return each(value)
        if type(value) is dict and all(type(key) in _PLAIN for key in value):
            return named(value)
        if has_state_dict(value):
            state = Packer({}, self._attributes_of).pack(dict(value.state_dict()), ())
            return tagged("state dict", state) | {"attributes": named(self._beside_state(value))}
        if isinstance(value, np.ndarray | np.generic):
            raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            scalar = isinstance(value, np.generic)
            return tagged("numpy", (raw, value.dtype.str, value.shape, scalar))
        if isinstance(value, dict):
            return tagged("mapping", each(value.items()))
        if isinstance(value, _COLLECTIONS):
            return tagged("collection", (each(value), getattr(value, "maxlen", None)))
        if isinstance(value, _GENERATORS):
            state = Packer({}, self._attributes_of).pack(_generator_state(value), ())
            return tagged("generator", state)
        return tagged("record", named(fields_of(value)))

    def _beside_state(self, value: Any) -> dict[str, Any]:
        """Return what an object's state dict leaves out, such as a scheduler's optimiser."""
        if isinstance(value, nn.Module):
            return self._attributes_of(value)
        return {name: part for name, part in fields_of(value).items() if has_state_dict(part)}


class Unpacker:
    """Makes values again, in the order in which they were packed. `members` is as for `Packer`."""

    def __init__(self, members: Mapping[str, Any]) -> None:
        self._made: dict[Place, Any] = {(name,): member for name, member in members.items()}
        self._reused = {id(member) for member in members.values()}

    def set_attribute(self, root: Any, name: str, saved: Any, place: Place) -> None:
        """Restore an attribute of `root`, or with a dotted name one of a module inside it."""
        path, _, attribute = name.rpartition(".")
        owner = root.get_submodule(path) if path else root
        value = self.unpack(saved, getattr(owner, attribute, None), place)
        object.__setattr__(owner, attribute, value)  # This gets past a frozen dataclass.

    def unpack(self, saved: Any, current: Any, place: Place) -> Any:
        """Return the value that `saved` was packed from, which shares no memory with `saved`.

        `current` is the value that it replaces. Weights, optimisers and other objects are loaded
        into it, since other code refers to them.
        """
        made: Any
        if isinstance(saved, Tensor):
            made = _into_weight(saved, current) if _fits(saved, current) else saved.detach().clone()
        elif type(saved) is tuple:
            made = tuple(self._each(saved, current, place))
        elif type(saved) is list:
            made = self._made[place] = []  # An item may refer back to the list.
            made += self._each(saved, current, place)
        elif not isinstance(saved, dict):
            return saved
        elif TAG in saved:
            made = self._unpack_tagged(saved, current, place)
        else:
            made = self._made[place] = {}
            known = current if isinstance(current, dict) else {}
            for key, item in saved.items():
                made[key] = self.unpack(item, known.get(key), (*place, key))
        self._made[place] = made
        return made

    def _each(self, saved: Any, current: Any, place: Place) -> list[Any]:
        olds = dict(enumerate(current)) if isinstance(current, list | tuple | deque) else {}
        return [self.unpack(item, olds.get(n), (*place, n)) for n, item in enumerate(saved)]

    def _unpack_tagged(self, saved: dict[str, Any], current: Any, place: Place) -> Any:
        kind, content, class_name = saved[TAG], saved["content"], saved["class"]
        alike = type(current).__qualname__ == class_name.partition(":")[2]
        if kind == "alias" and content in self._made:
            return self._made[content]
        if kind == "constant" and alike:
            return current
        if kind == "weight":
            values, trained = content
            if _fits(values, current):
                return _into_weight(values, current)
            weight = nn.Parameter(values.clone()) if "Parameter" in class_name else values.clone()
            return weight.requires_grad_(trained)
        if kind == "numpy":
            raw, dtype, shape, scalar = content
            array = np.frombuffer(raw.cpu().numpy().tobytes(), dtype).reshape(shape).copy()
            return array[()] if scalar else array
        if kind == "state dict" and has_state_dict(current):
            self._fill(current, saved.get("attributes", {}), place)
            current.load_state_dict(Unpacker({}).unpack(content, None, ()))
            if isinstance(current, torch.optim.Optimizer):
                _restride_moments(current)
            return current
        if kind == "generator" and alike:
            return _with_generator_state(current, Unpacker({}).unpack(content, None, ()))

        made = type(current) if alike else _class_named(class_name)
        if kind == "mapping" and issubclass(made, dict):
            if not alike and "defaultdict" in class_name:  # Its factory was not saved.
                raise UnrestorableError
            items = self._each(content, list(current.items()) if alike else None, place)
            mapping = copy.copy(current) if alike else made()
            mapping.clear()
            for key, item in items:
                mapping[key] = item
            return mapping
        if kind == "collection" and issubclass(made, _COLLECTIONS):
            items = self._each(content[0], current, place)
            if issubclass(made, deque):
                return made(items, content[1])
            return getattr(made, "_make", made)(items)  # A named tuple has `_make`.
        if kind == "enum" and issubclass(made, Enum):
            return made[content]
        if kind == "record" and _is_record(made):
            return self._record(made, content, current if alike else None, place)
        raise UnrestorableError

    def _record(self, kind: Any, content: dict[str, Any], current: Any, place: Place) -> Any:
        # A dataclass is a value, which may be shared with other code, so it is never changed.
        if current is None or is_dataclass(current) or id(current) in self._reused:
            current = kind.__new__(kind) if current is None else copy.copy(current)
        self._reused.add(id(current))
        for name in fields_of(current).keys() - content.keys():
            object.__delattr__(current, name)
        self._fill(current, content, place)
        return current

    def _fill(self, owner: Any, attributes: dict[str, Any], place: Place) -> None:
        self._made[place] = owner  # An attribute may refer back to its owner.
        for name, item in attributes.items():
            self.set_attribute(owner, name, item, (*place, name))


def _is_record(kind: type) -> bool:
    """Tell whether the attributes are all that an object of this class holds."""
    if kind is SimpleNamespace or is_dataclass(kind):
        return True
    package = kind.__module__.partition(".")[0]
    is_helper = package == "streamtta" or package in sys.stdlib_module_names - {"__main__"}
    return not is_helper and is_plain_python(kind) and not hasattr(kind, "__del__")


def _is_weight(value: Any) -> bool:
    trained = isinstance(value, Tensor) and value.requires_grad and value.is_leaf
    return trained or isinstance(value, nn.Parameter)


def _fits(values: Tensor, current: Any) -> bool:
    return _is_weight(current) and current.shape == values.shape


@torch.no_grad()
def _into_weight(values: Tensor, weight: Tensor) -> Tensor:
    return weight.copy_(values)


def _restride_moments(optimizer: torch.optim.Optimizer) -> None:
    """Lay each moment out as its parameter is, since fused optimisers pair them by address."""
    for parameter, moments in optimizer.state.items():
        for name, moment in moments.items() if isinstance(parameter, Tensor) else ():
            fits = isinstance(moment, Tensor) and moment.shape == parameter.shape
            if fits and not moment.is_sparse and moment.stride() != parameter.stride():
                moments[name] = torch.empty_like(parameter, dtype=moment.dtype).copy_(moment)


def _class_name(value: Any) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def _class_named(name: str) -> Any:
    """Find a class among the modules already imported, so that a stored state imports nothing."""
    module, _, path = name.partition(":")
    homes = [module]
    if module.startswith(_PLUGIN_MODULE):
        homes += [other for other in reversed(sys.modules) if other.startswith(_PLUGIN_MODULE)]
    for home in homes:
        found: Any = sys.modules.get(home)
        for part in path.split("."):
            found = vars(found).get(part) if hasattr(found, "__dict__") else None
        if isinstance(found, type):
            return found
    raise UnrestorableError


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _with_generator_state(generator: Any, state: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state.cpu() if isinstance(state, Tensor) else state)
    return generator
