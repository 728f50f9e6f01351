"""This module holds an adapter's learners, one for each key, and routes labels to them."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from streamtta.adapt.config import AdapterConfig
from streamtta.adapt.inputs import SourceBatch, study_source_data
from streamtta.adapt.pending import PendingAnswers
from streamtta.adapt.rules import Answer, LearnerWithRules
from streamtta.adapt.safeguards import is_plugin
from streamtta.adapt.saving import StateFile
from streamtta.devices import reuse_freed_memory
from streamtta.errors import InputError, first_few
from streamtta.learners.base import Feedback, Learner, learns_from_labels
from streamtta.learners.parts.state import changed_names, unsaved_checksums
from streamtta.migrate.states import upgrade_adapter_state, without_earlier_steady
from streamtta.models.classifier import Classifier
from streamtta.scenario.schema import DEFAULT_KEY, MAX_KEYS
from streamtta.stream.arrangement import IntArray


class LearnerStates:
    """This holds a learner for each key. All start alike, and share their frozen weights.

    The default key always has a learner. Another key gets one when it is first used.

    Args:
        config: The model, learner, rules and seed.
        size: The height and width of the images.
        deployed: As for `LearnerWithRules`.
        exports: As for `LearnerWithRules`.
        source_data: The batches that the learner studies first, if any.
        studied: A saved adapter. If its learner studied source data, this learner starts as it did.
        on_model: This is called with each classifier, before a learner can copy it.
    """

    def __init__(
        self,
        config: AdapterConfig,
        size: tuple[int, int],
        *,
        deployed: bool,
        exports: bool,
        source_data: Iterable[SourceBatch] | None = None,
        studied: StateFile | None = None,
        on_model: Callable[[Classifier], None] | None = None,
    ) -> None:
        self.size = size
        self._config, self._on_model = config, on_model
        self._deployed, self._exports = deployed, exports
        self._pending = PendingAnswers()
        self._frozen_weights: dict[str, Tensor] = {}
        self._unsaved_attributes: list[str] = []
        """These private attributes changed as the learner studied, so its state lacks them."""
        reuse_freed_memory()
        with config.seeded("start"):
            learner = config.build_learner(self._classifier())
            if source_data is not None:
                before = unsaved_checksums(learner)
                study_source_data(learner, source_data)
                self._unsaved_attributes = changed_names(before, unsaved_checksums(learner))
            elif studied and config.learner.source_data:
                saved = upgrade_adapter_state(
                    studied.content, "initial", learner.state_dict(), learner
                )
                self._load_into(learner, saved, studied)
            is_needed = deployed or config.rules.may_reset or config.rules.per
            self.initial = copy.deepcopy(learner.state_dict()) if is_needed else {}
            """This is the learner's state before its first step, which a reset restores."""
            self.by_key = {DEFAULT_KEY: self._under_rules(learner)}
        config.compile_networks(learner)

    def state_for(self, key: str) -> LearnerWithRules:
        """Return the key's state. If the key is new, build it."""
        if key not in self.by_key:
            self._require_room_for(key)
            self.by_key[key] = self._new_state()
        return self.by_key[key]

    def reset(self, key: str) -> None:
        """Return a key to where it was before its first step."""
        self._pending.forget(key)
        if key == DEFAULT_KEY:
            self.by_key[key].reset()
            self.by_key[key] = self._under_rules(self.by_key[key].learner)
        else:
            self.by_key.pop(key, None)

    def await_labels(self, key: str, ids: IntArray, learner_ids: IntArray, answer: Answer) -> None:
        """Keep what a key's gate and learner will need if this answer's labels come back."""
        columns = {"learner_id": learner_ids}
        if answer.source_classes is not None and answer.learner_classes is not None:
            columns["source_class"] = answer.source_classes.cpu().numpy()
            columns["learner_class"] = answer.learner_classes.cpu().numpy()
        self._pending.add(key, ids, **columns)

    def count_lost_step(self, key: str, ids: IntArray, source: IntArray, learner: IntArray) -> None:
        """Count a step that the key's learner never saw, and await its labels."""
        state = self.state_for(key)
        own_ids = state.samples + np.arange(len(ids))
        self._pending.add(key, ids, learner_id=own_ids, source_class=source, learner_class=learner)
        state.steps += 1
        state.samples += len(ids)

    def release_labels(
        self, ids: IntArray, labels: IntArray, images: Tensor | None, origins: Sequence[str]
    ) -> int:
        """Hand each label that is awaited to its key, and return how many there were.

        Without `images`, the labels do not reach a learner that needs them, but only its gate.
        """
        labelled = np.flatnonzero(labels >= 0)
        distinct_ids, first = np.unique(ids[labelled], return_index=True)
        used = 0
        for key, state in self.by_key.items():
            found, answers = self._pending.take(key, distinct_ids)
            if len(found):
                chosen = labelled[first[found]]
                if state.gate:
                    for answer, index in zip(answers, chosen, strict=True):
                        state.gate.observe(
                            int(answer["learner_id"]),
                            int(labels[index]),
                            int(answer["source_class"]),
                            int(answer["learner_class"]),
                            origins[index] if origins else None,
                        )
                lacks_images = images is None and state.learner.needs_feedback_images
                if learns_from_labels(type(state.learner)) and not lacks_images:
                    pixels = None if images is None else images[torch.from_numpy(chosen)]
                    self._teach(state, answers["learner_id"].copy(), labels[chosen], pixels)
                used += len(found)
        return used

    def saved(self, pack: Callable[[LearnerWithRules], dict[str, Any]]) -> dict[str, Any]:
        """Return each key's state, as `pack` gives it, and its answers that await a label."""
        states = {key: pack(state) for key, state in self.by_key.items()}
        pending = {key: self._pending.state_dict(key) for key in states}
        return {"state": states.pop(DEFAULT_KEY), "other_states": states, "pending": pending}

    def load(self, file: StateFile) -> None:
        """Load a file that holds what `saved` returned. No key may have taken a step yet."""
        for key in DEFAULT_KEY, *file.content["other_states"]:
            self._load_key(self.state_for(key), key, file)
        for key, pending in file.content["pending"].items():
            self._pending.load_state_dict(key, pending)

    def restore(self, file: StateFile, only: str | None) -> None:
        """Replace the state of `only`, or of every key. If loading fails, nothing is changed."""
        saved_keys = DEFAULT_KEY, *file.content["other_states"]
        if only is not None and only in saved_keys:
            self._require_room_for(only)
        restored = {key: self._new_state() for key in saved_keys if only in (None, key)}
        for key, state in restored.items():
            self._load_key(state, key, file)
        for key in list(self.by_key) if only is None else [only]:
            self.reset(key)
        self.by_key |= restored
        for key in restored.keys() & file.content["pending"].keys():
            self._pending.load_state_dict(key, file.content["pending"][key])

    def require_complete_state(self) -> None:
        """Raise an error if the learner's state dict lacks some of what it studied."""
        if self._unsaved_attributes:
            raise InputError(
                "the learner keeps what it studied of the source in "
                f"{first_few(self._unsaved_attributes)}, which a leading `_` leaves out of its "
                "state; rename it"
            )

    @cached_property
    def source(self) -> Classifier:
        """Return the unadapted model, which answers for a gate and in shadow mode."""
        with self._config.seeded("start"):
            model = self._classifier()
        self._share_frozen_weights(model)
        return model

    def _teach(
        self, state: LearnerWithRules, ids: IntArray, labels: IntArray, images: Tensor | None
    ) -> None:
        """Give labels to one key's learner, with the ids by which it knows their samples."""
        device = self._config.device
        with self._config.seeded(state.steps, "feedback", int(ids[0])):
            pixels = None if images is None else self._config.batch(images, ids).images
            feedback = Feedback(
                torch.tensor(ids, device=device), torch.tensor(labels, device=device), pixels
            )
            state.learn_from_labels(feedback)

    def _load_key(self, state: LearnerWithRules, key: str, file: StateFile) -> None:
        with self._config.seeded("load"):
            if key == DEFAULT_KEY:
                saved = upgrade_adapter_state(
                    file.content, "state", state.state_dict(), state.learner
                )
            else:
                saved = without_earlier_steady(
                    file.content["other_states"][key], state.state_dict()
                )
            self._load_into(state, saved, file)

    def _load_into(self, module: nn.Module, saved: dict[str, Any], file: StateFile) -> None:
        module.load_state_dict(file.to_device(saved, module.state_dict(), self._config.device))

    def _require_room_for(self, key: str) -> None:
        if key not in self.by_key and len(self.by_key) > MAX_KEYS:
            raise InputError(
                f"the key {key!r} is one too many, since an adapter keeps at most {MAX_KEYS}; "
                "use fewer keys, or free one with `reset(key)`"
            )

    def _new_state(self) -> LearnerWithRules:
        self.require_complete_state()
        with self._config.seeded("start"):
            learner = self._config.build_learner(self._classifier())
            if self._config.learner.source_data:
                learner.load_state_dict(self.initial)
            state = self._under_rules(learner)
        self._config.compile_networks(learner)
        return state

    def _classifier(self) -> Classifier:
        model = self._config.classifier(self.size)
        if self._on_model:
            self._on_model(model)
        return model

    def _under_rules(self, learner: Learner) -> LearnerWithRules:
        if not is_plugin(learner):  # A plugin might write to a weight that needs no gradient.
            self._share_frozen_weights(learner.model)
        return LearnerWithRules(
            learner,
            self._config.rules,
            self.initial,
            deployed=self._deployed,
            exports=self._exports,
        )

    def _share_frozen_weights(self, model: Classifier) -> None:
        """Make the weights that are not trained use the memory of an earlier model's equal ones.

        Biases and added prompts are not shared, since some learners set them without a gradient.
        """
        original = dict(self._config.model.network.named_parameters(prefix="network"))
        for name, weight in model.named_parameters():
            if name in original and weight.ndim > 1 and not weight.requires_grad:
                shared = self._frozen_weights.setdefault(name, weight.data)
                if shared.stride() == weight.stride() and torch.equal(shared, weight):
                    weight.data = shared
