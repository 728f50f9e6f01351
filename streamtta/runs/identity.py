"""This module makes a run's record, which `run` compares with the record of a stored run.

The record holds the settings, and digests of the data, the weights and the code. The digests of
code keep an edited method from being skipped as finished. They leave libraries out, since
upgrading a library must not make a run outdated. If a digest depends on the version of Python or of
a library, its name includes that version. Only digests with the same name are compared.
"""

import ast
import dis
import hashlib
import importlib.util
import inspect
import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch
from pydantic_core import to_jsonable_python
from torch import nn

from streamtta.adapt.config import checked_options
from streamtta.evaluate.experiment import Experiment
from streamtta.learners.registry import learner_class, methods
from streamtta.migrate.records import SOURCE_DATA
from streamtta.models.architectures import is_from_plugin
from streamtta.plugins import is_installed, is_users, module_name
from streamtta.runs.job import Job
from streamtta.scenario.dump import queries_without_credentials, settings_without_secrets
from streamtta.shards.urls import WITHOUT_SECRETS
from streamtta.store.record import Hashes, Record, RunSettings, current_behaviour
from streamtta.stream.data import StreamData
from streamtta.stream.definition import Stream

_VERSIONED_PACKAGES = ("streamtta", "torch", "numpy", "pillow", "scipy")
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
_BUILT_IN_PACKAGES = ("streamtta.learners.", "streamtta.vision.")
_EDITION = 5
"""Raise this when shipping a change to the built-in learners or `vision`. Their code is compared
only between runs of the same edition, so that an upgrade is not mistaken for a user's edit."""


def record_for(job: Job, experiment: Experiment) -> Record:
    """Return the record of a job that has not started, as it will be stored in run.json."""
    scenario, method = job.scenario, learner_class(job.learner.method)
    source_data = experiment.source_data if job.learner.source_data else None
    options = checked_options(job.learner).model_dump(mode="json")
    settings = {
        "method": job.learner.method,
        "options": settings_without_secrets(options),
        **job.rules.model_dump(mode="json"),
        **scenario.model_dump(
            mode="json", include={"probes", "precision", "compile", "save_model"}
        ),
        "source_data": scenario.source_data if source_data else None,
        "feedback": job.feedback,
        "record": job.recorded,
        "model": settings_without_secrets(experiment.model.identity),
        "stream": experiment.data.stream.portable_description(),
    }
    hashes = {
        "stream": experiment.data.digest,
        "weights": experiment.model.digest,
        "probes": experiment.probe_data and _digest(each.digest for each in experiment.probe_data),
        "source_data": source_data and source_data.digest,
        "code": _plugin_file_digest(method),
    }
    defaults = {name: field.default for name, field in method.Options.model_fields.items()}
    record = Record(
        learner=job.label,
        seed=job.seed,
        place=job.place,
        sweep=job.swept,
        settings=RunSettings.model_validate(settings),
        hashes=Hashes.model_validate({key: digest for key, digest in hashes.items() if digest}),
        fingerprint=_digest([experiment.data.digest, str(job.seed)]),
        class_names=experiment.class_names,
        versions={"python": platform.python_version(), **installed_versions(_VERSIONED_PACKAGES)},
        defaults=settings_without_secrets(to_jsonable_python(defaults, fallback=str)),
        evidence=_evidence(method, options, experiment, source_data),
        behaviour=current_behaviour(*_versioned_parts(method, source_data is not None)),
        range_ends={
            domain: tuple(samples.range_ends)
            for domain, samples in experiment.data.samples_by_owner.items()
            if samples.range_ends
        },
        tuning=job.learner.model_dump(mode="json")["tuned"],
        published=scenario.model_dump(mode="json")["published"],
        data=_without_secrets(experiment.data.stream),
    )
    # Going through JSON makes the record comparable with one that was read from a file.
    return Record.model_validate_json(record.model_dump_json())


def plugin_modules(plugin: Path) -> dict[str, Path]:
    """Return a loaded plugin's file, and the file of each module of the user's that it imports.

    Each key is the file's place in a folder from which the plugin could import it.
    """
    start = module_name(plugin)
    files = {plugin.name: plugin}
    for name in _module_digests(start, _is_users_file):
        if name != start and (path := _file_of(name)):
            suffix = "/__init__.py" if path.stem == "__init__" else ".py"
            files[name.replace(".", "/") + suffix] = path
    return files


def _is_users_file(module: str, path: Path) -> bool:
    return module.partition(".")[0] != "streamtta" and not is_installed(path)


def _versioned_parts(method: type, uses_source_data: bool) -> list[str]:
    """Return the keys of `VERSIONS` that bear on a learner's results, apart from the engine's.

    A plugin's results also depend on the built-in method that it most directly extends.
    """
    built_in = {kind: name for name, kind in methods().items() if _is_built_in(kind)}
    nearest = [built_in[kind] for kind in method.__mro__ if kind in built_in][:1]
    return [*nearest, SOURCE_DATA] if uses_source_data else nearest


def _evidence(
    method: type, options: dict[str, Any], experiment: Experiment, source_data: StreamData | None
) -> dict[str, str]:
    """Return digests of code, remote data and the class map. Each key is quoted in messages."""
    used = [("stream's", experiment.data), *(("probes'", data) for data in experiment.probe_data)]
    if source_data:
        used.append(("source's", source_data))
    remote = {
        f"the {whose} remote data ({what})": mark
        for whose, data in used
        for what, mark in data.content_fingerprints.items()
    }
    model, evidence = experiment.model, remote | _plugin_digests(method) | _built_in_digests(method)
    evidence["the mapping of classes"] = experiment.class_map.digest
    if not _is_built_in(method):  # The record's options lack the queries, which may choose a file.
        queries = queries_without_credentials(options)
        evidence["the query of a URL in the learner's options"] = _digest(queries)
    if model.arch is None or is_from_plugin(model.arch):
        libraries = installed_versions(("torch", "torchvision", "timm", "transformers"))
        evidence |= _network_digests(model.network, libraries)
    return evidence


def _without_secrets(stream: Stream) -> dict[str, Any]:
    """Return the stream without its URLs' passwords or signatures, since run folders get shared."""
    definition = stream.model_dump(mode="json", exclude_unset=True, context=WITHOUT_SECRETS)
    return definition | {"root": str(stream.root)}


@cache
def installed_versions(packages: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for name in packages:
        with suppress(PackageNotFoundError):  # A clone runs without being installed.
            found[name] = version(name)
    return found


def _plugin_file_digest(method: type) -> str | None:
    """Return a digest of the file that defines a plugin's learner."""
    if not _is_built_in(method):
        with suppress(OSError, TypeError):  # A class typed into a notebook has no file.
            return _digest([Path(inspect.getfile(method)).read_bytes().hex()])
    return None


def _plugin_digests(method: type) -> dict[str, str]:
    """Digest a plugin's loaded code, and each module of the user's that it imports."""
    if _is_built_in(method):
        return {}
    package = method.__module__.partition(".")[0]

    def belongs_to_plugin(name: str, path: Path) -> bool:
        return name.partition(".")[0] == package or _is_users_file(name, path)

    modules = _module_digests(method.__module__, belongs_to_plugin)
    modules.pop(method.__module__, None)
    found = {f"the plugin's module {name}": digest for name, digest in modules.items()}
    return found | {f"the learner's code ({_PYTHON})": _digest(_code_parts(method, set()))}


def _network_digests(network: nn.Module, versions: dict[str, str]) -> dict[str, str]:
    """Digest the layers of a user's own network, since different networks can share weights."""
    parts, seen = [], set[int]()
    for name, module in network.named_modules():
        if not _is_built_in(type(module)):
            unsaved_buffers = {
                key: module._buffers[key] for key in sorted(module._non_persistent_buffers_set)
            }
            public = {key: value for key, value in vars(module).items() if key[0] != "_"}
            parts += [name, type(module).__name__, *_code_parts(type(module), seen)]
            for key, value in (unsaved_buffers | public | {"training": None}).items():
                if isinstance(value, torch.Tensor) and value.numel() <= 64:
                    value = value.flatten().tolist()
                parts += [
                    key,
                    *_code_parts(tuple(value) if isinstance(value, list) else value, seen),
                ]
    libraries = ", ".join(map(" ".join, versions.items()))
    return {f"the model's code ({_PYTHON}, {libraries})": _digest(parts)}


def _built_in_digests(method: type) -> dict[str, str]:
    """Digest the built-in code that a learner runs, if this is a clone that a user might edit."""
    if is_installed(Path(__file__)):
        return {}
    ours = next(kind for kind in method.__mro__ if _is_built_in(kind))
    modules = _module_digests(ours.__module__, lambda name, _: name.startswith(_BUILT_IN_PACKAGES))
    name = f"the built-in learner's code ({_PYTHON}, edition {_EDITION})"
    return {name: _digest(sorted(modules.values()))}


def _is_built_in(thing: Any) -> bool:
    return bool(thing.__module__.startswith("streamtta."))


def _module_digests(start: str, wanted: Callable[[str, Path], bool]) -> dict[str, str]:
    """Return the digests of a module and of each `wanted` module that it imports, at any depth."""
    found: dict[str, str] = {}
    seen, pending = set(), [start]
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        if (path := _file_of(name)) and (name == start or wanted(name, path)):
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            with suppress(OSError, SyntaxError):
                found[name], imports = _parse(path.read_bytes(), package)
                pending += imports
    return found


def _file_of(name: str) -> Path | None:
    file = getattr(sys.modules.get(name), "__file__", None)
    if name not in sys.modules:  # A function may import it later.
        file = (spec := _find_without_importing(name)) and spec.origin
    return Path(file) if file and file.endswith(".py") else None


def _find_without_importing(name: str) -> ModuleSpec | None:
    parent, _, last = name.rpartition(".")
    if name in sys.modules or not parent:
        with suppress(ValueError):  # `__main__` may have no spec.
            return importlib.util.find_spec(name)
    elif (package := _find_without_importing(parent)) and package.submodule_search_locations:
        return PathFinder.find_spec(last, list(package.submodule_search_locations))
    return None


@lru_cache(maxsize=256)
def _parse(source: bytes, package: str) -> tuple[str, tuple[str, ...]]:
    """Return a module's digest, which ignores comments and layout, and the names it may import."""
    tree, names = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""  # This is a docstring.
    # Importing `a.b` runs the file of the package `a` too.
    packages = [name[:end] for name in names for end, mark in enumerate(name) if mark == "."]
    return _digest([ast.unparse(tree)]), (*names, *packages)


def _code_parts(thing: Any, seen: set[int]) -> Iterator[str]:
    """Yield the bytecode and constants that a class or function reaches.

    This works on loaded code, since code that was typed into a notebook has no file.
    """
    if isinstance(thing, property) and thing.fget:
        thing = thing.fget
    if isinstance(thing, FunctionType | staticmethod | classmethod):
        thing = inspect.unwrap(thing)  # type: ignore[arg-type]
    if isinstance(thing, bool | int | float | str):
        yield repr(thing)
    elif isinstance(thing, tuple | frozenset):
        parts = ["".join(_code_parts(part, seen)) for part in thing]
        yield from parts if isinstance(thing, tuple) else sorted(parts)
    elif isinstance(thing, CodeType):
        yield from (thing.co_code.hex(), *thing.co_names)
        yield from _code_parts(thing.co_consts, seen)
    elif isinstance(thing, type | FunctionType) and id(thing) not in seen:
        seen.add(id(thing))
        if is_users(thing.__module__):
            yield from _code_parts(_members(thing), seen)


def _members(thing: type | FunctionType) -> tuple[Any, ...]:
    """Return a class's bases and attributes, or a function's code and the values that it uses."""
    if isinstance(thing, type):
        unused = ("__doc__", "__module__", "__qualname__", "__firstlineno__")
        return (*thing.__bases__, *(v for k, v in vars(thing).items() if k not in unused))
    captured = []
    for cell in thing.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            captured.append(cell.cell_contents)
    names = [name for name in _global_names(thing.__code__) if not name.startswith("__")]
    return (thing.__code__, thing.__defaults__, *captured, *map(thing.__globals__.get, names))


def _global_names(code: CodeType) -> Iterator[str]:
    steps = dis.get_instructions(code)
    yield from (step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _global_names(inner)


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()
