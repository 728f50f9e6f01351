"""Short marks for all that keeps a run's figures from being plain online, source-free ones."""

from streamtta.results.metrics.tuning import grades_tuning_samples
from streamtta.results.store.runs import Run

_SCORED = {"before": "scored before", "after": "scored after", "frozen": "frozen second pass"}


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
    }
    return [
        *(mark for mark, applies in marks.items() if applies),
        *run.record.notes,
    ]
