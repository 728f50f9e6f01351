"""This module removes from a learner's source data the images that the learner is graded on.

An image counts as graded if the stream or a probe plays a file with the same bytes. Its key may
differ, and streamtta may corrupt it. A copy that was altered before packing is not recognised.
"""

import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from streamtta.errors import InputError
from streamtta.evaluate.experiment import Experiment
from streamtta.evaluate.schedule import probe_seed
from streamtta.shards.samples import Samples
from streamtta.stream import plan
from streamtta.stream.data import StreamData

_ROWS_AT_ONCE = 4096
_NO_MATCH = -1


def without_graded_source_images(experiment: Experiment, seed: int) -> Experiment:
    """Return the experiment with only the source images that this seed's run never grades."""
    if (source := experiment.source_data) is None:
        return experiment
    ((name, samples),) = source.samples.items()
    graded = [
        (experiment.data, seed),
        *((data, probe_seed(seed)) for data in experiment.probe_data),
    ]
    is_graded = np.logical_or.reduce([_is_played(samples, *each) for each in graded])
    if not is_graded.any():
        return experiment
    remaining, wanted = np.flatnonzero(~is_graded), source.stream.sequence[0].samples
    if len(remaining) < (wanted or 1):
        raise InputError(
            f"{is_graded.sum():,} of the {len(samples):,} images of {name!r} are graded in the "
            "stream or its probes, so a learner may not study them beforehand. "
            + (f"That leaves too few for `samples: {wanted}`. " if len(remaining) else "")
            + "Name a domain of other images, or grade fewer of these"
        )
    return replace(experiment, source_data=source.only(remaining))


def _is_played(source: Samples, data: StreamData, seed: int) -> NDArray[np.bool_]:
    """Return, for each source image, whether the stream plays it."""
    # A remote domain is compared only if it shares a shard with the source, since comparing it
    # downloads all of it.
    domains = [
        samples
        for samples in data.samples_by_owner.values()
        if not samples.is_remote or not set(samples.locations).isdisjoint(source.locations)
    ]
    checksums = {samples: _image_checksums(samples, [source]) for samples in domains}
    own = _image_checksums(source, domains)
    unplayed = {int(each) for theirs in checksums.values() for each in np.intersect1d(own, theirs)}
    unplayed.discard(_NO_MATCH)
    shared = set(unplayed)
    for samples, number in _played(data, seed) if shared else ():
        if samples in checksums:
            unplayed.discard(int(checksums[samples][number]))
        if not unplayed:
            break
    return np.isin(own, list(shared - unplayed))


def _played(data: StreamData, seed: int) -> Iterator[tuple[Samples, int]]:
    """Yield the domain and the number of each sample that the stream plays."""
    for segment, rows in plan.steps(data, seed, _ROWS_AT_ONCE):
        for pick in segment.picks(rows):
            yield data.samples[pick.domain], pick.number


def _image_checksums(samples: Samples, others: list[Samples]) -> NDArray[np.int64]:
    """Return a checksum of each image's bytes, or `_NO_MATCH` if no other image has its size.

    The index holds a CRC of the key followed by the image. A CRC is linear, so the key is removed
    without reading the image, by an XOR with the CRC of the key followed by an image of zeros.
    """
    sizes = samples.checksums >> 32
    has_match = np.isin(
        sizes, [size for each in others for size in np.unique(each.checksums >> 32)]
    )
    checksums = np.full(len(sizes), _NO_MATCH)
    for number in np.flatnonzero(has_match):
        share_of_key = zlib.crc32(bytes(samples.keys[number]) + bytes(int(sizes[number])))
        checksums[number] = samples.checksums[number] ^ share_of_key
    return checksums
