"""`Stateful` saves and restores every kind of attribute, and names what it cannot restore."""

import copy
import enum
import io
import random
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

from streamtta import InputError
from streamtta.learners.parts.state import Stateful
from streamtta.migrate.states import upgrade_run_state, upgrade_state


class Pair(NamedTuple):
    label: int
    score: float


@dataclass(frozen=True)
class Entry:
    label: int


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Tracker:
    total = 0


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def holding(**attributes):
    holder = Stateful()
    for name, value in attributes.items():
        setattr(holder, name, value)
    return holder


@pytest.mark.parametrize(
    ("start", "later"),
    [
        (deque(maxlen=3), deque([Pair(1, 0.5), Pair(2, 0.25)], maxlen=3)),
        (np.zeros(0), np.arange(6, dtype=np.float32).reshape(2, 3).T),
        (0.0, np.float32(0.5)),
        (None, np.array(["cat", "dog"])),
        (set(), {1, (2, 3)}),
        (Counter(), Counter({np.int64(3): 2})),
        (defaultdict(list), defaultdict(list, {1: [2]})),
        (None, OrderedDict(a=frozenset([1]))),
        ([], [Entry(3), SimpleNamespace(age=4)]),
        (Phase.EARLY, Phase.LATE),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_are_resumed_and_reset(start, later, caplog):
    holder, resumed = holding(value=start), holding(value=copy.deepcopy(start))
    initial = copy.deepcopy(holder.state_dict())
    holder.value = later
    resumed.load_state_dict(through_a_file(holder.state_dict()))
    holder.load_state_dict(initial)
    assert (repr(resumed.value), repr(holder.value)) == (repr(later), repr(start))
    assert not caplog.text


def trainer():
    weights = [nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)]
    optimizers = [torch.optim.SGD([weights[0]], 0.1, 0.9), torch.optim.Adam([weights[1]], 0.1)]
    return holding(
        weights=weights,
        optimizers=optimizers,
        scheduler=torch.optim.lr_scheduler.MultiStepLR(optimizers[0], [1, 4]),
        draws=[
            torch.Generator(),
            np.random.default_rng(),
            np.random.RandomState(),
            random.Random(),
        ],
        loss=None,
    )


def train(holder):
    for _ in range(3):
        noise = torch.rand(1, generator=holder.draws[0]) + sum(x.random() for x in holder.draws[1:])
        holder.loss = (noise * torch.cat(holder.weights) ** 2).sum()
        holder.loss.backward()
        for optimizer in holder.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        holder.scheduler.step()
    return torch.cat(holder.weights).tolist()


def test_optimisers_schedulers_generators_and_loose_weights_are_resumed_and_reset(caplog):
    holder, resumed = trainer(), trainer()
    initial = copy.deepcopy(holder.state_dict())
    early = train(holder)
    resumed.load_state_dict(through_a_file(copy.deepcopy(holder.state_dict())))
    assert train(resumed) == train(holder) != early
    for _ in range(2):
        holder.load_state_dict(initial)
        assert train(holder) == early
    assert not caplog.text


def test_containers_and_buffers_may_grow(caplog):
    def fresh():
        holder = holding(model=nn.Linear(2, 2), copies=nn.ModuleList(), named=nn.ModuleDict())
        holder.prompts = nn.ParameterList()
        holder.register_buffer("seen", torch.zeros(0))
        return holder

    holder, resumed = fresh(), fresh()
    initial = copy.deepcopy(holder.state_dict())
    holder.copies.extend([nn.Linear(2, 2), nn.Linear(2, 2)])
    holder.named["night"], holder.seen = nn.Linear(2, 2), torch.rand(3)
    holder.prompts.append(nn.Parameter(torch.rand(3)))
    resumed.load_state_dict(through_a_file(holder.state_dict()))
    assert torch.equal(resumed.copies[1].weight, holder.copies[1].weight)
    assert torch.equal(resumed.named["night"].bias, holder.named["night"].bias)
    assert torch.equal(resumed.prompts[0], holder.prompts[0])
    assert torch.equal(resumed.seen, holder.seen)
    holder.load_state_dict(initial)
    assert [len(x) for x in (holder.copies, holder.named, holder.prompts, holder.seen)] == [0] * 4
    assert not caplog.text


@pytest.mark.parametrize(
    ("start", "later"),
    [
        (None, trainer().scheduler),
        (None, nn.Linear(2, 2)),
        (nn.ModuleList(), nn.ModuleList([nn.Linear(2, 2)])),
    ],
)
def test_what_cannot_be_restored_is_an_error_that_names_it(start, later):
    with pytest.raises(InputError, match="cannot restore `late`"):
        holding(late=start).load_state_dict(through_a_file(holding(late=later).state_dict()))


def test_objects_stay_shared_and_may_refer_to_each_other():
    def fresh():
        holder = holding(norm=nn.BatchNorm1d(2), bank=[], tracker=Tracker())
        holder.means = [holder.norm.running_mean]
        vars(holder.tracker).update(bank=holder.bank, owner=holder, itself=holder.tracker)
        return holder

    holder, resumed = fresh(), fresh()
    holder.bank.append(Tracker())
    holder.bank[0].total = 7
    resumed.load_state_dict(through_a_file(holder.state_dict()))
    assert resumed.bank[0].total == 7
    assert resumed.tracker.bank is resumed.bank
    assert (resumed.tracker.owner, resumed.tracker.itself) == (resumed, resumed.tracker)
    assert resumed.means[0] is resumed.norm.running_mean


def test_gathered_gradients_are_resumed_and_a_reset_drops_them_and_any_later_attribute():
    holder, resumed = (holding(layer=nn.Linear(1, 1)) for _ in range(2))
    initial = copy.deepcopy(holder.state_dict())
    holder.layer(torch.tensor([3.0])).backward()
    holder.mean = 0.5
    resumed.load_state_dict(through_a_file(holder.state_dict()))
    assert (resumed.layer.weight.grad.item(), resumed.mean) == (3, 0.5)
    holder.load_state_dict(initial)
    assert (holder.layer.weight.grad, hasattr(holder, "mean")) == (None, False)


def test_fused_adams_moments_take_the_layout_of_their_parameter():
    def fresh(layout):
        layer = nn.Conv2d(3, 2, 2, bias=False).to(memory_format=layout)
        nn.init.zeros_(layer.weight)
        return holding(layer=layer, adam=torch.optim.Adam(layer.parameters(), 0.1, fused=True))

    def step(holder, seed):
        inputs = torch.randn(1, 3, 2, 2, generator=torch.Generator().manual_seed(seed))
        holder.layer(inputs).sum().backward()
        holder.adam.step(), holder.adam.zero_grad()
        return holder.layer.weight

    saved, resumed = fresh(torch.channels_last), fresh(torch.contiguous_format)
    step(saved, 0)
    resumed.load_state_dict(through_a_file(saved.state_dict()))
    torch.testing.assert_close(step(resumed, 1), step(saved, 1))


def test_an_optimiser_that_does_not_fit_is_named():
    holder = trainer()
    holder.optimizers[0].add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    with pytest.raises(InputError, match="`optimizers` does not fit"):
        trainer().load_state_dict(holder.state_dict())


def test_a_released_state_is_upgraded_and_what_it_lacks_is_named():
    weight = torch.ones(2, requires_grad=True)
    holder = holding(weight=weight, optimizer=torch.optim.SGD([weight], 1), queue=deque(), new=None)
    old = {"weight": torch.zeros(2), "optimizer": torch.optim.SGD([weight], 5).state_dict()}
    state, lost = upgrade_state({"_extra_state": old}, holder.state_dict(), holder)
    holder.load_state_dict(state)
    assert holder.weight is weight
    assert (weight.tolist(), holder.optimizer.param_groups[0]["lr"]) == ([0, 0], 5)
    assert lost == ["queue"]


def test_a_released_run_whose_inner_optimiser_was_not_saved_does_not_resume_without_it():
    learner = holding(inner=nn.Linear(1, 1))
    learner.inner.optimizer = torch.optim.SGD(learner.parameters(), 1)
    fresh = holding(learner=learner).state_dict()
    stored = {"format": 2, "state": fresh | {"learner._extra_state": {}}}
    with pytest.raises(InputError, match=r"`inner\.optimizer`; start it anew with --redo"):
        upgrade_run_state(stored, fresh, learner, int)


def test_a_released_state_may_name_a_class_in_its_former_module():
    jitter = {
        "streamtta packed 1": "collection",
        "content": ([0.1, 0.2, 0.3, 0.4], None),
        "class": "streamtta.vision.colour:Jitter",
    }
    holder = holding(history=[])
    state, _ = upgrade_state({"_extra_state": {"history": [jitter]}}, holder.state_dict(), holder)
    holder.load_state_dict(state)
    assert holder.history[0].saturation == 0.3
