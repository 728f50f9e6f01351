"""Parquet files as Hugging Face writes them."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamtta.errors import InputError, some, unknown
from streamtta.files import path_text
from streamtta.packing.headers import NO_COLUMN, label_column, names_labels
from streamtta.packing.items import Classes, Collection, Domain, Item, Numbering
from streamtta.shards.class_names import SPLITS, are_numbers
from streamtta.shards.columns import column_named
from streamtta.shards.index import NO_LABEL
from streamtta.vision.decode import UnreadableImageError

_USUAL_SPLIT = rf"(?:^|[\W_])({SPLITS})(?![a-z])"


@dataclass(frozen=True)
class Columns:
    """These are the columns that the user named. Others are found by their type or name."""

    image: str | None = None
    label: str | None = None
    domain: str | None = None
    unlabelled: bool = False
    """Whether the table may lack a column of labels."""


def from_parquet(
    files: Sequence[Path], numbering: Numbering, columns: Columns, root: Path | None
) -> Collection:
    """Make a domain of each split, and within it of each value of the column of domains."""
    schema = open_parquet(files[0]).schema_arrow
    images = [field.name for field in schema if _holds_images(field.type)]
    image, label = _choose("image", columns.image, images, schema), _label_column(schema, columns)
    domain, tables = columns.domain, _by_split(files, root)
    if domain == "split" and "split" not in schema.names:
        domain = None
    elif domain == "split" or (len(tables) == 1 and not root):
        tables = {(): list(files)}
    if not domain and "domain" in schema.names:
        domain = "domain"
    elif not domain and "split" in schema.names and len(tables) == 1:
        domain = "split" if len(_distinct(files, "split")) > 1 else None
    domain = domain and _choose("domain", domain, [], schema)

    declared = _declared_names(schema, label)
    needed = set(filter(None, (image, label, domain)))
    for file in files:
        other = open_parquet(file).schema_arrow
        if lacking := needed - set(other.names):
            raise InputError(f"{file} has no column {some(sorted(lacking))}; pack it apart")
        if _declared_names(other, label) != declared:
            raise InputError(f"{file} and {files[0]} have different class names; pack them apart")
    values = _distinct(files, label) if label else []
    classes, labels = _labels(values, declared, numbering, f"column {label!r}")

    def items() -> Iterator[Item]:
        for folders, parts in tables.items():
            for wanted, name in _domains(parts, domain):
                rows = _rows(parts, needed)
                # `path` is not unique, so the row number is the key.
                for number, (origin, row) in enumerate(rows):
                    if domain is None or row[domain] == wanted:
                        read, path = _image(row[image])
                        key, place = f"{number:08}", folders + name
                        yield Item(place, key, labels[label and row[label]], read, origin, path)

    named = bool(declared) or any(isinstance(value, str) for value in values)
    # Declared names such as `10` may have been sorted as text, so they settle nothing.
    has_own_order = declared is not None and not are_numbers(declared)
    return Collection(classes, items(), not named, has_own_order=has_own_order)


def _label_column(schema: pa.Schema, columns: Columns) -> str | None:
    if columns.label:
        says_none = columns.label == NO_COLUMN and NO_COLUMN not in schema.names
        return None if says_none else _choose("label", columns.label, [], schema)
    if any(map(names_labels, schema.names)):
        return label_column(schema.names, None)
    if "fine_label" in schema.names:  # CIFAR-100 also has a `coarse_label`
        return "fine_label"
    declared = [n for n in schema.names if _declared_names(schema, n) and "pred" not in n.lower()]
    return None if columns.unlabelled and not declared else _choose("label", None, declared, schema)


def _split_of(file: Path) -> str | None:
    """Find the split in a name such as `test-00000-of-00002`, `test` or `test/0000`."""
    numbered = re.match(r"(.+?)-\d+-of-\d+", file.stem)
    in_name = re.search(_USUAL_SPLIT, file.stem, re.I)
    found = (in_name and (numbered or in_name)) or re.fullmatch(
        _USUAL_SPLIT, file.parent.name, re.I
    )
    return path_text(named[1]) if (named := found or numbered) else None


def _by_split(files: Sequence[Path], root: Path | None) -> dict[Domain, list[Path]]:
    """Make a domain of each split, and below a `root` of each split of each subset."""
    places = {}
    for file in files:
        split = _split_of(file)
        folders = map(path_text, file.relative_to(root).parts[:-1] if root else ())
        places[file] = tuple(name for name in folders if name not in ("data", split)), split
    several = len({subset for subset, _ in places.values()}) > 1
    domains: dict[Domain, list[Path]] = {}
    for file, (subset, split) in places.items():
        domain = subset * several + ((split,) if split else ())
        domains.setdefault(domain, []).append(file)
    return domains


def has_images(file: Path) -> bool:
    with suppress(InputError):
        return any(_holds_images(field.type) for field in open_parquet(file).schema_arrow)
    return False


def is_log(file: Path, path_column: str | None) -> bool:
    """Return whether the file holds the paths of images, and not their bytes."""
    schema = open_parquet(file).schema_arrow
    name = column_named(path_column or "path", schema.names)
    if name is None or _holds_images(schema.field(name).type):
        return False
    return bool(path_column) or not has_images(file)


def _labels(
    values: list[Any], declared: Classes | None, numbering: Numbering, column: str
) -> tuple[Classes | None, dict[Any, int]]:
    """Return the classes, and the label for each value of the column."""
    labels: dict[Any, int] = dict.fromkeys((None, NO_LABEL), NO_LABEL)
    if all(are_numbers([str(value)]) for value in values if value not in (None, "-1")):
        labels["-1"] = NO_LABEL
    values = [value for value in values if value not in labels]
    if values and not declared and all(isinstance(value, str) for value in values):
        classes, by_name = numbering.by_name(values)
        return classes, labels | by_name

    # pandas makes floats of whole numbers when some are missing.
    whole = [value for value in values if type(value) in (int, float) and value % 1 == 0]
    if declared:
        whole = [value for value in whole if 0 <= value < len(declared)]
    if strangers := sorted(set(values) - set(whole), key=str):
        raise InputError(f"{column} holds {some(strangers)}, which is no class")
    if not declared:
        numbering = numbering.for_numbers(map(int, whole))
        return numbering.classes, labels | {n: numbering.label(int(n), column) for n in whole}
    if numbering.settles(declared) or numbering.order:
        if len(set(declared)) < len(declared):
            raise InputError(f"{column} has two classes of one name, so it keeps its own numbers")
        classes, by_name = numbering.by_name(declared)
        return classes, labels | {n: by_name[declared[int(n)]] for n in whole}
    return declared, labels | {n: int(n) for n in whole}


def _domains(files: Sequence[Path], column: str | None) -> list[tuple[Any, Domain]]:
    if column is None:
        return [(None, ())]
    names = dict(enumerate(_declared_names(open_parquet(files[0]).schema_arrow, column) or ()))
    return [(value, (str(names.get(value, value)),)) for value in _distinct(files, column)]


def _image(cell: Any) -> tuple[Callable[[], bytes], str | None]:
    """Return a function that reads the image, and the image's path."""
    data, path = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)

    def read() -> bytes:
        if not isinstance(data, bytes):
            raise UnreadableImageError("the table holds no image bytes here")
        return data

    return read, path


def open_parquet(file: Path) -> pq.ParquetFile:
    try:
        # Given a name, Arrow would need it to be UTF-8.
        source = pa.OSFile(os.fsencode(file))
        return pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
    except pa.ArrowInvalid:
        raise InputError(
            f"{file} is cut short, or is no Parquet file; in a clone, run `git lfs pull`"
        ) from None


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return kind in (pa.binary(), pa.large_binary())


def _choose(role: str, named: str | None, candidates: list[str], schema: pa.Schema) -> str:
    if named and named not in schema.names:
        raise InputError(unknown("column", named, schema.names))
    if not named and len(candidates) != 1:
        raise InputError(
            f"say with --{role}-column which of {some(schema.names, 20)} it is"
            + ", or with --unlabelled that none is" * (role == "label")
        )
    return named or candidates[0]


def _declared_names(schema: pa.Schema, column: str | None) -> tuple[str, ...] | None:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = described.get("info", {}).get("features", {}).get(column)
    return tuple(feature["names"]) if isinstance(feature, dict) and "names" in feature else None


def _distinct(files: Sequence[Path], column: str) -> list[Any]:
    if pa.types.is_nested(open_parquet(files[0]).schema_arrow.field(column).type):
        raise InputError(f"column {column!r} holds several values for a sample, and not one")
    parts = (open_parquet(file).read([column])[column].unique().to_pylist() for file in files)
    return list(dict.fromkeys(_or_none(value) for part in parts for value in part))


def _or_none(value: Any) -> Any:
    return None if value != value else value  # NaN


def _rows(files: Sequence[Path], columns: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for file in files:
        batches = open_parquet(file).iter_batches(64, columns=sorted(columns))
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            yield f"{file}, row {number}", {name: _or_none(cell) for name, cell in row.items()}
