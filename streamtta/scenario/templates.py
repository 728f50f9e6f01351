"""A template is an entry with the key `each`, which lists variables and their values.

The entry is copied for each combination of values, such as 15 corruptions at 5 severities.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from string import Template

from streamtta.scenario.tree import MAX_BYTES, MAX_NODES, Node
from streamtta.vision.corruptions import BENCHMARK_CORRUPTIONS, HELD_OUT_CORRUPTIONS

Values = dict[str, str]
"""This maps each variable to its value in one copy."""

_NAMED_LISTS = {"all": list(BENCHMARK_CORRUPTIONS), "held-out": list(HELD_OUT_CORRUPTIONS)}


def expand_templates(stream: Node) -> Node:
    return _Expansion().expand(stream, {})


class _Expansion:
    """This class expands templates up to a limit, so that a small file cannot fill the memory."""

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
                    if (name := self._substitute(key, inner, child)) in entries:
                        raise child.error(f"{name!r} is given twice; put `$` variables in its name")
                    entries[name] = copy
            return replace(node, value=entries)
        return replace(node, value=node.value and self._substitute(node.value, values, node))

    def _copies(self, node: Node, values: Values) -> Iterator[tuple[Node, Values]]:
        """Yield each expanded copy of a node with its variables. A plain node has one copy."""
        self._count(1, node)
        if not isinstance(node.value, dict) or "each" not in node.value:
            yield self.expand(node, values), values
            return
        body = replace(node, value={key: part for key, part in node.value.items() if key != "each"})
        choices = _choices(node.value["each"])
        for chosen in product(*choices.values()):
            self._count(len(chosen), node)
            inner = values | dict(zip(choices, chosen, strict=True))
            yield self.expand(body, inner), inner

    def _substitute(self, text: str, values: Values, node: Node) -> str:
        # Text counts towards the limit too: 100 times `MAX_BYTES` characters would reach it.
        longest = len(text) + text.count("$") * max(map(len, values.values()), default=0)
        self._count(longest * MAX_NODES / (100 * MAX_BYTES), node)
        return Template(text).safe_substitute(values) if values else text

    def _count(self, cost: float, node: Node) -> None:
        self._cost += cost
        if self._cost > MAX_NODES:
            raise node.error(f"`each` expands to over {MAX_NODES:,} values")


def _choices(each: Node) -> dict[str, list[str]]:
    """Return the values of each variable."""
    written = each.plain()
    if isinstance(written, dict):
        choices = {name: _NAMED_LISTS.get(str(given)) or given for name, given in written.items()}
        if all(
            isinstance(values, list) and values and all(isinstance(value, str) for value in values)
            for values in choices.values()
        ):
            return choices
    raise each.error("`each` gives variables their values, as in {kind: all, level: [1, 3, 5]}")


def _bare_name(entry: Node) -> Node:
    """Shorten `{domain: x}` to `x`, so that `each` also works in the names listed under `mix`."""
    if isinstance(entry.value, dict) and list(entry.value) == ["domain"]:
        return entry.value["domain"]
    return entry
