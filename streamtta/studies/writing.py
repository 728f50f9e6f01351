"""This module writes the scenarios of `stress` and `tune`, which run from any folder."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from ruamel.yaml import YAML, ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from streamtta import bundled
from streamtta.files import PathLike, atomic_write, check_output, read_text
from streamtta.migrate.small_formats import format_1_writer
from streamtta.scenario.tree import secrets_in

FORMAT = 2

Command = Literal["stress", "tune"]


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> ScalarNode:
        """A scenario's scalars are text until a setting reads them, so `1e-3` needs no quotes."""
        if text == str(bundled.DATA) or text.startswith(f"{bundled.DATA}{os.sep}"):
            text = bundled.DATA_PREFIX + os.path.relpath(text, bundled.DATA)
        tag = str(self.serializer.resolver.resolve(ScalarNode, text, (True, False)))
        typed = tag.endswith(("int", "float", "bool"))
        return self.represent_scalar(tag, text) if typed else self.represent_str(text)


_Representer.add_representer(str, _Representer.represent_text)


def check_scenario_output(path: Path, command: Command, inputs: Iterable[PathLike]) -> None:
    """Stop unless `path` is new, or is a scenario that `command` wrote and does not read now."""

    def is_ours(path: Path) -> bool:
        text = read_text(path)
        return text.startswith(_mark(command)) or format_1_writer(text) == command

    check_output(path, is_ours, inputs)


def write_scenario(path: Path, command: Command, scenario: dict[str, Any], comment: str) -> None:
    """Write a plain tree whose paths are absolute. A URL's secret makes the file private."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer, yaml.sort_base_mapping_type_on_output = _Representer, False  # type: ignore[assignment]
    yaml.width = 100
    if (private := any(secrets_in(scenario))) and path.is_file():
        path.chmod(0o600)  # its mode may date from when it held no secret
    with atomic_write(path, private) as file:
        file.write(f"{_mark(command)}, in format {FORMAT}.\n# {comment}\n".encode())
        yaml.dump(scenario, file)


def _mark(command: Command) -> str:
    return f"# Written by `streamtta {command}`"
