"""This module matches the data's classes with the model's outputs.

The labels in the shards are renumbered to suit the model. The model's outputs are never reordered
or masked to suit the data. If two matchings are plausible, an error asks the user to choose.
docs/data.md gives the rules.
"""

import difflib
import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from unicodedata import normalize

import numpy as np
from natsort import natsorted

from streamtta.errors import InputError, describe_unknown, first_few
from streamtta.shards.class_names import are_numbers, common_class_names, is_split
from streamtta.shards.index import NO_LABEL
from streamtta.shards.samples import Samples

UNKNOWN = -2
"""A sample gets this label if the model lacks its class."""

Names = tuple[str, ...]
Domains = Sequence[tuple[str, Samples]]
"""Each item is a domain's name and its samples."""

_NAME_THE_OUTPUTS = "list the names of the model's outputs, in order, in its `class_names`"


@dataclass(frozen=True)
class ModelOutputs:
    """These are the number and the names of the model's outputs, after its `subset` is applied."""

    count: int
    names: Names | None = None
    may_be_reworded: bool = False
    """If this is true, the data's classes may be matched by position where their names differ."""


@dataclass(frozen=True, eq=False)
class ClassMap:
    """A class map gives the model's output for each label. An empty map changes no label."""

    names: Names | None = None
    """There is one name for each output."""
    tables: dict[Names | None, dict[int, int]] = field(default_factory=dict)
    """Each table maps labels to outputs. Shards with the same class names share a table."""
    is_assumed: bool = False
    """This is true if some classes were matched by order or number, and not by name."""

    def outputs_for(self, samples: Samples) -> dict[int, int]:
        """Return the output, or `UNKNOWN`, for each label of these samples that must change."""
        return self.tables.get(samples.class_names, {})

    @property
    def digest(self) -> str:
        tables = sorted(sorted(table.items()) for table in self.tables.values() if table)
        return hashlib.sha256(repr(tables).encode()).hexdigest()


@dataclass(frozen=True)
class ClassList:
    """A class list groups the domains that were packed with the same class names, or with none."""

    domains: Domains
    known: dict[int, str]
    """This maps labels to class names, without the classes that the stream lists as `unknown`."""

    def __str__(self) -> str:
        return f"domain {self.domains[0][0]!r}"

    @property
    def packed(self) -> Names | None:
        """Return the class names as the shards store them, including the `unknown` ones."""
        return self.domains[0][1].class_names

    @property
    def names(self) -> Names:
        return tuple(self.known.values())

    @property
    def has_chosen_order(self) -> bool:
        """Return whether the user or the original data set chose the order of the classes.

        If neither did, `pack` sorted the names alphabetically.
        """
        recorded = {samples.has_fixed_numbering for _, samples in self.domains}
        is_alphabetical = list(self.names) == sorted(self.names)
        return recorded == {True} or (False not in recorded and not is_alphabetical)

    @property
    def is_complete(self) -> bool:
        """Return whether the names cover every class.

        A log names only the classes that occur in it, unless it was packed with `--classes`.
        """
        return self.has_chosen_order or any(samples.log is None for _, samples in self.domains)


def map_classes(outputs: ModelOutputs, domains: Domains, unknown: Collection[str]) -> ClassMap:
    """Match every label with an output. Raise an error if two matchings are plausible."""
    require_same_classes(domains, unknown)
    _check_unknown([samples for _, samples in domains], unknown, outputs)
    lists = class_lists(domains, unknown)
    names, is_assumed = _output_names(outputs, lists[0])
    tables = {}
    for each in lists:
        if each.packed:
            table, by_name = _table_for_names(each, names or (), unknown)
        else:
            table, by_name = _table_for_numbers(each, names, outputs.count, unknown), False
            if names is None and table.get(1) == 0:
                # The labels count from 1. Name the outputs after them, so that `ask` shows them.
                names = tuple(str(output + 1) for output in range(outputs.count))
        tables[each.packed] = {label: output for label, output in table.items() if label != output}
        is_assumed |= not by_name
    return ClassMap(names, tables, is_assumed)


def class_lists(domains: Domains, unknown: Collection[str]) -> list[ClassList]:
    """Group the domains by their class names. Groups with a complete list come first."""
    groups: dict[Names | None, list[tuple[str, Samples]]] = {}
    for name, samples in domains:
        groups.setdefault(samples.class_names, []).append((name, samples))
    lists = [ClassList(group, _known_names(names, unknown)) for names, group in groups.items()]
    return sorted(lists, key=lambda each: (not each.known, not each.is_complete))


def require_same_classes(domains: Domains, unknown: Collection[str]) -> None:
    """Raise an error unless a label means the same class in all domains. Logs are exempt.

    The plan arranges samples by the shards' own labels, before they are mapped to outputs.
    """
    common_class_names(
        {
            f"domain {name!r}": tuple(_known_names(samples.class_names, unknown).values())
            for name, samples in domains
            if samples.log is None
        }
    )


def match_names(names: Names, labels: Names) -> list[int | None]:
    """Return each name's index in `labels`, or None for a name with no match or several.

    Names are compared exactly at first, then without regard to case and separators, and then with
    each synonym in a label such as "sea lion, otary".
    """
    exact = _index_spellings([[label] for label in labels])
    loose = _index_spellings([[_normalized(label)] for label in labels])
    synonyms = _index_spellings([list(map(_normalized, label.split(","))) for label in labels])
    return [
        exact.get(name, loose.get(_normalized(name), synonyms.get(_normalized(name))))
        for name in names
    ]


def _output_names(outputs: ModelOutputs, data: ClassList) -> tuple[Names | None, bool]:
    """Return the names of the outputs, and whether they were assigned by order alone.

    If the data name every output in order, the data's spelling is used.
    """
    if not data.known:
        return outputs.names, False
    if outputs.names is None:
        return _names_from_data(data, outputs.count), True
    if len(data.names) == outputs.count and data.is_complete:
        found = _match_outputs(data.names, outputs.names)
        if found == list(range(outputs.count)):
            return data.names, False
        contradicted = any(output not in (None, place) for place, output in enumerate(found))
        if outputs.may_be_reworded and not (contradicted or all(map(is_split, data.names))):
            return _names_from_data(data, outputs.count), True
    return outputs.names, False


def _names_from_data(data: ClassList, count: int) -> Names:
    """Name the outputs after the data's classes, if the model's names are missing or reworded."""
    if all(map(is_split, data.names)) and not data.has_chosen_order:
        raise InputError(
            f"the classes of {data} are {first_few(data.names)}, which look like splits; pack it "
            f"with --unlabelled --depth 1, or if they are classes, {_NAME_THE_OUTPUTS}"
        )
    spellings = Counter(map(_normalized, data.names))
    if not data.is_complete and (alike := [n for n in data.names if spellings[_normalized(n)] > 1]):
        raise InputError(
            f"the labels {first_few(alike)} of {data} may or may not be one class; "
            f"{_NAME_THE_OUTPUTS}"
        )
    if not (orders := _orders_by_position(data, count) | _orders_by_number(data, count)):
        raise InputError(
            f"{data} names {len(data.names)} classes, and the model has {count} without names; "
            f"{_NAME_THE_OUTPUTS}, or pack with --classes. If the model lacks some of "
            f"{first_few(data.names, 20)}, list those in the stream's `unknown`"
        )
    return _agreed_order(data, orders)


def _orders_by_position(data: ClassList, count: int) -> dict[str, Names]:
    """Return the possible orders of the outputs, if the model has one output for each class.

    Training scripts differ on whether `c10` comes before `c2`. Each key describes its order for an
    error message.
    """
    if len(data.names) != count:
        return {}
    orders = {"in the order of the shards": data.names}
    if not data.has_chosen_order:
        orders["in numeric order"] = tuple(natsorted(data.names))
    return orders


def _orders_by_number(data: ClassList, count: int) -> dict[str, Names]:
    """Return the possible orders of the outputs, if the class names are numbers.

    The name `7` means output 7, counting from 0 or from 1. Each key describes its order for an
    error message.
    """
    if not are_numbers(data.names):
        return {}
    if data.has_chosen_order and len(data.names) == count:
        return {"in the order of the shards": data.names}
    named = {int(name): name for name in data.names}
    lowest, highest = min(named), max(named)
    if data.has_chosen_order and lowest < 2 and list(named) == list(range(lowest, highest + 1)):
        starts = [lowest]
    else:
        starts = [0, 1] if lowest == 1 or 0 < lowest <= highest == count else [0]
    return {
        f"numbered from {start}": tuple(named.get(n, str(n)) for n in range(start, start + count))
        for start in starts
        if highest < start + count and len(named) == len(data.names)
    }


def _agreed_order(data: ClassList, orders: dict[str, Names]) -> Names:
    """Return the order on which all the candidates agree, or raise an error if they differ."""
    (description, order), *others = orders.items()
    for other_description, other in others:
        if name := next((n for n in data.names if order.index(n) != other.index(n)), None):
            raise InputError(
                f"class {name!r} of {data} is the model's output {order.index(name)} if the "
                f"classes are {description}, and {other.index(name)} if they are "
                f"{other_description}; {_NAME_THE_OUTPUTS}. Or pack again: with --class-order "
                "alphabetical for a model trained by ImageFolder, or with --class-order numeric "
                "and --first-label 0 or 1"
            )
    return order


def _table_for_names(
    data: ClassList, names: Names, unknown: Collection[str]
) -> tuple[dict[int, int], bool]:
    """Return each label's output, and whether every class was matched by its name."""
    found = dict(zip(data.known, _match_outputs(data.names, names), strict=True))
    present = _labels_in(samples for _, samples in data.domains)
    needed = [label for label in data.known if present is None or label in present]
    lacking = [data.known[label] for label in needed if found[label] is None]
    if lacking:
        if are_numbers(names) or not (orders := _orders_by_number(data, len(names))):
            raise _no_match_error(data, lacking, names, unknown)
        numbered = _agreed_order(data, orders)
        found = dict(zip(data.known, _match_outputs(data.names, numbered), strict=True))
    table = dict.fromkeys(range(len(data.packed or ())), UNKNOWN)
    table |= {label: output for label, output in found.items() if output is not None}
    if data.is_complete:  # A log's labels are typed by people, who may spell a class in two ways.
        first: dict[int, int] = {}
        for label in needed:
            earlier = first.setdefault(table[label], label)
            if earlier != label:
                raise InputError(
                    f"{data.known[earlier]!r} and {data.known[label]!r} of {data} both match the "
                    f"model's {names[table[label]]!r}; make them one class, or {_NAME_THE_OUTPUTS}"
                )
    return table, not lacking


def _no_match_error(
    data: ClassList, lacking: list[str], names: Names, unknown: Collection[str]
) -> InputError:
    """Return the error for classes of the data that match none of the model's."""
    listed = json.dumps([*unknown, *lacking[:50]], ensure_ascii=False)
    if len(lacking) == len(data.names) > 1:
        problem = (
            f"no class of {data} ({first_few(lacking)}) matches the model's ({first_few(names)})"
        )
    else:
        problem = f"{data} has {first_few(lacking)}, which is none of the model's classes"
        nearest = difflib.get_close_matches(lacking[0], names, n=1, cutoff=0.75)
        problem += f" (the nearest is {nearest[0]!r})" if nearest else f" ({first_few(names)})"
    return InputError(
        f"{problem}. Correct the data, or {_NAME_THE_OUTPUTS} as the data spell them. If the model "
        f"lacks these classes, give the stream `unknown: {listed}`"
    )


def _table_for_numbers(
    data: ClassList, names: Names | None, count: int, unknown: Collection[str]
) -> dict[int, int]:
    """Return the outputs for labels that have no names.

    Whether they count from 0 or 1 is decided from all samples in the shards, played or not.
    """
    table = {int(name): UNKNOWN for name in unknown if name.isdecimal()}
    labels = (_labels_in(samples.unfiltered for _, samples in data.domains) or set()) - set(table)
    lowest, highest = min(labels, default=0), max(labels, default=0)
    # Each answer is True if the labels' numbering was chosen, False if not, and None if unrecorded.
    settled = {samples.has_fixed_numbering for _, samples in data.domains}

    # If the model's classes have names such as "30" and "50", the labels may be those names.
    if names and are_numbers(names):
        named = {int(name): output for output, name in enumerate(names)}
        is_permutation = sorted(named) == list(range(count))
        are_names = labels <= set(named) if labels else False in settled
        if is_permutation or (are_names and (True not in settled or highest >= count)):
            table, labels = named | table, labels - set(named)
            if not labels:
                return table
    may_count_from_1 = False in settled or (lowest == 1 < highest and True not in settled)
    if may_count_from_1 and lowest > 0 and highest == count:
        return {label: label - 1 for label in range(1, count + 1)} | table
    for name, samples in data.domains:
        highest = max((_labels_in([samples]) or set()) - set(table), default=0)
        if highest >= count:
            raise InputError(
                f"domain {name!r} has labels up to {highest}, but the model's classes are 0 to "
                f"{count - 1}; use a model for these classes, name those that it lacks in the "
                "stream's `unknown`, or if the labels count from 1, pack with --first-label 1"
            )
    if may_count_from_1 and 0 not in labels:
        raise InputError(
            f"no label of {data} is 0, so they may count from 0 or from 1; pack it with "
            "--first-label 0 or --first-label 1, or give the model `class_names` that are the "
            "labels of its outputs, in order"
        )
    return table


def _labels_in(domains: Iterable[Samples]) -> set[int] | None:
    """Return the labels that occur, or None if finding out needs downloads."""
    labels: set[int] = set()
    for samples in domains:
        if samples.is_remote:
            return None
        labels.update(np.unique(samples.labels).tolist())
    return labels - {NO_LABEL}


def _check_unknown(
    domains: Sequence[Samples], unknown: Collection[str], outputs: ModelOutputs
) -> None:
    """Raise an error if `unknown` lists a class that the model has, or that the data lack."""
    names = [name for samples in domains for name in samples.class_names or ()]
    numbered = any(samples.class_names is None for samples in domains)
    for name in unknown:
        is_number = numbered and name.isdecimal()
        if _is_among(name, outputs.names or ()) or (is_number and int(name) < outputs.count):
            raise InputError(
                f"`unknown` lists {name!r}, which is one of the model's classes; take it out of "
                "`unknown`, or out of the model with `subset` and named classes"
            )
        if not (is_number or _is_among(name, names)):
            problem = describe_unknown("class", name, names) if names else "the labels are numbers"
            raise InputError(f"`unknown` lists {name!r}, which the data lack: {problem}")


def _known_names(names: Names | None, unknown: Collection[str]) -> dict[int, str]:
    """Return the name of each label that is not listed in `unknown`."""
    return {label: name for label, name in enumerate(names or ()) if not _is_among(name, unknown)}


def _is_among(name: str, names: Collection[str]) -> bool:
    return normalize("NFC", name) in {normalize("NFC", other) for other in names}


def _match_outputs(names: Names, outputs: Names) -> list[int | None]:
    """Return the output for each name. If outputs share a name, match those by position."""
    found = match_names(names, outputs)
    if len(names) == len(outputs):
        for place, pair in enumerate(zip(names, outputs, strict=True)):
            if found[place] is None and match_names(pair[:1], pair[1:]) == [0]:
                found[place] = place
    return found


def _index_spellings(spellings: list[list[str]]) -> dict[str, int | None]:
    """Map each spelling to the index of its list, or to None if several lists have it."""
    found: dict[str, int | None] = {}
    for number, words in enumerate(spellings):
        for word in set(words):
            found[word] = None if word in found else number
    return found


def _normalized(name: str) -> str:
    """Return the name in lower case, with hyphens and underscores as spaces."""
    return re.sub(r"[\s_-]+", " ", normalize("NFKC", name).casefold()).strip()
