"""This module decides what becomes of the runs that an output folder already holds.

A run that must be redone is only marked here. Its tables are deleted when its job starts.
"""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

from streamtta.errors import InputError, describe_unknown, first_few
from streamtta.launch.preflight import PlannedRun
from streamtta.runs.claim import REDO_REASON, locked
from streamtta.store.folder import Run, read_run
from streamtta.store.record import Record, differences

log = logging.getLogger(__name__)


def check_stored_runs(
    planned: list[PlannedRun], out: Path, overwrite: bool, redo: Collection[str]
) -> None:
    """Refuse stored runs that differ from the plan, or with `overwrite` mark them outdated."""
    plans = {plan.job.folder: plan for plan in planned}
    redone = {plan.job.folder for plan in _runs_of_learners(planned, redo)}
    updates: dict[Path, tuple[Run | None, dict[str, Any]]] = {}
    conflicts: dict[str, None] = {}
    for folder in sorted(path.parent for path in out.absolute().glob("*/seed-*/run.json")):
        run, plan = _read(folder, may_be_damaged=folder in redone), plans.get(folder)
        if run is None or folder in redone:
            updates[folder] = run, {"outdated": REDO_REASON}
        elif run.record.outdated == REDO_REASON:
            continue
        elif changes := _differences_from_plan(run, planned):
            if plan or not run.record.outdated:
                conflicts[f"\n  {run.record.learner}: {first_few(changes)}"] = None
                updates[folder] = run, {"outdated": first_few(changes, 2)}
        elif plan:
            updates[folder] = run, _fields_to_refresh(plan.record)
    if conflicts and not overwrite:
        raise InputError(
            f"{out} holds runs that differ from the scenario, or are damaged:{''.join(conflicts)}\n"
            "Choose another --out, or redo them with --overwrite"
        )
    for folder, (run, update) in updates.items():
        _update_record(folder, run, update)
    _warn_of_other_versions(
        [run.record.model_copy(update=to) for run, to in updates.values() if run and run.finished]
    )


def mark_for_redoing(run: Run) -> None:
    _update_record(run.folder, run, {"outdated": REDO_REASON})


def _runs_of_learners(planned: list[PlannedRun], names: Collection[str]) -> list[PlannedRun]:
    """Return the runs of the named learners. A learner's name covers all its points in a sweep."""
    known = [name for plan in planned for name in (plan.job.label, plan.job.learner.label)]
    for name in names:
        if name not in known:
            raise InputError(f"--redo: {describe_unknown('learner', name, dict.fromkeys(known))}")
    return [plan for plan in planned if {plan.job.label, plan.job.learner.label} & set(names)]


def _read(folder: Path, may_be_damaged: bool) -> Run | None:
    try:
        return read_run(folder)
    except InputError:
        if may_be_damaged:
            return None
        raise


def _differences_from_plan(run: Run, planned: list[PlannedRun]) -> list[str]:
    """Compare a stored run with its learner's planned run, or else with the closest planned run."""
    if run.damage and any(plan.job.folder == run.folder for plan in planned):
        return [run.damage]
    for plan in planned:
        if plan.record.learner == run.record.learner:
            return differences(run.record, plan.record)
    # The scenario no longer has this run. The run may stay if its stream and model match a planned
    # run's, apart from what the stored run's sweep varied.
    swept = {key.partition(".")[0] for key in run.record.sweep}
    same = {"stream", "model"} - swept if "case" not in swept else set()
    return min((differences(run.record, plan.record, same) for plan in planned), key=len)


def _fields_to_refresh(new: Record) -> dict[str, Any]:
    """Return the fields to update in the record of a stored run that is kept."""
    return {"outdated": None, "tuning": new.tuning, "published": new.published}


def _update_record(folder: Path, run: Run | None, update: dict[str, Any]) -> None:
    """Update a stored record, or delete it if it is unreadable."""
    if run and run.record.model_copy(update=update) == run.record:
        return
    with locked(folder):
        if run and (current := read_run(folder)):
            current.record.model_copy(update=update).write(folder)
        else:
            (folder / "run.json").unlink()


def _warn_of_other_versions(records: list[Record]) -> None:
    marked = [each.learner for each in records if each.version_mark and not each.outdated]
    if learners := first_few(list(dict.fromkeys(marked))):
        log.warning(
            f"Another version of streamtta made the stored runs of {learners}. They are kept, "
            "marked, and never pooled with new runs; --redo LEARNER replaces them"
        )
