"""The only two ways in for code: files that the user names, and installed entry points."""

import hashlib
import importlib.util
import sys
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path

from streamtta.errors import InputError
from streamtta.files import PathLike


def load_plugins(files: Iterable[PathLike] = ()) -> None:
    """Import them all, so that their `register_*` decorators run."""
    _load_installed()
    for path in (Path(file).resolve() for file in files):
        name = f"streamtta_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
        spec = importlib.util.spec_from_file_location(name, path)
        if not path.is_file() or spec is None or spec.loader is None:
            raise InputError(f"there is no Python file {path}")
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


@cache
def _load_installed() -> None:
    for entry_point in entry_points(group="streamtta.plugins"):
        entry_point.load()
