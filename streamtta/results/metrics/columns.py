"""The samples of a run, grouped by a column of its predictions."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from natsort import natsorted

from streamtta.errors import InputError, unknown
from streamtta.results.metrics.series import Array
from streamtta.store.folder import Run
from streamtta.store.tables import PREDICTIONS

CLASS = "label"
"""The column whose groups are the classes."""

_MAX_VALUES = 2000
_PERIODS = {"hour": "%H:00", "day": "%Y-%m-%d", "weekday": "%u %a", "month": "%Y-%m"}
_NO_GROUPS = (*(name for name in PREDICTIONS.names if name not in ("domain", "segment")), "unknown")


def find_column(run: Run, name: str) -> str:
    """The column that `--by` means, in any case. A log's own comes before one of ours."""
    schema = next(run.parts("predictions")).schema
    names = [
        field.name
        for field in schema
        if field.name not in _NO_GROUPS
        and (pa.types.is_string(field.type) or pa.types.is_integer(field.type))
    ]
    names += [*(_PERIODS if "time" in schema.names else ()), CLASS]
    spellings = {"class": CLASS} | {each.casefold(): each for each in reversed(names)}
    wanted = name.strip().casefold()
    if found := spellings.get(f"log.{wanted}", spellings.get(wanted)):
        if found != CLASS and (count := len(pc.unique(column_of(run, found)))) > _MAX_VALUES:
            raise InputError(
                f"--by: {name!r} has {count:,} values, and {_MAX_VALUES:,} is the most"
            )
        return found
    if wanted == "time" and wanted in schema.names:
        raise InputError(f"--by: times are grouped by {', '.join(_PERIODS)}; name one of these")
    raise InputError(f"--by: {unknown('column', name, dict.fromkeys(names))}")


def column_of(run: Run, name: str) -> pa.ChunkedArray:
    """As text, for every sample. A column of the log comes before a period of that name."""
    rows = run.table("predictions", [name, *["time"] * (name in _PERIODS)])
    if name in rows.column_names:
        values = rows[name].cast(pa.string())
    else:
        values = pc.strftime(rows["time"], _PERIODS[name])
    return pc.if_else(pc.equal(values.fill_null(""), ""), "(empty)", values)


def split(values: Sequence[pa.ChunkedArray]) -> dict[str, Array]:
    """The rows that have each value, with the arrays laid end to end."""
    whole = pa.chunked_array([chunk for each in values for chunk in each.chunks], pa.string())
    names = pa.array(natsorted(pc.unique(whole).to_pylist()), pa.string())
    codes = pc.index_in(whole, names).to_numpy()
    rows = np.split(codes.argsort(kind="stable"), np.bincount(codes).cumsum()[:-1])
    return dict(zip(names.to_pylist(), rows, strict=False))
