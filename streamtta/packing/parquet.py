"""This module reads Parquet files that hold images, as Hugging Face data sets do."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamtta.errors import InputError, describe_unknown, first_few
from streamtta.packing.headers import NO_COLUMN, find_label_column, is_label_header
from streamtta.packing.items import Dataset, DomainPath, Item
from streamtta.packing.numbering import Classes, Numbering
from streamtta.shards.class_names import SPLITS, are_numbers
from streamtta.shards.columns import find_column
from streamtta.shards.index import NO_LABEL
from streamtta.vision.decode import UnreadableImageError

_USUAL_SPLIT = re.compile(rf"(?:^|[\W_])({SPLITS})(?![a-z])", re.IGNORECASE)
_NUMBERED_PART = re.compile(r"(.+?)-\d+-of-\d+")


@dataclass(frozen=True)
class ParquetColumns:
    """These are the columns that the user named. The others are found by their type or name."""

    image: str | None = None
    label: str | None = None
    domain: str | None = None
    unlabelled: bool = False
    """If this is true, the table may lack a column of labels."""


def from_parquet(
    files: Sequence[Path], numbering: Numbering, given: ParquetColumns, root: Path | None
) -> Dataset:
    """Make a domain of each split. If there is a column of domains, divide each split by it.

    `root` is the data set's folder, if the files lie in subfolders of it.
    """
    schema = open_parquet(files[0]).schema_arrow
    image_column = _choose_column("image", given.image, _image_columns(schema), schema)
    label_column = _label_column(schema, given)
    splits, domain_column = _splits_and_domain_column(files, root, given.domain, schema)
    needed = set(filter(None, (image_column, label_column, domain_column)))

    declared = _declared_names(schema, label_column)
    for file in files:
        other = open_parquet(file).schema_arrow
        if lacking := needed - set(other.names):
            raise InputError(
                f"{file} has no column {first_few(sorted(lacking))}; pack it separately"
            )
        if _declared_names(other, label_column) != declared:
            raise InputError(
                f"{file} and {files[0]} have different class names; pack them separately"
            )
    values = _distinct_values(files, label_column) if label_column else []
    classes, labels = _label_values(values, declared, numbering, f"column {label_column!r}")

    def items() -> Iterator[Item]:
        for split, parts in splits.items():
            for domain_value, name in _domains(parts, domain_column):
                # The key is the row's number, because paths need not be unique.
                for number, (origin, row) in enumerate(_rows(parts, needed)):
                    if domain_column and row[domain_column] != domain_value:
                        continue
                    label = labels[row[label_column]] if label_column else NO_LABEL
                    image, path = row[image_column], None
                    if isinstance(image, dict):
                        image, path = image["bytes"], image.get("path")
                    read = partial(_require_bytes, image)
                    yield Item(split + name, f"{number:08}", label, read, origin, path)

    has_names = bool(declared) or any(isinstance(value, str) for value in values)
    return Dataset(
        classes,
        items(),
        labels_are_source_numbers=not has_names,
        # Names such as `10` may have been sorted as text, which may not be the model's order.
        source_orders_classes=declared is not None and not are_numbers(declared),
    )


def open_parquet(file: Path) -> pq.ParquetFile:
    try:
        # Arrow takes a name as text only if it is valid UTF-8, so this passes its bytes.
        source = pa.OSFile(os.fsencode(file))
        return pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
    except pa.ArrowInvalid:
        raise InputError(
            f"{file} is cut short, or is not a Parquet file; in a clone, run `git lfs pull`"
        ) from None


def has_images(file: Path) -> bool:
    try:
        return bool(_image_columns(open_parquet(file).schema_arrow))
    except InputError:
        return False


def is_log(file: Path, path_column: str | None) -> bool:
    """Return whether the file holds the paths of images, and not their bytes."""
    schema = open_parquet(file).schema_arrow
    name = find_column(path_column or "path", schema.names)
    image_columns = _image_columns(schema)
    if name is None or name in image_columns:
        return False
    return bool(path_column) or not image_columns


def _image_columns(schema: pa.Schema) -> list[str]:
    """Return the columns that hold bytes, either bare or as the field `bytes` of a struct."""
    return [
        column.name
        for column in schema
        if column.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0)
    ]


def _label_column(schema: pa.Schema, given: ParquetColumns) -> str | None:
    if given.label == NO_COLUMN and NO_COLUMN not in schema.names:
        return None
    if given.label:
        return _choose_column("label", given.label, [], schema)
    if any(map(is_label_header, schema.names)):
        return find_label_column(schema.names, None)
    if "fine_label" in schema.names:  # CIFAR-100 has this and a `coarse_label`.
        return "fine_label"
    candidates = [
        name
        for name in schema.names
        if _declared_names(schema, name) and "pred" not in name.lower()
    ]
    if given.unlabelled and not candidates:
        return None
    return _choose_column("label", None, candidates, schema)


def _choose_column(role: str, given: str | None, candidates: list[str], schema: pa.Schema) -> str:
    """Return the column that the user gave for a role, or else the only candidate."""
    if given:
        if given not in schema.names:
            raise InputError(describe_unknown("column", given, schema.names))
        return given
    if len(candidates) != 1:
        hint = ", or with --unlabelled that none does" if role == "label" else ""
        raise InputError(
            f"say with --{role}-column which of {first_few(schema.names, 20)} "
            f"holds the {role}s{hint}"
        )
    return candidates[0]


def _declared_names(schema: pa.Schema, column: str | None) -> Classes | None:
    """Return the names that Hugging Face's metadata give to a column's class numbers."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    feature = metadata.get("info", {}).get("features", {}).get(column)
    return tuple(feature["names"]) if isinstance(feature, dict) and "names" in feature else None


def _splits_and_domain_column(
    files: Sequence[Path], root: Path | None, given: str | None, schema: pa.Schema
) -> tuple[dict[DomainPath, list[Path]], str | None]:
    """Return the files of each split, and the column that divides a split into domains, if any."""
    splits = _group_by_split(files, root)
    column = given
    if given == "split" and "split" not in schema.names:
        column = None  # The user means the splits in the files' names.
    elif given == "split" or (len(splits) == 1 and not root):
        splits = {(): list(files)}

    if column:
        return splits, _choose_column("domain", column, [], schema)
    if "domain" in schema.names:
        return splits, "domain"
    if "split" in schema.names and len(splits) == 1 and len(_distinct_values(files, "split")) > 1:
        return splits, "split"
    return splits, None


def _group_by_split(files: Sequence[Path], root: Path | None) -> dict[DomainPath, list[Path]]:
    """Group the files by split, and also by subset if the folders below `root` hold several."""
    places = {}
    for file in files:
        split = _split_of(file)
        folders = file.relative_to(root).parts[:-1] if root else ()
        subset = tuple(name for name in folders if name not in ("data", split))
        places[file] = subset, split
    has_subsets = len({subset for subset, _ in places.values()}) > 1
    groups: dict[DomainPath, list[Path]] = {}
    for file, (subset, split) in places.items():
        domain = subset if has_subsets else ()
        groups.setdefault((*domain, split) if split else domain, []).append(file)
    return groups


def _split_of(file: Path) -> str | None:
    """Find the split in a name such as `test-00000-of-00002`, `test` or `test/0000`."""
    numbered = _NUMBERED_PART.match(file.stem)
    if in_name := _USUAL_SPLIT.search(file.stem):
        return (numbered or in_name)[1]
    found = _USUAL_SPLIT.fullmatch(file.parent.name) or numbered
    return found[1] if found else None


def _domains(files: Sequence[Path], column: str | None) -> list[tuple[Any, DomainPath]]:
    """Return each distinct value in the column of domains, with its domain's path."""
    if column is None:
        return [(None, ())]
    names = dict(enumerate(_declared_names(open_parquet(files[0]).schema_arrow, column) or ()))
    return [(value, (str(names.get(value, value)),)) for value in _distinct_values(files, column)]


def _label_values(
    values: list[Any], declared: Classes | None, numbering: Numbering, origin: str
) -> tuple[Classes | None, dict[Any, int]]:
    """Return the classes, and the label for each distinct value in the column of labels."""
    labels: dict[Any, int] = {None: NO_LABEL, NO_LABEL: NO_LABEL}
    if all(are_numbers([str(value)]) for value in values if value not in (None, "-1")):
        labels["-1"] = NO_LABEL
    values = [value for value in values if value not in labels]
    if values and not declared and all(isinstance(value, str) for value in values):
        classes, label_of_name = numbering.label_names(values)
        return classes, labels | label_of_name

    # pandas makes floats of whole numbers when some are missing.
    numbers = [int(value) for value in values if type(value) in (int, float) and value % 1 == 0]
    if declared:
        numbers = [number for number in numbers if 0 <= number < len(declared)]
    if invalid := sorted(set(values) - set(numbers), key=str):
        raise InputError(f"{origin} holds {first_few(invalid)}, which is not a class")
    if not declared:
        numbering = numbering.infer_first_label(numbers)
        labels |= {number: numbering.label(number, origin) for number in numbers}
        return numbering.classes, labels
    if numbering.fixes_order_of(declared) or numbering.order:
        if len(set(declared)) < len(declared):
            raise InputError(f"{origin} has two classes of one name, so it keeps its own numbers")
        classes, label_of_name = numbering.label_names(declared)
        return classes, labels | {number: label_of_name[declared[number]] for number in numbers}
    return declared, labels | {number: number for number in numbers}


def _distinct_values(files: Sequence[Path], column: str) -> list[Any]:
    if pa.types.is_nested(open_parquet(files[0]).schema_arrow.field(column).type):
        raise InputError(f"column {column!r} holds several values for a sample, and not one")
    parts = (open_parquet(file).read([column])[column].unique().to_pylist() for file in files)
    return list(dict.fromkeys(_nan_to_none(value) for part in parts for value in part))


def _rows(files: Sequence[Path], columns: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's origin, for messages, and its cells in these columns."""
    for file in files:
        batches = open_parquet(file).iter_batches(64, columns=sorted(columns))
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            yield f"{file}, row {number}", {name: _nan_to_none(cell) for name, cell in row.items()}


def _nan_to_none(value: Any) -> Any:
    return None if value != value else value  # Only NaN differs from itself.


def _require_bytes(image: object) -> bytes:
    if not isinstance(image, bytes):
        raise UnreadableImageError("the table holds no image bytes here")
    return image
