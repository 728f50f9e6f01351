"""A simulator of continual test-time adaptation. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from streamtta.adapt.adapter import Adapter
    from streamtta.adapt.answer import Answer
    from streamtta.errors import InputError, RunsFailedError
    from streamtta.evaluate.batches import StreamBatch, batches
    from streamtta.launch.check import check
    from streamtta.launch.run import run
    from streamtta.launch.slurm import Slurm
    from streamtta.learners.base import Batch, Learner, LearnerOptions, Target
    from streamtta.learners.contract import check_learner
    from streamtta.learners.registry import register_learner
    from streamtta.listing import catalog
    from streamtta.models.architectures import register_architecture
    from streamtta.models.classifier import Prediction
    from streamtta.packing.pack import pack
    from streamtta.results.asking.ask import ask
    from streamtta.results.plots.plotting import plot
    from streamtta.results.report.reporting import report
    from streamtta.scenario.init import init
    from streamtta.store.folder import Results, load_results
    from streamtta.studies.stress.stressing import stress
    from streamtta.studies.tuning import tune
    from streamtta.training import train

# Imported on first use, since torch takes seconds and many commands do without it.
_HOMES = {
    "Adapter": "adapt.adapter",
    "Answer": "adapt.answer",
    "Batch": "learners.base",
    "InputError": "errors",
    "Learner": "learners.base",
    "LearnerOptions": "learners.base",
    "Prediction": "models.classifier",
    "Results": "store.folder",
    "RunsFailedError": "errors",
    "Slurm": "launch.slurm",
    "StreamBatch": "evaluate.batches",
    "Target": "learners.base",
    "ask": "results.asking.ask",
    "batches": "evaluate.batches",
    "catalog": "listing",
    "check": "launch.check",
    "check_learner": "learners.contract",
    "init": "scenario.init",
    "load_results": "store.folder",
    "pack": "packing.pack",
    "plot": "results.plots.plotting",
    "register_architecture": "models.architectures",
    "register_learner": "learners.registry",
    "report": "results.report.reporting",
    "run": "launch.run",
    "stress": "studies.stress.stressing",
    "train": "training",
    "tune": "studies.tuning",
}
__all__ = [
    "Adapter",
    "Answer",
    "Batch",
    "InputError",
    "Learner",
    "LearnerOptions",
    "Prediction",
    "Results",
    "RunsFailedError",
    "Slurm",
    "StreamBatch",
    "Target",
    "ask",
    "batches",
    "catalog",
    "check",
    "check_learner",
    "init",
    "learners",
    "load_results",
    "pack",
    "plot",
    "register_architecture",
    "register_learner",
    "report",
    "run",
    "stress",
    "train",
    "tune",
]  # fmt: skip


def __getattr__(name: str) -> object:
    if name == "learners":
        return import_module("streamtta.learners")
    if name not in _HOMES:
        raise AttributeError(f"module 'streamtta' has no attribute {name!r}")
    return getattr(import_module(f"streamtta.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
