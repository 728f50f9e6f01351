"""The learners of one task, compared sample by sample."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.intervals import Design, Gain, Samples
from streamtta.results.metrics.series import Array
from streamtta.store.folder import Run, wrong_of

ALPHA = 0.05

Rival = TypeVar("Rival")


class Mean(NamedTuple):
    """Which error is compared. `column` is `domain`, `segment` or `label`.

    With a `value`, it is the error on those samples; without, the mean over the column's values.
    With neither, it is the mean over samples.
    """

    column: str | None = None
    value: str | int | None = None


class Comparison:
    """Runs of one task and seed met the same samples in the same order, so they pair up."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = groups
        self.wrong = {
            group: {run.record.seed: wrong_of(run) for run in group.runs} for group in groups
        }
        self.runs = runs = {run.record.seed: run for group in groups for run in group.runs}
        table = pa.concat_tables(_graded_samples(runs[seed]) for seed in sorted(runs))
        domains, images = (pc.unique(table[name]) for name in ("domain", "image"))
        self._domains: list[str] = domains.to_pylist()
        self._samples = Samples(
            table["seed"].to_numpy(),
            table["segment"].to_numpy(),
            pc.index_in(table["domain"], domains).to_numpy(),
            table["label"].to_numpy(),
            pc.index_in(table["image"], images).to_numpy(),
        )
        self._sizes = dict(zip(*np.unique(self._samples.seed, return_counts=True), strict=True))

    def shared_seeds(self, one: Group, other: Group) -> tuple[int, ...]:
        ours, theirs = self.wrong[one], self.wrong[other]
        return tuple(
            seed
            for seed in sorted(ours.keys() & theirs.keys())
            if len(ours[seed]) == len(theirs[seed]) == self._sizes.get(seed)
        )

    def samples_of(self, seeds: tuple[int, ...]) -> Samples:
        return self._samples.take(np.isin(self._samples.seed, seeds))

    def gains(self, mean: Mean) -> Callable[[Group, Group], Gain | None]:
        """Gives the gain of one learner over another, or None if one has no such sample."""
        design_for = cache(partial(self._design, mean))

        def mean_of(values: dict[int, Array]) -> Gain | None:
            seeds = tuple(
                seed for seed in sorted(values) if len(values[seed]) == self._sizes.get(seed)
            )
            if not (found := design_for(seeds)):
                return None
            design, rows = found
            return design.gain(np.concatenate([values[seed] for seed in seeds])[rows])

        def gain(one: Group, other: Group) -> Gain | None:
            ours, theirs = self.wrong[one], self.wrong[other]
            if seeds := self.shared_seeds(one, other):
                return mean_of({seed: theirs[seed].astype(np.int8) - ours[seed] for seed in seeds})
            our_error, their_error = mean_of(ours), mean_of(theirs)
            return their_error.less(our_error) if our_error and their_error else None

        return gain

    def leaders(self, mean: Mean, errors: dict[Group, float]) -> set[Group]:
        """The learner with the least error, and all that cannot be told from it."""
        best, gain = min(errors, key=errors.__getitem__), self.gains(mean)
        leads = {group: gain(best, group) for group in errors if group is not best}
        return {best, *not_beaten(leads)}

    def _design(self, mean: Mean, seeds: tuple[int, ...]) -> tuple[Design, Array] | None:
        samples = self.samples_of(seeds)
        rows, over = np.arange(len(samples.seed)), None
        if mean.column and mean.value is None:
            over = getattr(samples, mean.column)
        elif mean.column:
            code = self._domains.index(mean.value) if isinstance(mean.value, str) else mean.value
            rows = np.flatnonzero(getattr(samples, mean.column) == code)
        return (Design(samples.take(rows), over), rows) if len(rows) else None


def _graded_samples(run: Run) -> pa.Table:
    """Return the samples that have a label. A log's image goes by its path, and others by key."""
    rows = run.table("predictions", ["segment", "domain", "label", "key", "path"])
    rows = rows.filter(pc.is_valid(rows["label"]))
    image = pc.coalesce(*(rows[name] for name in ("path", "key") if name in rows.column_names))
    seeds = pa.repeat(pa.scalar(run.record.seed, pa.int64()), len(rows))
    rows = rows.select(["segment", "domain", "label"])
    return rows.append_column("image", image).append_column("seed", seeds)


def not_beaten(leads: dict[Rival, Gain | None]) -> list[Rival]:
    """Holm's procedure, given the lead of the best learner over each of the others."""
    standing = list(leads)
    while beaten := {
        rival
        for rival in standing
        if (lead := leads[rival]) and lead.value > lead.margin(ALPHA / len(standing))
    }:
        standing = [rival for rival in standing if rival not in beaten]
    return standing
