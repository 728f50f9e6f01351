"""Write docs/commands.md from the command line's help, and docs/options.md from the settings.

Run this after changing a command, a scenario key or a learner's option. A test fails until you do.
"""

import inspect
import json
import re
from pathlib import Path

import click

from streamtta.cli import main as streamtta_command
from streamtta.learners.registry import methods
from streamtta.listing import json_schema
from streamtta.scenario.schema import Rules, Scenario

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- scripts/write_reference.py writes this page from the code. Do not edit it. -->"

COMMANDS_INTRODUCTION = """\
# Commands

Use this page to look up a command or one of its flags. `--help` prints the same text:

```sh
streamtta run --help
```

A command exits with status 0 on success, 2 if its input has a mistake, and 1 after any other
failure."""

OPTIONS_INTRODUCTION = """\
# Scenario keys and learner options

Use this page to look up what a [scenario](scenarios.md) may hold: first its keys, and then the
[options of each method](#methods). You can set any of them in the YAML file, or with `--set`:

```sh
streamtta check quickstart --set batch_size=32 --set learners.cng-sfda.lr=1e-3
```

An empty default means that the key is unset until you give it. Where the type is *one or more*, a
single item needs no brackets."""

RULES_INTRODUCTION = """\
[Rules](rules.md) say when a learner is graded, reset or kept waiting. Set them at the top level
for all learners, or in one learner's entry."""

METHODS_INTRODUCTION = """\
Give a method's options in its entry under `learners`, as in `{method: tent, lr: 1e-3}`.
[Learners](learners.md) says what each method needs and costs, and where its defaults come from."""

TYPE_NAMES = {"string": "text", "integer": "integer", "number": "number", "boolean": "boolean"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def pages():
    """Return the text of each generated page, by its path."""
    parts = {"commands.md": commands_page(), "options.md": options_page()}
    return {DOCS / name: "\n\n".join([NOTICE, *each]) + "\n" for name, each in parts.items()}


def commands_page():
    yield COMMANDS_INTRODUCTION
    commands = streamtta_command.commands
    summaries = [
        (f"[`{name}`](#streamtta-{name})", command.get_short_help_str(limit=200))
        for name, command in commands.items()
    ]
    yield table(("Command", "What it does"), summaries)
    for name, command in commands.items():
        context = click.Context(command)
        yield f"## streamtta {name}"
        yield f"`streamtta {name} {' '.join(command.collect_usage_pieces(context))}`"
        yield inspect.cleandoc(command.help)
        options = [each for each in command.params if isinstance(each, click.Option)]
        yield table(("Flag", "Meaning"), [flag_row(option, context) for option in options])


def flag_row(option, context):
    flag, _ = option.get_help_record(context)
    meaning = option.help or ""
    if option.multiple:
        meaning += " You can repeat this flag."
    return f"`{flag}`", meaning


def options_page():
    schema = Scenario.model_json_schema()
    # `sweep` and `cases` are expanded before pydantic sees them. The editors' schema adds them.
    schema["properties"] = json.loads(json_schema())["properties"] | schema["properties"]
    rules = Rules.model_json_schema()["properties"]
    groups = nested_groups(schema, schema["$defs"])
    links = {name: f"[mapping](#{key})" for name, key in groups.items()}

    yield OPTIONS_INTRODUCTION
    yield "## Scenario"
    yield key_table(rows(schema, links, leave_out=rules))
    yield "## Rules"
    yield RULES_INTRODUCTION
    yield key_table(rows({"properties": rules}, links))
    yield "## Nested keys"
    for key in dict.fromkeys(groups.values()):
        forms = [schema["$defs"][name] for name in groups if groups[name] == key]
        yield f"### `{key}`"
        for form in forms:
            if "description" in form:
                yield form["description"]
            yield key_table(rows(form, links, leave_out=rules))

    yield "## Methods"
    yield METHODS_INTRODUCTION
    for name, method in sorted(methods().items()):
        if method.__module__.startswith("streamtta."):
            options = rows(options_schema(method.Options), links)
            yield f"### `{name}`"
            yield inspect.getdoc(method).partition("\n\n")[0]
            yield key_table(options) if options else "It has no options."


def options_schema(options):
    """Return the JSON Schema of a method's options.

    A subclass that changes only a default loses the field's docstring, so the base's is used.
    """
    schema = options.model_json_schema()
    for base in options.__mro__:
        for key, field in getattr(base, "model_fields", {}).items():
            if field.description:
                schema["properties"][key].setdefault("description", field.description)
    return schema


def nested_groups(group, definitions, found=None):
    """Map the class name of each group of settings under this one to the key that holds it."""
    found = {} if found is None else found
    for key, field in group["properties"].items():
        for name in re.findall(r"#/\$defs/(\w+)", json.dumps(field)):
            if name not in found and "properties" in definitions[name]:
                found[name] = key
                nested_groups(definitions[name], definitions, found)
    return found


def rows(group, links, leave_out=()):
    """Return a row for each key of a group of settings, with the required keys first."""
    required = group.get("required", ())
    fields = sorted(group["properties"].items(), key=lambda item: item[0] not in required)
    return [
        (
            f"`{key}`",
            type_text(field, links),
            "required" if key in required else default_text(field),
            field.get("description", ""),
        )
        for key, field in fields
        if key not in leave_out
    ]


def type_text(field, links):
    """Describe in words the values that a field of a JSON Schema accepts."""
    if "$ref" in field:
        return links.get(field["$ref"].rpartition("/")[2], "any value")
    if choices := field.get("anyOf") or field.get("oneOf"):
        choices = [each for each in choices if each.get("type") != "null"]
        if len(choices) == 2 and choices[0].get("items") == choices[1]:
            return f"one or more: {type_text(choices[1], links)}"
        texts = " or ".join(type_text(each, links) for each in choices).split(" or ")
        return " or ".join(dict.fromkeys(texts))
    if "enum" in field or "const" in field:
        return " or ".join(f"`{value}`" for value in field.get("enum") or [field["const"]])
    if isinstance(field["type"], list):
        return " or ".join(type_text({"type": each}, links) for each in field["type"])
    if field["type"] == "array":
        if "prefixItems" in field:
            return f"pair: {type_text(field['prefixItems'][0], links)}"
        return f"list: {type_text(field['items'], links)}" if "items" in field else "list"
    if field["type"] == "object":
        values = field.get("additionalProperties")
        return f"by name: {type_text(values, links)}" if isinstance(values, dict) else "mapping"
    if "format" in field:
        return {"date-time": "time"}.get(field["format"], field["format"])
    if "minimum" in field and "maximum" in field:
        return f"{TYPE_NAMES[field['type']]}, {field['minimum']:,} to {field['maximum']:,}"
    bounds = [f"{sign} {field[key]:,}" for key, sign in BOUNDS.items() if key in field]
    return f"{TYPE_NAMES[field['type']]} {' and '.join(bounds)}".strip()


def default_text(field):
    default = field.get("default")
    if default in (None, "", []) or isinstance(default, dict):
        return ""
    if isinstance(default, float):
        return f"`{default:g}`"
    return "`" + json.dumps(default).replace('"', "") + "`"


def key_table(rows):
    return table(("Key", "Type", "Default", "Meaning"), rows)


def table(header, rows):
    def line(cells):
        return f"| {' | '.join(map(table_cell, cells))} |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])


def table_cell(text):
    """Put text on one line, and escape what Markdown would take for a border or an HTML tag."""
    text = " ".join(text.split()).replace("|", r"\|")
    outside_code = r"(?=[^`]*(?:`[^`]*`[^`]*)*$)"
    return re.sub(rf"<(?=\w){outside_code}", "&lt;", text)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
        print(f"Wrote {path}")
