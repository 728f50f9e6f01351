"""Streams on which a learner's batch statistics are known to fail."""

import logging
from itertools import islice

import numpy as np
import torch

from streamtta.adapt.statistics import measure_statistics
from streamtta.errors import some
from streamtta.evaluate.experiment import Experiment, ExperimentCache
from streamtta.launch.sanity import SEGMENTS
from streamtta.runs.job import Job
from streamtta.stream import plan
from streamtta.stream.data import StreamData

log = logging.getLogger(__name__)

_SMALL_BATCH = 8


def warn_of_batch_statistics(jobs: list[Job], cache: ExperimentCache) -> None:
    small, in_runs = list[str](), list[str]()
    for job in jobs:
        experiment, size = cache.open(job.scenario), job.rules.gather or job.rules.batch_size
        is_small = size < _SMALL_BATCH
        is_exposed = is_small or _classes_come_in_runs(experiment.data, job.seed, size)
        if is_exposed and _uses_batch_statistics(job, experiment):
            (small if is_small else in_runs).append(job.label)
    if in_runs:
        log.warning(
            f"classes come in runs on this stream, and {some(in_runs)} will normalise each batch "
            "by its own statistics. Expect a high error, often far above the source's"
        )
    if small:
        log.warning(
            f"{some(small)} will normalise batches of under {_SMALL_BATCH} by their own "
            "statistics. Expect a high error, unless you set `gather: 64`"
        )


def _classes_come_in_runs(data: StreamData, seed: int, batch_size: int) -> bool:
    """Whether some segment's batches hold far fewer classes than they would if shuffled."""
    if any(samples.is_remote for samples in data.packed.values()):
        return False
    rng = np.random.default_rng(0)
    for segment in islice(plan.segments(data, seed), SEGMENTS):
        if count := min(segment.size // batch_size, 50):
            starts = np.linspace(0, segment.size - batch_size, count).astype(int)
            picks = segment.picks((starts[:, None] + np.arange(batch_size)).ravel())
            labels = np.array([data.samples[pick.domain].labels[pick.number] for pick in picks])
            labels = np.where(labels < 0, -1 - np.arange(len(labels)), labels)  # none is no class
            found, shuffled = (
                sum(len(set(batch)) for batch in order.reshape(count, -1).tolist())
                for order in (labels, rng.permutation(labels))
            )
            if found < 0.7 * shuffled:
                return True
    return False


def _uses_batch_statistics(job: Job, experiment: Experiment) -> bool:
    recipe, size = job.recipe(experiment, torch.device("cpu")), experiment.loader.size
    with recipe.seeded("check"):
        learner = recipe.build_learner(recipe.classifier(size))
        images = torch.randint(256, (2, 3, *size), dtype=torch.uint8)
        return bool(measure_statistics(learner, [images]))
