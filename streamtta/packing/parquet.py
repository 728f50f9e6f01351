"""Parquet files as Hugging Face writes them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamtta.errors import InputError, some, unknown
from streamtta.packing.items import Collection, Item, class_numbers

_USUAL_LABELS = ("label", "labels", "fine_label", "class", "target", "cls")


@dataclass(frozen=True)
class Columns:
    """Those left out are found by their type or their usual name."""

    image: str | None = None
    label: str | None = None
    domain: str | None = None


def from_parquet(
    files: Sequence[Path], classes: tuple[str, ...] | None, columns: Columns
) -> Collection:
    """The files are parts of one table, which its domain column may split."""
    schema = _open(files[0]).schema_arrow
    images = [field.name for field in schema if _holds_images(field.type)]
    labels = [name for name in _USUAL_LABELS if name in schema.names][:1]
    labels = labels or [name for name in schema.names if _declared_names(schema, name)]
    image = _choose("image", columns.image, images, schema)
    label = _choose("label", columns.label, labels, schema)
    domain = columns.domain or ("domain" if "domain" in schema.names else None)
    domain = domain and _choose("domain", domain, [], schema)

    declared = _declared_names(schema, label)
    if any(_declared_names(_open(file).schema_arrow, label) != declared for file in files):
        raise InputError("these Parquet files have different class names; pack them one by one")
    values = _distinct(files, label)
    if declared or all(isinstance(value, str) for value in values):
        names = dict(enumerate(declared)) if declared else {value: value for value in values}
        classes = classes or declared or tuple(sorted(values))
        by_name = class_numbers(names.values(), classes)
        numbers = {value: by_name[name] for value, name in names.items()}
    else:
        numbers = {value: value for value in values if type(value) is int and value >= 0}
    if unlabelled := [value for value in values if value not in numbers]:
        raise InputError(f"column {label!r} holds {some(unlabelled)}, which is no class")

    def items() -> Iterator[Item]:
        domain_names = domain and _declared_names(schema, domain)
        for wanted in _distinct(files, domain) if domain else [0]:
            name = domain_names[wanted] if domain_names else wanted
            for number, (origin, row) in enumerate(_rows(files, {image, label, domain or label})):
                if domain is None or row[domain] == wanted:
                    cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
                    folders, read = (
                        (str(name),) * bool(domain),
                        partial(bytes, cell["bytes"] or b""),
                    )
                    # `path` is not unique, so the row number is the key.
                    key = f"{number:08}"
                    yield Item(folders, key, numbers[row[label]], read, origin, cell.get("path"))

    return Collection(classes, items())


def _open(file: Path) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    except pa.ArrowInvalid:
        raise InputError(f"{file} is cut short, or is no Parquet file") from None


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return kind in (pa.binary(), pa.large_binary())


def _choose(role: str, named: str | None, candidates: list[str], schema: pa.Schema) -> str:
    if named and named not in schema.names:
        raise InputError(unknown("column", named, schema.names))
    if not named and len(candidates) != 1:
        raise InputError(f"say with --{role}-column which of {some(schema.names, 20)} it is")
    return named or candidates[0]


def _declared_names(schema: pa.Schema, column: str) -> tuple[str, ...] | None:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = described.get("info", {}).get("features", {}).get(column)
    return tuple(feature["names"]) if isinstance(feature, dict) and "names" in feature else None


def _distinct(files: Sequence[Path], column: str) -> list[Any]:
    parts = (_open(file).read([column])[column].unique().to_pylist() for file in files)
    return list(dict.fromkeys(value for part in parts for value in part))


def _rows(files: Sequence[Path], columns: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for file in files:
        batches = _open(file).iter_batches(64, columns=sorted(columns))
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            yield f"{file}, row {number}", row
