"""Replacing one setting, as `--set` and sweeps do."""

from dataclasses import replace

from streamtta.errors import unknown
from streamtta.scenario.tree import Node


def override(tree: Node, key: str, new: Node) -> Node:
    """`key` is dotted. It picks from a list by number, and from `learners` also by name."""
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
    """The first part of a dotted key, and the rest. A known name may hold dots itself."""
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
