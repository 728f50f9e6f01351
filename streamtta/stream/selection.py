"""The rows of a log that a domain selects, by their columns and their time."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamtta.errors import InputError, under, unknown
from streamtta.shards.columns import KEY, column_named
from streamtta.stream.definition import Domain
from streamtta.times import in_zone


def select(table: pa.Table | None, domain: Domain) -> NDArray[np.int64]:
    kept = []
    for name, values in (domain.where or {}).items():
        with under("where", name):
            kept.append(_holds(text_column(table, name), name, values))
    for key, compare in ("since", pc.greater_equal), ("before", pc.less):
        if bound := getattr(domain, key):
            with under(key):
                times = _times(table)
                kept.append(compare(times, _in_zone_of(times, bound)).fill_null(False))
    numbers = np.logical_and.reduce([mask.to_numpy() for mask in kept]).nonzero()[0]
    if not len(numbers):
        span = ""
        if domain.since or domain.before:
            first, last = pc.min_max(_times(table)).as_py().values()
            span = f"; its times go from {first} to {last}"
        raise InputError(f"this selects no row of the log{span}")
    return numbers


def text_column(table: pa.Table | None, name: str) -> pa.ChunkedArray:
    if table is None:
        raise InputError("these shards have no columns; pack them from a log")
    names = [column for column in table.column_names if column not in (KEY, "time")]
    if found := column_named(name, names):
        return table[found]
    if name.casefold() == "time":
        raise InputError("select times with `since` and `before`")
    raise InputError(unknown("column", name, names))


def _holds(column: pa.ChunkedArray, name: str, values: tuple[str, ...]) -> pa.ChunkedArray:
    cells = column.fill_null("")
    present = cells.unique().to_pylist()
    if absent := sorted(set(values) - set(present)):
        raise InputError(unknown(name, absent[0], present))
    wanted = {value.casefold(): value for value in values}
    if twins := [cell for cell in present if cell.casefold() in wanted and cell not in values]:
        raise InputError(
            f"the log has both {wanted[twins[0].casefold()]!r} and {twins[0]!r}; list both if they "
            "are one, or else give them different names in the log"
        )
    return pc.is_in(cells, pa.array(values))


def _times(table: pa.Table | None) -> pa.ChunkedArray:
    if table is None or "time" not in table.column_names:
        raise InputError("these shards have no times; pack them from a log with a column `time`")
    # A row without a time goes with the row above it, or with the first that has one.
    times = pc.fill_null_backward(pc.fill_null_forward(table["time"]))
    return pc.if_else(table[KEY].is_valid(), times, table["time"])


def _in_zone_of(times: pa.ChunkedArray, bound: datetime) -> pa.Scalar:
    """A bound that names no zone is in the log's."""
    if bound.tzinfo and not times.type.tz:
        raise InputError("the log's times have no zone; write this as 2024-03-01 14:30:00")
    if times.type.tz and not bound.tzinfo:
        bound = in_zone(bound, pa.scalar(0, times.type).as_py().tzinfo)
    return pa.scalar(bound, times.type)
