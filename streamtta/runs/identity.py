"""What a run's `run.json` says of it, by which a later run is told to be the same or not."""

import hashlib
import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from pydantic_core import to_jsonable_python

from streamtta.adapt.recipe import options_of
from streamtta.evaluate.experiment import Experiment
from streamtta.learners.registry import method_named, methods
from streamtta.migrate.records import SOURCE_DATA
from streamtta.models.architectures import is_registered
from streamtta.results.store.record import Hashes, Record, RunSettings, current_behaviour
from streamtta.runs import code
from streamtta.runs.job import Job
from streamtta.shards.urls import WITHOUT_SECRETS
from streamtta.stream.data import StreamData
from streamtta.stream.definition import Stream

_VERSIONED = ("streamtta", "torch", "numpy", "pillow", "scipy")


def record_for(job: Job, experiment: Experiment) -> Record:
    scenario, method = job.scenario, method_named(job.learner.method)
    source_data = experiment.source_data if job.learner.source_data else None
    settings = {
        "method": job.learner.method,
        "options": options_of(job.learner).model_dump(mode="json"),
        **job.rules.model_dump(mode="json"),
        **scenario.model_dump(
            mode="json", include={"probes", "precision", "compile", "save_model"}
        ),
        "source_data": scenario.source_data if source_data else None,
        "record": job.recorded,
        "model": experiment.model.identity,
        "stream": experiment.data.stream.portable(),
    }
    hashes = {
        "stream": experiment.data.digest,
        "weights": experiment.model.digest,
        "probes": experiment.probe_data and _digest(*(d.digest for d in experiment.probe_data)),
        "source_data": source_data and source_data.digest,
        "code": code.plugin_file(method),
    }
    defaults = {name: field.default for name, field in method.Options.model_fields.items()}
    record = Record(
        learner=job.label,
        seed=job.seed,
        place=job.place,
        sweep=job.swept,
        settings=RunSettings.model_validate(settings),
        hashes=Hashes.model_validate({key: digest for key, digest in hashes.items() if digest}),
        fingerprint=_digest(experiment.data.digest, str(job.seed)),
        class_names=experiment.class_names,
        versions={"python": platform.python_version(), **_versions(_VERSIONED)},
        defaults=to_jsonable_python(defaults, fallback=str),
        evidence=_evidence(method, experiment, source_data),
        behaviour=current_behaviour(*_versioned_parts(method, source_data is not None)),
        range_ends={
            domain: tuple(samples.range_ends)
            for domain, samples in experiment.data.packed.items()
            if samples.range_ends
        },
        tuning=job.learner.model_dump(mode="json")["tuned"],
        published=scenario.model_dump(mode="json")["published"],
        data=_without_secrets(experiment.data.stream),
    )
    return Record.model_validate_json(record.model_dump_json())  # as it will be read back


def _versioned_parts(method: type, uses_source_data: bool) -> list[str]:
    """Return the names of what decides a learner's results, apart from the engine.

    A plugin's results also depend on the built-in method that it most directly extends.
    """
    built_in = {kind: name for name, kind in methods().items() if code.is_ours(kind)}
    nearest = [built_in[kind] for kind in method.__mro__ if kind in built_in][:1]
    return [*nearest, SOURCE_DATA] if uses_source_data else nearest


def _evidence(
    method: type, experiment: Experiment, source_data: StreamData | None
) -> dict[str, str]:
    read = [("stream's", experiment.data), *(("probes'", data) for data in experiment.probe_data)]
    read += [("source's", source_data)] if source_data else []
    remote = {
        f"the {whose} remote data ({what})": mark
        for whose, data in read
        for what, mark in data.content_marks.items()
    }
    model, evidence = experiment.model, remote | code.of_learner(method) | code.of_built_in(method)
    evidence["the mapping of classes"] = experiment.class_map.digest
    if model.arch is None or is_registered(model.arch):
        libraries = _versions(("torch", "torchvision", "timm", "transformers"))
        evidence |= code.of_network(model.network, libraries)
    return evidence


def _without_secrets(stream: Stream) -> dict[str, Any]:
    """Run folders get shared, and a URL may hold a password or a signature."""
    definition = stream.model_dump(mode="json", exclude_unset=True, context=WITHOUT_SECRETS)
    return definition | {"root": str(stream.root)}


def _digest(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


@cache
def _versions(packages: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for name in packages:
        with suppress(PackageNotFoundError):  # a clone runs without being installed
            found[name] = version(name)
    return found
