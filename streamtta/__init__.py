"""A simulator of continual test-time adaptation. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamtta.engine.checking import check
    from streamtta.engine.many_runs import run
    from streamtta.engine.own_loop import StreamBatch, batches
    from streamtta.engine.slurm import Slurm
    from streamtta.errors import InputError, RunsFailedError
    from streamtta.learners.base import Batch, Learner, LearnerOptions, Target
    from streamtta.learners.contract import check_learner
    from streamtta.learners.registry import register_learner
    from streamtta.listing import catalog
    from streamtta.models.architectures import register_architecture
    from streamtta.models.classifier import Prediction
    from streamtta.packing.pack import pack
    from streamtta.results.curves import plot
    from streamtta.results.folder import Results, load_results
    from streamtta.results.reporting import report
    from streamtta.scenario.init import init
    from streamtta.training import train

# Imported on first use, since torch takes seconds and many commands do without it.
_HOMES = {
    "Batch": "learners.base",
    "InputError": "errors",
    "Learner": "learners.base",
    "LearnerOptions": "learners.base",
    "Prediction": "models.classifier",
    "Results": "results.folder",
    "RunsFailedError": "errors",
    "Slurm": "engine.slurm",
    "StreamBatch": "engine.own_loop",
    "Target": "learners.base",
    "batches": "engine.own_loop",
    "catalog": "listing",
    "check": "engine.checking",
    "check_learner": "learners.contract",
    "init": "scenario.init",
    "load_results": "results.folder",
    "pack": "packing.pack",
    "plot": "results.curves",
    "register_architecture": "models.architectures",
    "register_learner": "learners.registry",
    "report": "results.reporting",
    "run": "engine.many_runs",
    "train": "training",
}
__all__ = [
    "Batch", "InputError", "Learner", "LearnerOptions", "Prediction", "Results", "RunsFailedError",
    "Slurm", "StreamBatch", "Target", "batches", "catalog", "check", "check_learner", "init",
    "load_results", "pack", "plot", "register_architecture", "register_learner", "report", "run",
    "train",
]  # fmt: skip


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'streamtta' has no attribute {name!r}")
    return getattr(import_module(f"streamtta.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
