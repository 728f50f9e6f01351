"""This module writes scenario files for `stress` and `tune`. The files work from any folder."""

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
        """Write a string without quotes if it looks like a number or a boolean.

        That is safe, because a scenario's scalars, such as `1e-3`, are read back as text.
        A path to bundled data is written as `bundled:...`, so that it works in any installation.
        """
        if text == str(bundled.DATA) or text.startswith(f"{bundled.DATA}{os.sep}"):
            text = bundled.DATA_PREFIX + os.path.relpath(text, bundled.DATA)
        tag = str(self.serializer.resolver.resolve(ScalarNode, text, (True, False)))
        if tag.endswith(("int", "float", "bool")):
            return self.represent_scalar(tag, text)
        return self.represent_str(text)


_Representer.add_representer(str, _Representer.represent_text)


def check_scenario_output(path: Path, command: Command, inputs: Iterable[PathLike]) -> None:
    """Refuse to overwrite one of the `inputs`, or a file that `command` did not write."""

    def is_earlier_output(path: Path) -> bool:
        text = read_text(path)
        return text.startswith(_header(command)) or format_1_writer(text) == command

    check_output(path, is_earlier_output, inputs)


def write_scenario(path: Path, command: Command, scenario: dict[str, Any], comment: str) -> None:
    """Write a scenario whose paths are absolute. The file is private if a URL holds a secret."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 100
    private = any(secrets_in(scenario))
    if private and path.is_file():
        path.chmod(0o600)  # The file that is replaced may have been readable by others.
    with atomic_write(path, private) as file:
        file.write(f"{_header(command)}, in format {FORMAT}.\n# {comment}\n".encode())
        yaml.dump(scenario, file)


def _header(command: Command) -> str:
    return f"# Written by `streamtta {command}`"
