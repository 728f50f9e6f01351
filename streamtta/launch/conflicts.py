"""What becomes of the runs that an output folder holds already. Nothing is deleted here."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from streamtta.errors import InputError, some, unknown
from streamtta.launch.preflight import Planned
from streamtta.runs.claim import REDO, locked
from streamtta.store.folder import Run, read_run
from streamtta.store.record import Record, differences

log = logging.getLogger(__name__)


def settle_conflicts(
    planned: list[Planned], out: Path, overwrite: bool, redo: Collection[str]
) -> None:
    """Refuse the runs that were made otherwise, or with `overwrite` mark them as outdated."""
    plans = {plan.job.folder: plan for plan in planned}
    redone = {plan.job.folder for plan in _named(planned, redo)}
    marks: dict[Path, tuple[Run | None, dict[str, Any]]] = {}
    conflicts: dict[str, None] = {}
    for folder in sorted(path.parent for path in out.absolute().glob("*/seed-*/run.json")):
        run, plan = _read(folder, damage_is_fine=folder in redone), plans.get(folder)
        if run is None or folder in redone:
            marks[folder] = run, {"outdated": REDO}
        elif run.record.outdated == REDO:
            continue
        elif changes := [run.damage] if plan and run.damage else _changes(run, planned):
            if plan or not run.record.outdated:
                conflicts[f"\n  {run.record.learner}: {some(changes)}"] = None
                marks[folder] = run, {"outdated": some(changes, 2)}
        elif plan:
            marks[folder] = run, _refreshed(plan.record)
    if conflicts and not overwrite:
        raise InputError(
            f"{out} holds runs that were made otherwise, or are damaged:{''.join(conflicts)}\n"
            "Choose another --out, or redo them with --overwrite"
        )
    for folder, (run, update) in marks.items():
        _mark(folder, run, update)
    _warn_of_other_versions(
        [run.record.model_copy(update=to) for run, to in marks.values() if run and run.finished]
    )


def mark_for_redoing(run: Run) -> None:
    _mark(run.folder, run, {"outdated": REDO})


def _named(planned: list[Planned], names: Collection[str]) -> list[Planned]:
    """A learner's own name stands for all its points in a sweep."""
    known = [name for plan in planned for name in (plan.job.label, plan.job.learner.label)]
    for name in names:
        if name not in known:
            raise InputError(f"--redo: {unknown('learner', name, dict.fromkeys(known))}")
    return [plan for plan in planned if {plan.job.label, plan.job.learner.label} & set(names)]


def _read(folder: Path, damage_is_fine: bool) -> Run | None:
    try:
        return read_run(folder)
    except InputError:
        if damage_is_fine:
            return None
        raise


def _changes(run: Run, planned: list[Planned]) -> list[str]:
    for plan in planned:
        if plan.record.learner == run.record.learner:
            return differences(run.record, plan.record)
    # A point that the sweep no longer has says what sets it apart, so that part may differ.
    swept = {key.partition(".")[0] for key in run.record.sweep}
    same = {"stream", "model"} - swept if "case" not in swept else set()
    return min((differences(run.record, plan.record, same) for plan in planned), key=len)


def _refreshed(new: Record) -> dict[str, Any]:
    """Return the fields to update in the record of a stored run that is kept."""
    return {"outdated": None, "tuning": new.tuning, "published": new.published}


def _mark(folder: Path, run: Run | None, update: dict[str, Any]) -> None:
    if run and run.record.model_copy(update=update) == run.record:
        return
    with locked(folder):
        if run and (current := read_run(folder)):
            current.record.model_copy(update=update).write(folder)
        else:
            (folder / "run.json").unlink()


def _warn_of_other_versions(records: list[Record]) -> None:
    marked = [each.learner for each in records if each.version_mark and not each.outdated]
    if learners := some(list(dict.fromkeys(marked))):
        log.warning(
            f"Another version of streamtta made the stored runs of {learners}. They are kept, "
            "marked, and never pooled with new runs; --redo LEARNER replaces them"
        )
