"""This module trains a source model, as the CNG-SFDA paper does."""

import logging
import operator
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from streamtta import bundled, devices
from streamtta.errors import InputError, unknown
from streamtta.evaluate.loading import load_tasks
from streamtta.evaluate.schedule import Task
from streamtta.files import PathLike, check_output
from streamtta.learners.parts.optimizer import OptimizerOptions, make_optimizer, optimizer_step
from streamtta.models import architectures
from streamtta.models.checkpoints import is_checkpoint, write_checkpoint
from streamtta.models.classifier import BatchNorm, Classifier
from streamtta.models.dry_run import try_out, working_dtype
from streamtta.models.networks import BOTTLENECK_WIDTH, BottleneckNet, head_names, replace_head
from streamtta.models.source import SourceModel
from streamtta.plugins import load_plugins
from streamtta.seeding import derive_seed, rng_for
from streamtta.shards.urls import Location
from streamtta.stream import plan
from streamtta.stream.arrangement import Numbers
from streamtta.stream.data import StreamData
from streamtta.stream.definition import Domain, Entry, Stream
from streamtta.stream.loader import Loader, image_size
from streamtta.vision.preprocessing import Preprocessing, pair
from streamtta.vision.views import Size, Views

log = logging.getLogger(__name__)

_HEADS = ("bottleneck", "plain")
HELD_OUT = 0.1
LABEL_SMOOTHING = 0.1


def train(
    shards: PathLike | Sequence[PathLike],
    arch: str,
    out: PathLike,
    *,
    pretrained: bool = False,
    epochs: int = 6,
    resize: int | None = None,
    crop: int | None = None,
    lr: float | None = None,
    batch_size: int = 64,
    flip: bool = True,
    seed: int = 0,
    device: str | None = None,
    plugins: Sequence[PathLike] = (),
    head: Literal["bottleneck", "plain"] | None = None,
) -> float:
    """Train a source model, write its checkpoint, and return its error on a held-out tenth.

    Args:
        shards: A packed domain, or several to pool.
        arch: The architecture, named as in a scenario's `model`.
        out: The checkpoint to write. It gets the weights of the last epoch.
        pretrained: Start from the published weights.
        epochs: Passes over the data.
        resize: The side of the square to resize to.
        crop: The side of the crop that the model sees.
        lr: The first rate, which falls along a cosine. By default 0.002 for pretrained weights,
            with ten times that on the new head, and 0.05 from scratch.
        batch_size: Images in a step.
        flip: Whether images may be mirrored.
        seed: Decides the weights, the order and the held-out images.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. By default a CUDA GPU if there is one.
        plugins: Python files that register architectures.
        head: `bottleneck` adds 256 units and BatchNorm before a weight-normalised classifier, as
            source-free methods do. `plain` keeps the architecture's own head. By default, only an
            architecture that has BatchNorm already gets the bottleneck, so a ViT gets none.

    >>> shard = "bundled:fashion-mnist/shard-000000.tar"
    >>> streamtta.train(shard, "small-cnn", "model.pt", epochs=1, resize=12) < 0.8
    True
    """
    given = [shards] if isinstance(shards, str | os.PathLike) else shards
    check_output(out, is_checkpoint, [*given, *plugins])
    if head is not None and head not in _HEADS:
        raise InputError(unknown("head", head, _HEADS))
    if min(epochs, batch_size) < 1:
        raise InputError("`epochs` and `batch_size` must be at least 1")
    seed = operator.index(seed)  # a NumPy integer would derive other seeds
    load_plugins(plugins)
    where = devices.choose_device(device)
    domains = {"source": Domain(shards=tuple(map(_located, given)))}
    data = StreamData(Stream(domains=domains, sequence=(Entry(domain="source"),), order="shuffled"))
    labels = data.samples["source"].labels
    if len(labels) < 2:
        raise InputError("training needs at least two samples, one of them to hold out")
    if labels.min() < 0:
        raise InputError(f"training needs labels, and {(labels < 0).sum():,} samples have none")
    classes = len(data.class_names or ()) or int(labels.max()) + 1

    if head is None and not pretrained:  # it decides how many outputs to build the network with
        with devices.seeded(torch.device("cpu"), 0):
            head = _usual_head(architectures.untrained(arch, classes)[0])
    with devices.seeded(where, derive_seed(seed, "weights")):
        if pretrained:
            network, published = architectures.published(arch, needs_head=False)
            if reason := published.unknown.get("normalize"):
                raise InputError(f"{reason}, so the pretrained weights' input is not known")
            sizing = published.preprocessing
        else:
            outputs = classes if head == "plain" else BOTTLENECK_WIDTH
            network, published = architectures.untrained(arch, outputs)
            sizing = architectures.colours_only(published.preprocessing)
        head = head or _usual_head(network)
        sizing = _squashing(sizing, resize, crop)
        loader = Loader(sizing, image_size(data, sizing))
        arguments = architectures.unstored_arguments(network)
        if pretrained or head == "bottleneck":
            network = _with_new_head(network, head, classes, pair(sizing.crop) or loader.size)
        model = Classifier(network, sizing, loader.size).to(where)
        options = OptimizerOptions(
            lr=lr or (2e-3 if pretrained else 0.05),
            head_lr_factor=10 if pretrained else 1,
            weight_decay=1e-4,
        )
        batches = _Batches(data, loader, seed, batch_size, where)
        error = _fit(model, options, Views(model.size, flip), batches, epochs)
    # Where no label is 0, naming the outputs after the labels shows that they still count from 0.
    names = data.class_names or (tuple(map(str, range(classes))) if labels.min() > 0 else None)
    trained = SourceModel(model.network, sizing, arch, names, arguments=arguments)
    write_checkpoint(Path(out), trained.checkpoint(model.network))
    return error


def _located(shards: PathLike) -> Location:
    name = os.fspath(shards).removeprefix(bundled.DATA_PREFIX)
    return Location(name if name == os.fspath(shards) else str(bundled.DATA / name))


def _squashing(declared: Preprocessing, resize: int | None, crop: int | None) -> Preprocessing:
    """Resize whole images to a square, as the paper does."""
    return replace(
        declared,
        resize=resize or declared.resize,
        crop=crop or (None if resize else declared.crop),
        keep_aspect=False,
        truncate_crop=False,
        interpolation="bilinear",
    )


def _usual_head(network: nn.Module) -> Literal["bottleneck", "plain"]:
    """Keep BatchNorm out of a network that has none, since `bn` and `tent` would adapt only it."""
    has_batch_norm = any(isinstance(module, BatchNorm) for module in network.modules())
    return "bottleneck" if has_batch_norm else "plain"


def _with_new_head(network: nn.Module, head: str, classes: int, size: Size) -> nn.Module:
    heads = head_names(try_out(network.to(working_dtype()).eval(), size)[0])
    if head == "plain":
        for name in heads:
            replace_head(network, name, classes)
        return network
    return BottleneckNet(network, classes, heads=heads)


class _Batches:
    def __init__(
        self, data: StreamData, loader: Loader, seed: int, size: int, device: torch.device
    ) -> None:
        self._segment = next(plan.segments(data, seed))  # shuffled, so its first rows are a sample
        self._loader, self._size, self._device = loader, size, device
        held_out = max(round(HELD_OUT * self._segment.size), 1)
        self._held_out, self._training = np.split(np.arange(self._segment.size), [held_out])
        self.per_epoch = -(-len(self._training) // size)

    def training(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        return self._read(rng_for(self._segment.seed, "epoch", epoch).permutation(self._training))

    def held_out(self) -> Iterator[tuple[Tensor, Tensor]]:
        return self._read(self._held_out)

    def _read(self, rows: Numbers) -> Iterator[tuple[Tensor, Tensor]]:
        segment, workers = self._segment, devices.default_workers(self._device)
        # Equal batches, since a tiny last one would upset BatchNorm's statistics.
        tasks = (Task(segment, some) for some in np.array_split(rows, -(-len(rows) // self._size)))
        for _, loaded, images in load_tasks(tasks, self._loader, self._device, workers):
            yield images, torch.tensor(loaded.labels, device=self._device)


def _fit(
    model: Classifier, options: OptimizerOptions, views: Views, batches: _Batches, epochs: int
) -> float:
    optimizer = make_optimizer(model, model.parameters(), options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * batches.per_epoch)
    error = 1.0
    for epoch in range(1, epochs + 1):
        for images, labels in batches.training(epoch):
            logits = model(views.weak(images), "train").logits
            optimizer_step(
                optimizer, F.cross_entropy(logits, labels, label_smoothing=LABEL_SMOOTHING)
            )
            schedule.step()
        with torch.no_grad():
            wrong = [
                model(images).logits.argmax(1) != labels for images, labels in batches.held_out()
            ]
        error = float(torch.cat(wrong).float().mean())
        log.info(f"epoch {epoch}/{epochs}: held-out error {error:.1%}")
    return error
