"""Writing a scenario as a file that can be run from any folder."""

import os
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from streamtta import bundled
from streamtta.files import atomic_write


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> ScalarNode:
        """A scenario's scalars are text until a setting reads them, so `1e-3` needs no quotes."""
        if text == str(bundled.DATA) or text.startswith(f"{bundled.DATA}{os.sep}"):
            text = bundled.DATA_PREFIX + os.path.relpath(text, bundled.DATA)
        tag = str(self.serializer.resolver.resolve(ScalarNode, text, (True, False)))
        typed = tag.endswith(("int", "float", "bool"))
        return self.represent_scalar(tag, text) if typed else self.represent_str(text)


_Representer.add_representer(str, _Representer.represent_text)


def write_scenario(path: Path, scenario: dict[str, Any], comment: str) -> None:
    """`scenario` is a plain tree whose paths are absolute."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer, yaml.sort_base_mapping_type_on_output = _Representer, False  # type: ignore[assignment]
    yaml.width = 100
    with atomic_write(path) as file:
        file.write(f"# {comment}\n".encode())
        yaml.dump(scenario, file)
