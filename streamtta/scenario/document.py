"""This module makes one tree from a scenario file, the files that it names, and overrides."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from string import Template
from typing import Any

from streamtta import bundled
from streamtta.errors import InputError, unknown
from streamtta.files import PathLike, read_text
from streamtta.migrate.small_formats import upgrade_scenario
from streamtta.scenario.tree import MAX_BYTES, MAX_NODES, Node, parse_tree, read_tree
from streamtta.shards.urls import Location, is_url, public
from streamtta.vision.corruptions import HELD_OUT, KINDS

# MERGED templates.py: `each`: one entry that stands for many, such as 15 corruptions at 5 sever ...


Values = dict[str, str]

_SETS = {"all": list(KINDS), "held-out": list(HELD_OUT)}


def expand_templates(stream: Node) -> Node:
    return _Expansion().expand(stream, {})


class _Expansion:
    def __init__(self) -> None:
        self._cost = 0.0

    def expand(self, node: Node, values: Values) -> Node:
        if isinstance(node.value, list):
            copies = (copy for item in node.value for copy, _ in self._copies(item, values))
            return replace(node, value=list(map(_bare_name, copies)))
        if isinstance(node.value, dict):
            entries: dict[str, Node] = {}
            for key, child in node.value.items():
                for copy, inner in self._copies(child, values):
                    if (name := self._fill(key, inner, child)) in entries:
                        raise child.error(f"{name!r} is given twice; put `$` variables in its name")
                    entries[name] = copy
            return replace(node, value=entries)
        return replace(node, value=node.value and self._fill(node.value, values, node))

    def _copies(self, node: Node, values: Values) -> Iterator[tuple[Node, Values]]:
        self._spend(1, node)
        if not isinstance(node.value, dict) or "each" not in node.value:
            yield self.expand(node, values), values
            return
        body = replace(node, value={key: part for key, part in node.value.items() if key != "each"})
        choices = _choices(node.value["each"])
        for chosen in product(*choices.values()):
            self._spend(len(chosen), node)
            inner = values | dict(zip(choices, chosen, strict=True))
            yield self.expand(body, inner), inner

    def _fill(self, text: str, values: Values, node: Node) -> str:
        longest = len(text) + text.count("$") * max(map(len, values.values()), default=0)
        self._spend(longest * MAX_NODES / (100 * MAX_BYTES), node)
        return Template(text).safe_substitute(values) if values else text

    def _spend(self, cost: float, node: Node) -> None:
        self._cost += cost
        if self._cost > MAX_NODES:
            raise node.error(f"`each` expands to over {MAX_NODES:,} values")


def _choices(each: Node) -> dict[str, list[str]]:
    written = each.plain()
    if isinstance(written, dict):
        choices = {name: _SETS.get(str(some)) or some for name, some in written.items()}
        if all(
            isinstance(some, list) and some and all(isinstance(value, str) for value in some)
            for some in choices.values()
        ):
            return choices
    raise each.error("`each` gives variables their values, as in {kind: all, level: [1, 3, 5]}")


def _bare_name(entry: Node) -> Node:
    """`{domain: x}` is just `x`, which lets `each` fill the list of a mix too."""
    if isinstance(entry.value, dict) and list(entry.value) == ["domain"]:
        return entry.value["domain"]
    return entry


ScenarioLike = PathLike | Mapping[str, Any]
"""A path, the name of a bundled scenario, or what such a file would hold."""

INCLUDABLE = ("stream", "learners", "cases")
_SUBSET = ("model", "subset")
_PATHS = (
    ("model", "checkpoint"),
    _SUBSET,
    ("model", "class_names"),
    ("stream", "root"),
    ("stream", "domains", "*", "keys"),
)


@dataclass(frozen=True)
class Document:
    tree: Node
    bundle: Path | None = None
    """The folder of a bundled scenario. Its paths to data start at the current folder instead."""

    def with_value(self, key: str, value: Node) -> "Document":
        return Document(override(self.tree, key, value)).completed()

    def with_overrides(self, overrides: Mapping[str, Any]) -> "Document":
        """A value is YAML if it is text. Its paths start at the current folder."""
        document = self
        for key, value in overrides.items():
            where = f"--set {public(key)}"
            node = (
                parse_tree(value, where, Path.cwd())
                if isinstance(value, str)
                else _from_python(value, where)
            )
            if key == "learners":
                node = _with_known_learners(node, document.tree.child(key))
            if is_url(key):  # the value is then a part of its query, and must not be shown
                raise node.error("this is a URL; give KEY=URL, as in --set stream.root=URL")
            document = document.with_value(key, node)
        return document

    def without(self, *keys: str) -> "Document":
        assert isinstance(self.tree.value, dict)
        kept = {key: node for key, node in self.tree.value.items() if key not in keys}
        return replace(self, tree=replace(self.tree, value=kept))

    def completed(self) -> "Document":
        """Read the files that stand in for parts of the scenario, and expand templates."""
        tree = self.tree
        for key in INCLUDABLE:
            node = tree.child(key)
            if node and isinstance(name := node.value, str) and _is_file_name(key, name):
                tree = override(tree, key, self._include(node, name))
        if stream := tree.child("stream"):
            tree = override(tree, "stream", expand_templates(stream))
        return Document(spell_out(tree))

    def resolved(self) -> Node:
        """The tree with every path absolute, except shards, which start at the stream's root."""
        tree, stream = self.tree, self.tree.child("stream")
        if stream and isinstance(stream.value, dict) and "root" not in stream.value:
            tree = override(tree, "stream.root", replace(stream, value="."))
        for keys in _PATHS:
            if keys != _SUBSET or tree.follow(keys)[0].value != "data":  # that word is no path
                tree = _with_absolute(tree, keys)
        return tree

    def _include(self, node: Node, name: str) -> Node:
        if is_url(name):
            raise node.error(f"{public(name)} is a URL; download it, and give the file's path")
        path = Path(_absolute(name, self.bundle or node.folder))
        if not path.is_file():
            raise node.error(f"there is no file {path}")
        return read_tree(path, node.folder if self.bundle else path.parent)


def read_document(scenario: ScenarioLike, overrides: Mapping[str, Any]) -> Document:
    if isinstance(scenario, Mapping):
        document = Document(_from_python(scenario, "the scenario"))
    elif (path := Path(scenario).expanduser()).is_file():
        document = Document(_read_scenario_file(path))
    elif shipped := bundled.scenarios().get(os.fspath(scenario)):
        document = Document(read_tree(shipped, Path.cwd()), shipped.parent)
    elif path.suffix or len(path.parts) > 1:
        raise InputError(f"there is no scenario file {public(os.fspath(scenario))}")
    else:
        raise InputError(unknown("scenario", path.name, bundled.scenarios()))
    if not isinstance(document.tree.value, dict):
        raise document.tree.error("a scenario holds keys, such as `stream`, `model` and `learners`")
    return document.completed().with_overrides(overrides)


def read_arguments_tree(values: Mapping[str, Any], where: str) -> Node:
    """A function's arguments, with their paths resolved as a scenario's would be."""
    return Document(_from_python(values, where)).resolved()


def files_of(scenario: ScenarioLike) -> list[Path]:
    """Return the scenario's own file, if it may have one, for `check_output`."""
    return [] if isinstance(scenario, Mapping) else [Path(scenario).expanduser()]


def _read_scenario_file(path: Path) -> Node:
    """A scenario that `stress` or `tune` wrote is stored data, and is upgraded as it is read."""
    tree = read_tree(path, path.absolute().parent)
    upgraded = upgrade_scenario(read_text(path), tree.plain())
    return tree if upgraded == tree.plain() else _from_python(upgraded, str(path), tree.folder)


def _from_python(value: object, where: str, folder: Path | None = None) -> Node:
    text = json.dumps(value, default=_as_scalar, ensure_ascii=False)
    return parse_tree(text, where, folder or Path.cwd())


def _as_scalar(value: object) -> str:
    return value.with_secrets if isinstance(value, Location) else str(value)


def _with_known_learners(new: Node, old: Node | None) -> Node:
    """Let each bare name in `new` stand for the scenario's learner of that name, if it has one."""
    entries = old.value if old and isinstance(old.value, list) else []
    known = {learner_name(entry): entry for entry in entries}

    def picked(item: Node) -> Node:
        return known.get(item.value, item) if isinstance(item.value, str) else item

    if isinstance(new.value, list):
        return replace(new, value=list(map(picked, new.value)))
    return picked(new)


def _is_file_name(key: str, value: str) -> bool:
    return key == "stream" or value.endswith((".yaml", ".yml"))


def _with_absolute(node: Node, keys: tuple[str, ...]) -> Node:
    if not keys and isinstance(node.value, str):
        return replace(node, value=_absolute(node.value, node.folder))
    if not keys or not isinstance(node.value, dict):
        return node
    children = {
        key: _with_absolute(child, keys[1:]) if keys[0] in (key, "*") else child
        for key, child in node.value.items()
    }
    return replace(node, value=children)


def _absolute(path: str, folder: Path) -> str:
    if path.startswith(bundled.DATA_PREFIX):
        return str(bundled.DATA / path.removeprefix(bundled.DATA_PREFIX))
    return path if is_url(path) else os.path.abspath(folder / os.path.expanduser(path))


def override(tree: Node, key: str, new: Node) -> Node:
    """Replace one setting. The dotted `key` picks from a list by number, or a learner by name."""
    if not key:
        return new
    if isinstance(tree.value, list):
        names = [learner_name(item) for item in tree.value]
        head, rest = split_key(key, names)
        if head not in names and not (head.isdecimal() and int(head) < len(names)):
            raise new.error(
                unknown("entry", head, [*filter(None, names), *map(str, range(len(names)))])
            )
        place = names.index(head) if head in names else int(head)
        items = list(tree.value)
        items[place] = override(items[place], rest, new)
        return replace(tree, value=items)
    entries = tree.value if isinstance(tree.value, dict) else {}
    head, rest = split_key(key, list(entries))
    child = override(entries.get(head, replace(new, value=None)), rest, new)
    return replace(tree, value=entries | {head: child})


def split_key(key: str, names: list[str]) -> tuple[str, str]:
    """Split a dotted key after its first part. A known name may hold dots itself."""
    known = [name for name in names if name and f"{key}.".startswith(f"{name}.")]
    head = max(known, key=len, default=key.partition(".")[0])
    return head, key[len(head) + 1 :]


def learner_name(entry: Node) -> str:
    named = entry.child("name") or entry.child("method")
    return named.value if named and isinstance(named.value, str) else ""


def spell_out(scenario: Node) -> Node:
    """Turn each bare name into its mapping, so that an override can add to it."""
    for key, short_for in ("learners", "method"), ("stream.sequence", "domain"):
        listed, found = scenario.follow(tuple(key.split(".")))
        if ".".join(map(str, found)) == key and listed.value is not None:
            items = listed.value if isinstance(listed.value, list) else [listed]
            full = [
                replace(item, value={short_for: item}) if isinstance(item.value, str) else item
                for item in items
            ]
            scenario = override(scenario, key, replace(listed, value=full))
    return scenario
