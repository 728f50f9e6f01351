"""These functions list what a scenario can name, for the commands `list` and `schema`."""

import inspect
import json
from collections.abc import Iterable
from typing import Any

from streamtta import bundled
from streamtta.files import PathLike
from streamtta.learners.registry import methods
from streamtta.plugins import load_plugins
from streamtta.scenario.schema import LearnerEntry, Scenario
from streamtta.vision.corruptions import ALL_CORRUPTIONS


def catalog(plugins: Iterable[PathLike] = ()) -> dict[str, Any]:
    """Return the `learners` with their options' defaults, the `corruptions` and the `scenarios`.

    Args:
        plugins: Python files whose learners are listed too.

    >>> streamtta.catalog()["learners"]["tent"]["options"]["optimizer"]
    'sgd'
    """
    load_plugins(plugins)
    learners = {
        name: {
            "summary": (inspect.getdoc(method) or "").partition("\n")[0],
            "options": {key: field.default for key, field in method.Options.model_fields.items()},
        }
        for name, method in methods().items()
    }
    scenarios = {name: bundled.description(path) for name, path in bundled.scenarios().items()}
    return {"learners": learners, "corruptions": list(ALL_CORRUPTIONS), "scenarios": scenarios}


def json_schema(plugins: Iterable[PathLike] = ()) -> str:
    """Return a JSON Schema of scenarios for editors, with the short forms that YAML allows."""
    load_plugins(plugins)
    schema = Scenario.model_json_schema()
    parts, entry = schema["$defs"], LearnerEntry.model_json_schema()
    per_method = []
    for name, method in methods().items():
        options = method.Options.model_json_schema()
        parts |= options.get("$defs", {})
        known = dict.fromkeys(entry["properties"], True) | options["properties"]
        per_method.append(
            {
                "if": {"properties": {"method": {"const": name}}},
                "then": {"properties": known, "additionalProperties": False},
            }
        )
    name_or_file = {"anyOf": [{"enum": list(methods())}, {"type": "string"}]}
    parts["LearnerEntry"]["properties"]["method"] = name_or_file
    parts["LearnerEntry"] = {"anyOf": [name_or_file, parts["LearnerEntry"] | {"allOf": per_method}]}
    template = {"type": "object", "required": ["each"]}  # Any value in it may be a variable.
    for key in "mix", "ramp", "markov", "cdc":
        names = {"type": ["array", "string"], "items": {"anyOf": [{"type": "string"}, template]}}
        parts["Entry"]["properties"][key] = names
    for part in "Domain", "Entry":
        parts[part] = {"anyOf": [parts[part], template]}
    for part in "Entry", "Stream":
        parts[part] = {"anyOf": [parts[part], {"type": "string"}]}
    schema["properties"]["sweep"] = {"type": "object", "description": "Settings and their values."}
    schema["properties"]["cases"] = {
        "type": ["object", "string"],
        "description": "Each case names settings of the stream and the model that go together.",
    }
    schema["properties"]["case"] = {
        "type": ["array", "string"],
        "description": "Only these cases run.",
    }
    return json.dumps(schema, indent=1, ensure_ascii=False)
