"""Short marks for all that keeps a run's figures from being plain online, source-free ones."""

import numpy as np
import pyarrow.compute as pc

from streamtta.results.metrics.series import Array
from streamtta.results.metrics.tuning import grades_tuning_samples
from streamtta.results.store.runs import Run

_SCORED = {"before": "scored before", "after": "scored after", "frozen": "frozen second pass"}
_FEW_SAMPLES = 0.05
_FEW_STEPS = 0.25


def marks_of(run: Run) -> list[str]:
    settings = run.record.settings
    epochs, budget = settings.epochs, settings.budget
    # Without its Fisher term, which needs source images, EATA is what its paper calls ETA.
    fisher = settings.source_data and settings.options.get("fisher_weight") != 0
    marks = {
        f"offline, {epochs} epoch{'s' * (epochs > 1)}": epochs,
        _SCORED[settings.score]: not epochs,
        f"batch {settings.batch_size}": settings.batch_size,
        f"learns every {settings.gather} samples": settings.gather,
        "batches cross segments": settings.full_batches,
        "reset at segments": settings.reset == "segment",
        f"reset every {settings.reset_every}": settings.reset_every,
        f"ran as {'EATA' if fisher else 'ETA'}": settings.method == "eata",
        "uses source data": settings.source_data,
        f"budget {budget:g}" if isinstance(budget, float) else "measured budget": budget,
        "guarded": settings.guard,
        settings.precision: settings.precision != "fp32",
        "tuned on graded samples": grades_tuning_samples(run),
        "hardly learnt": hardly_learnt(run),
        run.record.version_mark or "": run.record.version_mark,
    }
    return [
        *(mark for mark, applies in marks.items() if applies),
        *run.record.notes,
    ]


def hardly_learnt(run: Run) -> bool:
    """Tell whether a learner chose so few samples that its figures say little of its method.

    Neither share would do alone. Large batches teach much with few of their samples, and small
    batches often hold no sample that is chosen.
    """
    if len(shares := chosen_shares(run)):
        return bool(shares.mean() < _FEW_SAMPLES and np.mean(shares > 0) < _FEW_STEPS)
    # A budget withholds steps, and those are not the learner's choice.
    passes = 0 if run.record.settings.budget else run.record.cost.get("backward", 0)
    return 0 < passes < _FEW_SAMPLES


def chosen_shares(run: Run) -> Array:
    """Return the diagnostic `chosen_share` of each step that has it, or 0 for one undone."""
    steps = run.table("steps", ["step", "chosen_share", "recovered"])
    if "chosen_share" not in steps.column_names:
        return np.zeros(0)
    steps = steps.filter(pc.is_valid(steps["chosen_share"]))
    undone = steps["recovered"].to_numpy() > 0 if "recovered" in steps.column_names else False
    return np.where(undone, 0, steps["chosen_share"].to_numpy())
