"""This module defines `Adapter`, through which both a user's code and a run drive a learner."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from streamtta.adapt import saving
from streamtta.adapt.config import AdapterConfig
from streamtta.adapt.export import check_export_path, export
from streamtta.adapt.inputs import (
    Images,
    ModelLike,
    SourceBatch,
    SourceData,
    read_arguments,
    read_source_data,
    require_size,
    resized_images,
    study_source_data,
)
from streamtta.adapt.rules import NO_ANSWER, Answer, LearnerWithRules
from streamtta.devices import choose_device, reuse_freed_memory, seeded
from streamtta.errors import InputError, first_few
from streamtta.files import PathLike
from streamtta.learners.base import Learner, Target
from streamtta.learners.parts.state import changed_names, unsaved_checksums
from streamtta.migrate.states import upgrade_adapter_state
from streamtta.models.classifier import Classifier
from streamtta.models.copies import private_copy
from streamtta.models.source_model import open_model
from streamtta.plugins import load_plugins
from streamtta.stream.arrangement import IntArray
from streamtta.vision.decode import PixelRange


class Adapter:
    """An adapter is a model that adapts as it answers, for a server or a loop of your own.

    Given a run's batches, an adapter gives that run's predictions, with two exceptions. First, it
    normalises a batch of fewer than 8 images by the statistics of recent images, and gathers such
    batches until it has a full batch to learn from, unless the learner's `batch_size` is that
    small. Second, it starts again from the source model if its outputs are not finite.

    An adapter opens only the files that you name, and may be called from several threads.
    docs/deploying.md is its manual.

    Args:
        model: A checkpoint's path, a mapping like a scenario's `model`, or an `nn.Module`, which
            is copied.
        learner: A method's name, or a mapping like an entry of `learners`, rules included.
            The default, `steady`, is designed to run unattended.
        seed: The seed of the learner's random numbers, such as those of its augmentations.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. The default is a GPU, if there is one.
        source_data: Source images for a learner that uses them, in a form that `step` takes or
            as an iterable of batches. To add labels, give (images, labels) pairs instead.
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

    _state: LearnerWithRules
    """This holds the learner and all other state. It is built once the image size is known."""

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
        arguments = read_arguments(model, learner, seed, settings, source_data is not None)
        with seeded(torch.device("cpu"), 0):
            network = private_copy(model) if isinstance(model, nn.Module) else None
            source = open_model(arguments.model, network)
        self._set_up(
            arguments.adapter_config(source, choose_device(device)),
            from_module=network is not None,
            checkpoint=str(arguments.model.checkpoint) if arguments.model.checkpoint else None,
            pixel_range=arguments.pixel_range,
        )
        if source_data is not None:
            parts = read_source_data(source_data, self._config.source_batch_size, self._resized)
            first_images, _ = parts[0]
            self._build_learner(first_images.shape[2:], self._with_ids(parts))
        elif source.preprocessing.size:
            self._build_learner(source.preprocessing.size)

    def step(self, images: Images) -> Answer:
        """Answer a batch, and learn from it. Small batches are gathered into full ones first.

        Args:
            images: A uint8 tensor of (batch, 3, height, width), or a list of Pillow images, paths
                or encoded bytes. A bad image raises `InputError`, and changes nothing.
        """
        return self._next_step(self._resized(images), learn=True)

    def predict(self, images: Images) -> Answer:
        """Answer a batch without learning from it. `images` takes the same forms as in `step`."""
        return self._next_step(self._resized(images), learn=False)

    def reset(self) -> None:
        """Forget all that was learnt, and go on as a new adapter would."""
        with self._lock, self._config.seeded("reset"):
            if self._size:
                self._state.reset()
                self._put_under_rules(self.learner)

    def save(self, path: PathLike) -> None:
        """Write all that `load` needs to `path`. A crash during the write leaves the old file.

        The file holds no image, unless the method itself keeps a bank of images.
        """
        if self._unsaved_attributes:
            raise InputError(
                "the learner keeps what it studied of the source in "
                f"{first_few(self._unsaved_attributes)}, which a leading `_` leaves out of its "
                "state; rename it"
            )
        with self._lock:
            with self._config.seeded("save"):
                state = self._state.state_without_images() if self._size else None
            saving.write_adapter(
                Path(path),
                self._config,
                live=self._from_module,
                pixel_range=self._pixel_range,
                checkpoint=self._checkpoint,
                size=self._size,
                state=state,
                # Without source data, the initial state can be rebuilt from the source model.
                initial=self._state.initial_state if self._config.learner.source_data else None,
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
        """Return an adapter that carries on from where `save` was called.

        Args:
            path: The file that `save` wrote.
            model: A module of the same kind, if the adapter was made from an `nn.Module`.
            device: As for a new adapter. It need not be the device that the saved adapter used.
            plugins: Files that register the saved learner or architecture, if not yet imported.
        """
        load_plugins(plugins)
        path, device = Path(path), choose_device(device)
        with saving.explain_out_of_memory(path):
            with seeded(torch.device("cpu"), 0):
                file = saving.read_adapter(path)
                saved = file.content
                source = saving.saved_model(saved, model, path)
            settings = saved["arithmetic"] | {"pixel_range": saved["pixel_range"]}
            studied = saved["initial"] is not None
            arguments = read_arguments({}, saved["learner"], saved["seed"], settings, studied)
            adapter = cls.__new__(cls)
            adapter._set_up(
                arguments.adapter_config(source, device),
                from_module=saved["live"],
                checkpoint=saved["checkpoint"],
                pixel_range=arguments.pixel_range,
            )
            if saved["size"]:
                adapter._build_learner(saved["size"], file=file)
        return adapter

    def export(self, path: PathLike) -> None:
        """Write a frozen model that answers as the learner does now, at any batch size.

        If no frozen model can do that, as for `steady`, raise `InputError` and write nothing.

        Args:
            path: A `.pt2` or `.onnx` file gets a graph that runs without streamtta, and a `.pt`
                file gets a checkpoint. An existing file is overwritten only if it is an export.
        """
        check_export_path(Path(path), [self._checkpoint] if self._checkpoint else [])
        with self._lock, self._config.seeded("export"):
            if not self._size:
                raise InputError("there is nothing to export before the first step")
            export(self._state, self._config.model, self._size, Path(path))

    # The simulator uses the methods below. They are not part of the public API.

    @classmethod
    def for_run(
        cls,
        config: AdapterConfig,
        size: tuple[int, int],
        source_data: Iterable[SourceBatch] | None,
        *,
        exports: bool,
        on_model: Callable[[Classifier], None],
    ) -> Self:
        """Return the adapter for a simulated run, which measures the learner exactly as it is set.

        It gathers small batches only if `gather` is set, and a non-finite output does not reset it.

        Args:
            config: The model, learner, rules and seed.
            size: The height and width of the images.
            source_data: The batches that the learner studies first, if any.
            exports: Whether `export` will be called, which needs the recent images to be kept.
            on_model: This is called with the classifier before the learner can copy it.
        """
        adapter = cls.__new__(cls)
        adapter._set_up(config, deployed=False, exports=exports)
        adapter._build_learner(size, source_data, on_model=on_model)
        return adapter

    def step_at(
        self,
        step: int,
        images: Tensor,
        ids: IntArray,
        *,
        learn: bool = True,
        reset: bool = False,
        survey: Target | None = None,
    ) -> Answer:
        """Take the step with this number. Deployed adapters and runs both step through here.

        Args:
            step: The step number, from which the step's random numbers are seeded.
            images: Resized uint8 images. There are none if a whole batch was unreadable.
            ids: The number by which the learner knows each image.
            learn: Whether the learner learns from the images, or only answers.
            reset: Whether to reset the learner first, as at the start of a segment.
            survey: A segment's images, which the learner looks through before an offline epoch.
        """
        with self._lock, self._config.seeded(step, "step"):
            state = self._state
            state.steps = step
            if reset:
                state.reset()
            if survey is not None:
                state.learner.survey(survey)
            if not len(images):
                return state.skip_step() if learn else NO_ANSWER
            batch = self._config.batch(images, ids)
            answer = state.step(batch) if learn else state.predict(batch.images)
            if self._deployed and not answer.confidence.isfinite().all():
                state.reset()
                answer = replace(state.predict(batch.images), alarm=True)
            return answer

    def probe(self, step: int, first_row: int, images: Tensor) -> Answer:
        """Answer a batch without learning. `step` and `first_row` only seed the random numbers."""
        with self._lock, self._config.seeded(step, "probe", first_row):
            return self._state.predict(images) if len(images) else NO_ANSWER

    @property
    def learner(self) -> Learner:
        return self._state.learner

    def state_dict(self) -> dict[str, Any]:
        """Return what a run needs to resume. Unlike `save`, this keeps the gathered images."""
        return self._state.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._config.seeded("load"):
            self._state.load_state_dict(state)

    def _set_up(
        self,
        config: AdapterConfig,
        *,
        deployed: bool = True,
        exports: bool = True,
        from_module: bool = False,
        checkpoint: str | None = None,
        pixel_range: PixelRange | None = None,
    ) -> None:
        self._config, self._lock = config, threading.RLock()
        self._deployed, self._exports = deployed, exports
        self._from_module, self._pixel_range = from_module, pixel_range
        self._checkpoint = checkpoint
        """This is the source model's file, which no export may overwrite."""
        self._size: tuple[int, int] | None = None
        """Without a `resize`, the size of the images is unknown until the first ones arrive."""
        self._unsaved_attributes: Sequence[str] = ()
        """These private attributes changed as the learner studied, so `save` would lose them."""

    def _build_learner(
        self,
        size: Sequence[int],
        source_data: Iterable[SourceBatch] | None = None,
        file: saving.StateFile | None = None,
        on_model: Callable[[Classifier], None] | None = None,
    ) -> None:
        """Build the learner, and let it study `source_data` or carry on from `file`."""
        config, (height, width) = self._config, size
        reuse_freed_memory()
        with config.seeded("start"):
            model = config.classifier((height, width))
            if on_model:
                on_model(model)
            learner = config.build_learner(model)
            if source_data is not None:
                before = unsaved_checksums(learner)
                study_source_data(learner, source_data)
                self._unsaved_attributes = changed_names(before, unsaved_checksums(learner))
            if file and config.learner.source_data:
                self._restore(learner, file, "initial", learner)
            self._put_under_rules(learner)
            self._size = height, width
            if file:
                self._restore(self._state, file, "state", learner)
        config.compile_networks(learner)

    def _restore(
        self, module: nn.Module, file: saving.StateFile, part: str, learner: Learner
    ) -> None:
        fresh = module.state_dict()
        state = upgrade_adapter_state(file.content, part, fresh, learner)
        module.load_state_dict(file.to_device(state, fresh, self._config.device))

    def _put_under_rules(self, learner: Learner) -> None:
        rules = self._config.rules
        self._state = LearnerWithRules(
            learner, rules, deployed=self._deployed, exports=self._exports
        )

    def _next_step(self, images: Tensor, learn: bool) -> Answer:
        """Take a step whose number and ids follow on from the last step's."""
        with self._lock:
            size = images.shape[2:]
            size_is_fixed = self._size and (self._state.steps or self._config.learner.source_data)
            if not size_is_fixed and self._size != size:
                self._build_learner(size)
            require_size(size, self._size or ())
            ids = self._state.samples + np.arange(len(images))
            return self.step_at(self._state.steps, images, ids, learn=learn)

    def _resized(self, images: Images) -> Tensor:
        return resized_images(images, self._config.model.preprocessing, self._pixel_range)

    def _with_ids(self, source_data: list[tuple[Tensor, object]]) -> Iterator[SourceBatch]:
        count = 0
        for images, labels in source_data:
            yield self._config.batch(images, count + np.arange(len(images))), labels
            count += len(images)
