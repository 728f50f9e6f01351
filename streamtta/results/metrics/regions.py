"""The samples that a learner called clean or noisy, early and late in each domain.

Tables are read a part at a time, so memory does not grow with the stream.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamtta.store.folder import Run

_PLACE = ["position", "step", "segment", "domain", "key", "label", "epoch"]
_OUTPUTS = ["pseudo_labels", "clean", "clean_probability"]


@dataclass(frozen=True)
class Window:
    """Consecutive samples of one domain, as the learner judged them when it learnt from them."""

    run: Run
    rows: pa.Table

    @property
    def epoch(self) -> int | None:
        return self.rows["epoch"][0].as_py() if "epoch" in self.rows.column_names else None

    @property
    def when(self) -> str:
        if self.epoch:
            return "epoch {}, steps {:,} to {:,}".format(self.epoch, *self.column("step")[[0, -1]])
        return "samples {:,} to {:,}".format(*self.column("position")[[0, -1]])

    @property
    def clean(self) -> NDArray[np.bool_]:
        return self.column("clean") > 0

    def column(self, name: str) -> NDArray[np.int64]:
        """A missing label is -1."""
        return self.rows[name].fill_null(-1).cast(pa.int64()).to_numpy()

    def features(self) -> NDArray[np.float32]:
        """Those that the samples were graded with; offline, after the window's epoch."""
        wanted = pc.field("position").isin(self.rows["position"].to_pylist())
        if self.epoch:
            wanted &= pc.field("epoch") == self.epoch
        parts = self.run.parts(
            "probes" if self.epoch else "predictions", ["position", "epoch", "features"]
        )
        found = pa.concat_tables(part.filter(wanted) for part in parts)
        order = pc.index_in(self.rows["position"], found["position"].combine_chunks())
        return np.stack(found["features"].take(order).to_numpy())


def windows_of(run: Run, size: int) -> dict[str, tuple[Window, Window]]:
    """By domain, its first and its last `size` samples, or its two halves if it has too few."""
    first: dict[str, pa.Table] = {}
    last: dict[str, pa.Table] = {}
    for part in _judged(run):
        for domain in pc.unique(part["domain"]).to_pylist():
            own = part.filter(pc.field("domain") == domain)
            head, tail = (
                pa.concat_tables([kept.get(domain, own[:0]), own]) for kept in (first, last)
            )
            # The head is two windows long, which tells whether early and late would overlap.
            first[domain], last[domain] = head[: 2 * size], tail[-size:].combine_chunks()
    windows = {}
    for domain, head in first.items():
        if count := min(size, len(head) // 2):
            early, late = _in_epoch_of(head[:count], 0), _in_epoch_of(last[domain][-count:], -1)
            windows[domain] = Window(run, early), Window(run, late)
    return windows


def _judged(run: Run) -> Iterator[pa.Table]:
    """Without the steps of a warm-up, which call every sample clean."""
    warmup = [
        step
        for part in run.parts("steps", ["step", "voting"])
        if "voting" in part.column_names
        for step in part.filter(pc.field("voting") == 0)["step"].to_pylist()
    ]
    in_warmup = pc.field("step").isin(pa.array(warmup, pa.int64()))
    table = "learned" if run.record.settings.score == "frozen" else "predictions"
    for part in run.parts(table, _PLACE + _OUTPUTS):
        if "clean" in part.column_names:
            yield part.filter(pc.field("clean").is_valid() & ~in_warmup)


def _in_epoch_of(rows: pa.Table, row: int) -> pa.Table:
    if "epoch" not in rows.column_names or not rows["epoch"][row].is_valid:
        return rows
    return rows.filter(pc.field("epoch") == rows["epoch"][row])
