"""Try the source model on a few hundred samples, to find the usual causes of a wrong error."""

import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from streamtta.adapt.recipe import Recipe
from streamtta.cache import cached_array
from streamtta.devices import choose_device
from streamtta.errors import InputError, some
from streamtta.evaluate.experiment import Experiment, ExperimentCache
from streamtta.results.metrics.series import Array
from streamtta.runs.job import Job
from streamtta.seeding import rng_for
from streamtta.store.tables import is_wrong
from streamtta.stream import plan
from streamtta.stream.plan import Pick, Segment
from streamtta.vision.preprocessing import NORMALIZATIONS

log = logging.getLogger(__name__)

SAMPLES = 320
SEGMENTS = 30
_CLASSES = 32
"""A sample holds at most so many classes, since a pattern needs several images of each."""
_RETRIED = 96
_MIN_SAMPLES = 4
"""A class needs so many samples in the half that tests a renumbering."""
_LEVEL = 1e-3
_OTHER_NORMALIZATIONS = {
    "imagenet": NORMALIZATIONS["imagenet"],
    "none": NORMALIZATIONS["none"],
    "{mean: [0.5, 0.5, 0.5], std: [0.5, 0.5, 0.5]}": ((0.5,) * 3, (0.5,) * 3),
    "{mean: [0, 0, 0], std: [0.003922, 0.003922, 0.003922]}": ((0.0,) * 3, (1 / 255,) * 3),
}


class Sample(NamedTuple):
    images: Array
    labels: Array
    domains: list[str]


def try_source(recipe: Recipe, experiment: Experiment) -> str:
    """Warn of what looks wrong, and return a line that gives the source's error."""
    segments = list(islice(plan.segments(experiment.data, recipe.seed), 1))
    streamed = _streamed(experiment, recipe.seed)
    stored = _stored(experiment, segments[0]) or streamed
    if (streamed.labels < 0).any() and not any(experiment.data.corruptions.values()):
        streamed = stored  # it is drawn from those that have a label, however few they are
    _warn_of_constant_images(stored)
    if not (streamed.labels >= 0).any():
        return f"not graded, since none of the {len(streamed.labels)} samples tried has a label"
    guesses, graded = _classify(recipe, streamed.images), (streamed.labels >= 0).sum()
    summary = f"{_error(streamed.labels, guesses):.1%} error on {graded} of its samples"
    if stored is not streamed:
        guesses = _classify(recipe, stored.images)
        if any(experiment.data.corruptions.values()):
            summary += f", and {_error(stored.labels, guesses):.1%} without the corruptions"
    if not (
        _look_permuted(stored.labels, guesses, experiment)
        or _warn_of_normalization(recipe, stored, guesses)
    ):
        _warn_of_chance(stored.labels, guesses)
    return summary


def refuse_permuted_labels(jobs: Iterable[Job], cache: ExperimentCache, device: str | None) -> None:
    """Stop before the runs if the source model contradicts an order of classes that was assumed."""
    tried: set[int] = set()
    for job in jobs:
        experiment = cache.open(job.scenario)
        is_remote = any(samples.is_remote for samples in experiment.data.packed.values())
        if experiment.class_map.is_assumed and not is_remote and id(experiment) not in tried:
            tried.add(id(experiment))
            labels, guesses = _trial(job.recipe(experiment, choose_device(device)), experiment)
            _look_permuted(labels, guesses, experiment)


def _trial(recipe: Recipe, experiment: Experiment) -> Array:
    """Return a row of labels and a row of the source's guesses. They are cached on disk."""

    def measure() -> Array:
        segment = next(plan.segments(experiment.data, 0))
        sample = _stored(experiment, segment) or _streamed(experiment, 0)
        if not (sample.labels >= 0).any():
            return np.zeros((2, 0), int)
        return np.stack([sample.labels, _classify(recipe, sample.images)])

    model = experiment.model.digest, experiment.model.identity
    with suppress(InputError):  # the run reports a bad sample, with more about where it is
        return cached_array(
            "trials", (model, experiment.data.digest, experiment.class_map.digest), measure
        )
    return np.zeros((2, 0), int)


def _look_permuted(labels: Array, guesses: Array, experiment: Experiment) -> bool:
    """Return whether the labels look permuted, and stop if their order was only assumed."""
    if not (moved := renumbering(labels, guesses)):
        return False
    names = experiment.class_names

    def named(output: int) -> str:
        return f"{output} ({names[output]})" if names else str(output)

    pairs = some([f"class {named(label)} for {named(to)}" for label, to in moved.items()], 4)
    if experiment.class_map.is_assumed:
        raise InputError(
            f"the labels look permuted: the source model takes {pairs}. Nothing says that the data "
            "have the model's order, so name the data's classes with `pack --classes` if they have "
            "no names, and list the model's outputs in order in its `class_names`. If the order "
            "is right, `class_names` confirms it"
        )
    log.warning(f"the source model takes {pairs}; check that the classes have the right names")
    return True


def renumbering(labels: Array, predictions: Array) -> dict[int, int]:
    """Return, for each label that the model reliably calls another class, that class.

    A model that is merely bad sends many labels to a few classes. So the matching is one to one,
    made on half of each label's samples, and must hold on the other half.
    """
    from scipy.optimize import linear_sum_assignment
    from scipy.stats import binomtest

    usable = (labels >= 0) & (predictions >= 0)
    order = labels[usable].argsort(kind="stable")
    given, rows = np.unique(labels[usable][order], return_inverse=True)
    called, columns = np.unique(predictions[usable][order], return_inverse=True)
    if len(given) * len(called) > 25_000_000:  # so many classes have too few samples each
        return {}
    halves = np.zeros((2, len(given), len(called)), np.int32)
    np.add.at(halves, (np.arange(len(rows)) % 2, rows, columns), 1)
    sizes = halves.sum(2, keepdims=True)
    fit, test = halves / sizes.clip(min=1)
    same = given[:, None] == called
    matched = zip(*linear_sum_assignment(fit + 0.1 * same, maximize=True), strict=True)
    moved = {
        int(given[row]): int(called[column])
        for row, column in matched
        if sizes[1, row, 0] >= _MIN_SAMPLES
        and test[row, column] >= 0.5
        and test[row, same[row]].sum() <= test[row, column] / 4
    }
    # One class that is taken for another is an ordinary confusion, and so are a few of many.
    chained = any(target in moved for target in moved.values())
    swapped = any(moved.get(target) == label for label, target in moved.items())
    shifted = len(moved) >= max(0.4 * len(given), 3 - chained)
    if not (swapped or shifted):
        return {}
    held_out = labels[usable][order][1::2], predictions[usable][order][1::2]
    pairs = [
        pair for pair in zip(*map(np.ndarray.tolist, held_out), strict=True) if pair[0] in moved
    ]
    wins = sum(moved[label] == guess for label, guess in pairs)
    losses = sum(label == guess for label, guess in pairs)
    return moved if binomtest(wins, wins + losses, alternative="greater").pvalue < _LEVEL else {}


def _streamed(experiment: Experiment, seed: int) -> Sample:
    """Load samples spread evenly over the first segments, or the first ones of remote shards."""
    data = experiment.data
    if any(samples.is_remote for samples in data.packed.values()):
        segment, rows = next(plan.steps(data, seed, SAMPLES))
        return _load(experiment, [(segment, segment.picks(rows))])
    segments = list(islice(plan.segments(data, seed), SEGMENTS))
    total = segments[-1].start + segments[-1].size
    positions = np.unique(np.linspace(0, total - 1, SAMPLES).astype(int))
    rows_of = [(each, positions - each.start) for each in segments]
    wanted = [(each, rows[(rows >= 0) & (rows < each.size)]) for each, rows in rows_of]
    return _load(experiment, [(each, each.picks(rows)) for each, rows in wanted if len(rows)])


def _stored(experiment: Experiment, segment: Segment) -> Sample | None:
    """Load images as the shards hold them, since a corruption is meant to raise the error.

    Return None where the streamed sample will do.
    """
    data, rng = experiment.data, rng_for("check")
    few_classes = (experiment.loader.classes or 0) <= _CLASSES
    remote = any(samples.is_remote for samples in data.packed.values())
    if remote:
        return None
    labelled = [name for name, samples in data.samples.items() if samples.labels.max() >= 0]
    complete = all(samples.labels.min() >= 0 for samples in data.packed.values())
    if not labelled or (few_classes and complete and not any(data.corruptions.values())):
        return None
    domains = list({id(data.samples[name]): name for name in labelled}.values())
    domains = domains[:: -(-len(domains) // SEGMENTS)]
    labels = np.unique(data.samples[domains[0]].labels)
    kept, picks = rng.permutation(labels[labels >= 0])[:_CLASSES], []
    for name in domains:
        numbers = np.isin(data.samples[name].labels, kept).nonzero()[0]
        chosen = rng.permutation(numbers)[: SAMPLES // len(domains)].tolist()
        picks += [Pick(0, name, number, []) for number in chosen]
    sample = _load(experiment, [(segment, picks)]) if picks else None
    return sample if sample and (sample.labels >= 0).any() else None


def _load(experiment: Experiment, orders: list[tuple[Segment, list[Pick]]]) -> Sample:
    loader = replace(experiment.loader, skip_unreadable=True)  # the run reports those
    parts = [loader.load(segment, picks) for segment, picks in orders]
    return Sample(
        np.concatenate([part.images for part in parts]),
        np.array([label for part in parts for label in part.labels], int),
        [pick.domain for part in parts for pick in part.picks],
    )


def _classify(recipe: Recipe, images: Array) -> Array:
    with recipe.seeded("check"), torch.no_grad():
        model = recipe.classifier(images.shape[1:3])
        batches = torch.from_numpy(images).permute(0, 3, 1, 2).split(32)
        guesses = [model(batch.to(recipe.device)).logits.argmax(1) for batch in batches]
    return torch.cat(guesses).cpu().numpy()


def _error(labels: Array, guesses: Array) -> float:
    rows = pa.table({"label": pa.array(labels, mask=labels < 0), "prediction": guesses})
    return float(np.mean(is_wrong(rows).drop_null().to_pylist() or [0]))


def _warn_of_constant_images(sample: Sample) -> None:
    pixels = sample.images.reshape(len(sample.images), -1, 3)
    ranges = (pixels.max(1) - pixels.min(1)).max(1, initial=0)
    flat = Counter(name for name, span in zip(sample.domains, ranges, strict=True) if span < 20)
    if names := [name for name, count in flat.items() if count > sample.domains.count(name) / 2]:
        log.warning(
            f"most images of {some(names)} are nearly constant: their pixels span under 20 of "
            "255 levels. Look at them with --draw, and check their range of values"
        )


def _warn_of_normalization(recipe: Recipe, sample: Sample, guesses: Array) -> bool:
    chosen = (sample.labels >= 0).nonzero()[0]
    chosen = chosen[:: -(-len(chosen) // _RETRIED)]
    usual, declared = _error(sample.labels[chosen], guesses[chosen]), recipe.model.preprocessing
    errors = {}
    for name, (mean, std) in _OTHER_NORMALIZATIONS.items() if usual > 0.15 else ():
        if not np.allclose([mean, std], [declared.mean, declared.std]):
            model = replace(recipe.model, preprocessing=replace(declared, mean=mean, std=std))
            retried = _classify(replace(recipe, model=model), sample.images[chosen])
            errors[name] = _error(sample.labels[chosen], retried)
    best = min(errors, key=errors.__getitem__, default=None)
    if best is None or len(chosen) < 20 or errors[best] > min(usual - 0.15, 0.7 * usual):
        return False
    log.warning(
        f"with `normalize: {best}` the source's error on {len(chosen)} samples is "
        f"{errors[best]:.0%} instead of {usual:.0%}; check how the model was trained"
    )
    return True


def _warn_of_chance(labels: Array, guesses: Array) -> None:
    """Chance is what these same guesses would score if they were shuffled."""
    labels, guesses = labels[labels >= 0], guesses[labels >= 0]
    chance, error = float((labels[:, None] != guesses).mean()), _error(labels, guesses)
    if len(labels) >= 20 and len(np.unique(labels)) > 1 and error > 0.93 * chance:
        log.warning(
            f"the source's error of {error:.0%} is near chance ({chance:.0%}). Unless the shift "
            "is that severe, check the checkpoint, `resize`, `normalize` and the order of classes"
        )
