"""This module holds the state of `steady`, and takes each batch through the method's steps."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from streamtta.errors import InputError
from streamtta.learners.base import Batch, Current, Diagnostics, Feedback, Learner, LearnerOptions
from streamtta.learners.registry import register_learner
from streamtta.learners.steady.class_runs import find_runs
from streamtta.learners.steady.members import members_of
from streamtta.learners.steady.neighbours import find_neighbours
from streamtta.learners.steady.recent_rows import RecentRows
from streamtta.learners.steady.repeats import CLIP_AGE, HASH_BITS, hash_images, measure_worth
from streamtta.learners.steady.styles import STYLE_WIDTH, measure_styles
from streamtta.learners.steady.vote import measure_fit, score_by_labels, score_by_signals
from streamtta.models.classifier import Classifier, Prediction

AWAITED_LABELS = 16_384
"""A label is used if it comes within this many samples."""
KEPT_LABELS = 128
"""Only this many of the latest labels count."""


class SteadyOptions(LearnerOptions):
    caution: NonNegativeFloat = 2
    """This scales the lead that an adapted member needs over the frozen model. A lower value gains
    more, but is less safe."""
    memory: Annotated[int, Field(ge=16, le=65_536)] = 1024
    """The learner remembers the statistics of this many images, not counting repeated frames."""
    find_domains: bool = True
    """This makes an image's neighbours the images of its style. Otherwise, all images are."""
    follow_runs: bool = True
    """This favours the classes of the latest images, while classes are found to come in runs."""
    member: Literal["early", "full", "logits"] | None = None
    """This member answers alone, in place of the vote. That is for comparisons, and is not safe."""


@dataclass(frozen=True)
class Vote(Prediction):
    """This prediction also holds what `adapt` stores and logs."""

    rows: dict[str, Tensor] = field(kw_only=True)
    is_new: Tensor = field(kw_only=True)
    diagnostics: Diagnostics = field(kw_only=True)


@register_learner("steady")
class Steady(Learner):
    """`steady` answers with the frozen model, unless an adapted version fits the images better.

    >>> streamtta.check_learner(streamtta.learners.Steady, steps=3, memory=16)
    """

    Options = SteadyOptions
    options: SteadyOptions
    takes_single_images = True
    exportable = False
    needs_features = True

    def __init__(self, model: Classifier, options: SteadyOptions) -> None:
        super().__init__(model, options)
        self._members = members_of(model)
        names = self._members.names
        if options.member and options.member not in names:
            raise InputError(f"with this model, `member` can only be {' or '.join(names[1:])}")

        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, device=model.device)

        members, style = len(names), zeros(STYLE_WIDTH)
        self.memory = RecentRows(
            options.memory,
            styles=style,
            hashes=zeros(HASH_BITS),
            worth=zeros(),
            classes=zeros(members).long(),
            confidences=zeros(members),
            alignments=zeros(members),
            peaks=zeros(members),
            probabilities=zeros(model.classes),
            run_evidence=zeros(),
            **{column: zeros(width) for column, width in self._members.widths.items()},
        )
        self.frames = RecentRows(CLIP_AGE, hashes=zeros(HASH_BITS))
        self.answered = RecentRows(
            AWAITED_LABELS, ids=zeros().long(), styles=style, classes=zeros(members).long()
        )
        self.labelled = RecentRows(KEPT_LABELS, styles=style, correct=zeros(members))

    @torch.no_grad()
    def predict(self, images: Tensor) -> Vote:
        memory, options = self.memory, self.options
        pixels = images.to(memory["styles"].dtype) / 255
        rows = {"styles": measure_styles(pixels), "hashes": hash_images(pixels)}
        rows["worth"] = measure_worth(self.frames, rows["hashes"])
        neighbours = find_neighbours(memory, self.labelled, rows, options.find_domains)

        passes, prospect = self._members.run(self.model, images, neighbours, memory, rows)
        rows |= measure_fit(passes)
        scores = score_by_signals(neighbours, memory, rows, prospect, options.caution)
        scores += score_by_labels(neighbours, self.labelled, self.model.classes, options.caution)
        shares = scores.log_softmax(1)
        logits = torch.stack([output.logits for output in passes], 1).log_softmax(2)
        if options.member:
            pooled = logits[:, self._members.names.index(options.member)]
        else:
            pooled = (shares[:, :, None] + logits).logsumexp(1)

        rows["probabilities"] = pooled.exp()
        prior, in_run = find_runs(neighbours, memory, rows)
        if options.follow_runs:
            pooled = torch.where(in_run[:, None], (pooled + prior.log()).log_softmax(1), pooled)
        # An image with any non-finite value gets the frozen answer, and is not remembered.
        numbers = [values.reshape(len(images), -1).to(pooled) for values in rows.values()]
        is_sound = torch.cat(numbers, 1).isfinite().all(1)
        pooled = torch.where(is_sound[:, None], pooled, logits[:, 0])
        is_new = neighbours.is_new & is_sound
        diagnostics = {
            "frozen_share": shares[:, 0].exp().where(is_sound, 1).mean(),
            "new_share": is_new.to(pooled).mean(),
            "in_runs": in_run.to(pooled).mean(),
        }
        return Vote(
            pooled,
            passes[-1].features,
            passes,
            source_logits=passes[0].logits,
            rows=rows,
            is_new=is_new,
            diagnostics=diagnostics,
        )

    def adapt(self, batch: Batch, current: Current) -> Diagnostics:
        vote = current()
        assert isinstance(vote, Vote)
        new = vote.is_new.nonzero()[:, 0]
        self.memory.add(**{column: values[new] for column, values in vote.rows.items()})
        self.frames.add(hashes=vote.rows["hashes"])
        self.answered.add(ids=batch.ids, styles=vote.rows["styles"], classes=vote.rows["classes"])
        return vote.diagnostics

    def learn_from_labels(self, feedback: Feedback) -> None:
        ids = self.answered["ids"]
        found = (torch.isin(ids, feedback.ids) & self.answered.filled).nonzero()[:, 0]
        found = found[self.answered.arrivals[found].argsort()]
        labels = feedback.labels[torch.searchsorted(feedback.ids.contiguous(), ids[found])]
        correct = self.answered["classes"][found] == labels[:, None]
        styles = self.answered["styles"][found]
        self.labelled.add(styles=styles, correct=correct.to(styles))
