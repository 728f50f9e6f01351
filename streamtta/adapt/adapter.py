"""An `Adapter` is one live learner, for a server or a loop of the user's own."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from streamtta.adapt import saving
from streamtta.adapt.answer import Answer
from streamtta.adapt.export import check_export_path, export
from streamtta.adapt.inputs import (
    Arguments,
    Images,
    ModelLike,
    SourceBatch,
    SourceData,
    read_arguments,
    read_recipe,
    read_source_data,
    require_size,
    study,
    to_batch,
)
from streamtta.adapt.rules import RuledLearner
from streamtta.devices import choose_device, reuse_freed_memory, seeded
from streamtta.errors import InputError, some
from streamtta.files import PathLike
from streamtta.learners.base import Batch, Learner
from streamtta.learners.parts.state import differing, unsaved_checksums
from streamtta.migrate.states import upgrade_adapter_state
from streamtta.models.copies import private_copy
from streamtta.models.source import SourceModel, open_model
from streamtta.plugins import load_plugins


class Adapter:
    """A model that adapts as it answers, for a server or a loop of your own.

    Given the batches of a run, it gives that run's predictions. It gathers single images into
    batches, and starts again from the source model if its outputs are not finite. It opens no file
    unless asked, and may be called from several threads. docs/deploying.md is its manual.

    Args:
        model: A checkpoint's path, a mapping like a scenario's `model`, or an `nn.Module`, which
            is copied.
        learner: A method's name, or a mapping like an entry of `learners`, rules included.
            The default, `steady`, is the one that is meant to be left on.
        seed: Fixes the learner's random views.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. By default a GPU, if there is one.
        source_data: Source images for a learner that uses them, as `step` takes them or in
            batches. With their classes, they or each batch are a pair of (images, labels).
        plugins: Files that register learners or architectures.
        **settings: A scenario's `precision`, `compile` and `deterministic`; any key of its
            `model`, such as `resize`, `crop` and `normalize`; and `pixel_range`, the values of
            black and white in images of more than 8 bits.

    >>> adapter = streamtta.Adapter("bundled:fashion-mnist/model.pt")
    >>> batch = next(streamtta.batches("quickstart"))
    >>> adapter.step(batch.images).classes.shape
    torch.Size([64])
    >>> adapter.save("state.pt")
    >>> streamtta.Adapter.load("state.pt").predict(batch.images[:1]).classes.shape
    torch.Size([1])
    """

    _ruled: RuledLearner
    _unsaved: Sequence[str] = ()

    def __init__(
        self,
        model: ModelLike,
        learner: str | Mapping[str, Any] = "steady",
        seed: int = 0,
        device: str | torch.device | None = None,
        *,
        source_data: SourceData | None = None,
        plugins: Iterable[PathLike] = (),
        **settings: Any,
    ) -> None:
        load_plugins(plugins)
        given = read_arguments(model, learner, seed, settings, source_data is not None)
        with seeded(torch.device("cpu"), 0):
            network = private_copy(model) if isinstance(model, nn.Module) else None
            source = open_model(given.model, network)
        checkpoint = str(given.model.checkpoint) if given.model.checkpoint else None
        self._set_up(given, source, choose_device(device), network is not None, checkpoint)
        if source_data is not None:
            parts = read_source_data(source_data, self._recipe.source_batch_size, self._read)
            self._start(parts[0][0].shape[2:], self._numbered(parts))
        elif source.preprocessing.size:
            self._start(source.preprocessing.size)

    def step(self, images: Images) -> Answer:
        """Answer a batch, and learn from it. Small batches are gathered into full ones first.

        Args:
            images: A uint8 tensor of (batch, 3, height, width), or a list of Pillow images, paths
                or encoded bytes. A bad image raises `InputError`, and changes nothing.
        """
        images = self._read(images)
        with self._lock, self._recipe.seeded(self._ready_for(images).steps, "step"):
            batch = self._batch(images, self._ruled.samples)
            return self._recovered(self._ruled.step(batch), batch)

    def predict(self, images: Images) -> Answer:
        """Answer a batch, which is given as for `step`, and learn nothing from it."""
        images = self._read(images)
        with self._lock, self._recipe.seeded(self._ready_for(images).steps, "step"):
            batch = self._batch(images)
            return self._recovered(self._ruled.predict(batch.images), batch)

    def reset(self) -> None:
        """Forget all that was learnt, and go on as a new adapter would."""
        with self._lock, self._recipe.seeded("reset"):
            if self._size:
                self._ruled.reset()
                self._ruled = self._put_under_rules(self._ruled.learner)

    def save(self, path: PathLike) -> None:
        """Write all that `load` needs to `path`. A crash meanwhile leaves the old file whole.

        The file holds no image, unless the method itself keeps a bank of them.
        """
        if self._unsaved:
            raise InputError(
                f"the learner keeps what it studied of the source in {some(self._unsaved)}, which "
                "a leading `_` leaves out of its state; rename it"
            )
        with self._lock:
            with self._recipe.seeded("save"):
                state = self._ruled.state_without_images() if self._size else None
            saving.write_adapter(
                Path(path),
                self._recipe,
                live=self._live,
                pixel_range=self._pixel_range,
                checkpoint=self._checkpoint,
                size=self._size,
                state=state,
                # All else that a new learner holds comes from the source model.
                initial=self._ruled.initial if self._recipe.learner.source_data else None,
            )

    @classmethod
    def load(
        cls,
        path: PathLike,
        model: nn.Module | None = None,
        *,
        device: str | torch.device | None = None,
        plugins: Iterable[PathLike] = (),
    ) -> Self:
        """Carry on from where `save` was called.

        Args:
            path: The file that `save` wrote.
            model: If the adapter was made from an `nn.Module`: one of the same kind.
            device: As for a new adapter. It may differ from the saved one's.
            plugins: Files that register its learner or architecture, unless they are imported.
        """
        load_plugins(plugins)
        where = choose_device(device)
        with saving.naming_lack_of_memory(Path(path)):
            with seeded(torch.device("cpu"), 0):
                file = saving.read_adapter(Path(path))
                saved = file.content
                source = saving.saved_model(saved, model, Path(path))
            studied = saved["initial"] is not None
            settings = saved["arithmetic"] | {"pixel_range": saved["pixel_range"]}
            given = read_arguments({}, saved["learner"], saved["seed"], settings, studied)
            adapter = cls.__new__(cls)
            adapter._set_up(given, source, where, saved["live"], saved["checkpoint"])
            if saved["size"]:
                adapter._start(saved["size"], file=file)
        return adapter

    def export(self, path: PathLike) -> None:
        """Write a frozen model that answers as the learner does now, at any batch size.

        Where no such model exists, as for `steady`, this raises `InputError` and writes nothing.

        Args:
            path: A `.pt2` or `.onnx` file gets a graph that runs without streamtta, and a `.pt`
                file gets a checkpoint. Only an earlier export is overwritten.
        """
        check_export_path(Path(path), [self._checkpoint] if self._checkpoint else [])
        with self._lock, self._recipe.seeded("export"):
            if not self._size:
                raise InputError("there is nothing to export before the first step")
            export(self._ruled, self._recipe.model, self._size, Path(path))

    def _set_up(
        self,
        given: Arguments,
        source: SourceModel,
        device: torch.device,
        live: bool,
        checkpoint: str | None,
    ) -> None:
        self._recipe, self._lock = read_recipe(given, source, device), threading.RLock()
        self._live, self._pixel_range = live, given.pixel_range
        self._checkpoint = checkpoint
        """The source model's file, which no export may overwrite."""
        self._size: tuple[int, int] | None = None
        """The images' size. Without a `resize`, the first images tell it."""

    def _start(
        self,
        size: Sequence[int],
        source_data: Iterable[SourceBatch] | None = None,
        file: saving.StateFile | None = None,
    ) -> None:
        """Build the learner, and let it study `source_data` or carry on from `file`."""
        recipe, (height, width) = self._recipe, size
        reuse_freed_memory()
        with recipe.seeded("start"):
            learner = recipe.build_learner(recipe.classifier((height, width)))
            if source_data is not None:
                before = unsaved_checksums(learner)
                study(learner, source_data)
                self._unsaved = differing(before, unsaved_checksums(learner))
            if file and recipe.learner.source_data:
                self._restore(learner, file, "initial", learner)
            self._ruled, self._size = self._put_under_rules(learner), (height, width)
            if file:
                self._restore(self._ruled, file, "state", learner)
        recipe.compile_networks(learner)

    def _restore(
        self, module: nn.Module, file: saving.StateFile, part: str, learner: Learner
    ) -> None:
        fresh = module.state_dict()
        state = upgrade_adapter_state(file.content, part, fresh, learner)
        module.load_state_dict(file.placed(state, fresh, self._recipe.device))

    def _put_under_rules(self, learner: Learner) -> RuledLearner:
        return RuledLearner(learner, self._recipe.rules, resets=True, exports=True, live=True)

    def _ready_for(self, images: Tensor) -> RuledLearner:
        settled = self._size and (self._ruled.steps or self._recipe.learner.source_data)
        if not settled and self._size != images.shape[2:]:
            self._start(images.shape[2:])
        require_size(images.shape[2:], self._size or ())
        return self._ruled

    def _recovered(self, answer: Answer, batch: Batch) -> Answer:
        """If the answer is not finite, reset the learner, and let it answer again."""
        if answer.confidence.isfinite().all():
            return answer
        self._ruled.reset()
        return replace(self._ruled.predict(batch.images), alarm=True)

    def _read(self, images: Images) -> Tensor:
        return to_batch(images, self._recipe.model.preprocessing, self._pixel_range)

    def _batch(self, images: Tensor, first_id: int = 0) -> Batch:
        ids = torch.arange(first_id, first_id + len(images), device=self._recipe.device)
        return self._recipe.batch(images, ids)

    def _numbered(self, parts: list[tuple[Tensor, object]]) -> Iterable[SourceBatch]:
        count = 0
        for images, labels in parts:
            yield self._batch(images, count), labels
            count += len(images)
