"""A run checks that a plugin's `predict` changes nothing, and saves all of the plugin's state."""

import pytest
import torch
from helpers import random_images
from learners.needs import NETWORKS
from torch import nn

import streamtta
from streamtta import Adapter, RunsFailedError, learners
from streamtta.learners.contract import tiny_network
from streamtta.learners.registry import methods


def sgd(model):
    return torch.optim.SGD(model.requires_grad_().parameters(), 0.05, momentum=0.9)


def descend(optimizer, seen):
    learners.optimizer_step(optimizer, learners.entropy(seen.logits).mean())


@streamtta.register_learner("eager")
class Eager(learners.Tent):
    """This learner learns in `predict`, as code written for other harnesses does."""

    def predict(self, images):
        descend(self.optimizer, seen := self.model(images, "batch"))
        return seen

    def adapt(self, batch, current):
        return {}


@pytest.mark.parametrize("rules", [{"budget": 10}, {"probes": {"domains": "c"}}, {"gather": 16}])
def test_a_run_stops_for_a_predict_that_learns(scenario, rules):
    with pytest.raises(RunsFailedError, match=r"`predict` of Eager changed `.*learn in `adapt`"):
        streamtta.run(scenario | {"learners": ["eager"]} | rules)


class Trainer:
    def __init__(self, model):
        self._optimizer = sgd(model)


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.optimizer = model, sgd(model)


def on_the_network(model):
    model.network.optimizer = sgd(model)
    return model


def in_a_closure(model):
    optimizer = sgd(model)
    return lambda: optimizer


PLACES = {
    "object": (Trainer, lambda holder: holder._optimizer),
    "module": (Wrapper, lambda holder: holder.optimizer),
    "deep": (lambda model: {"a": [Wrapper(model)]}, lambda holder: holder["a"][0].optimizer),
    "network": (on_the_network, lambda holder: holder.network.optimizer),
    "scheduler": (
        lambda model: torch.optim.lr_scheduler.StepLR(sgd(model), 5),
        lambda holder: holder.optimizer,
    ),
    "closure": (in_a_closure, lambda holder: holder()),
    "method": (lambda model: sgd(model).zero_grad, lambda holder: holder.__self__),
}


@streamtta.register_learner("nesting")
class Nesting(streamtta.Learner):
    class Options(streamtta.LearnerOptions):
        place: str
        attribute: str = "holder"

    def __init__(self, model, options):
        super().__init__(model, options)
        setattr(self, options.attribute, PLACES[options.place][0](model))

    def predict(self, images):
        return self.model(images, "batch")

    def adapt(self, batch, current):
        descend(PLACES[self.options.place][1](getattr(self, self.options.attribute)), current())


@pytest.mark.parametrize("place", ["object", "module", "deep", "network", "scheduler"])
def test_an_optimiser_is_resumed_and_reset_at_any_depth(world, place):
    def logits(adapter):
        return torch.cat([adapter.step(random_images(8, n)).logits for n in range(3)])

    adapter = Adapter(world / "model.pt", {"method": "nesting", "place": place})
    first = logits(adapter)
    adapter.save("state.pt")
    assert torch.equal(logits(Adapter.load("state.pt")), logits(adapter))
    adapter.reset()
    assert torch.equal(logits(adapter), first)


@pytest.mark.parametrize(
    ("place", "attribute"), [("closure", "holder"), ("method", "holder"), ("object", "_holder")]
)
def test_a_run_stops_and_names_state_that_it_could_not_save(scenario, place, attribute):
    learner = {"method": "nesting", "place": place, "attribute": attribute}
    with pytest.raises(RunsFailedError, match=f"changed `{attribute}`, which is neither saved"):
        streamtta.run(scenario | {"learners": [learner]})


@pytest.mark.parametrize("name", ["steady", "rotta", "cng-sfda", "sar", "foa"])
def test_a_subclass_of_a_built_in_learner_passes_the_contract_check(name):
    method = methods()[name]
    streamtta.register_learner("heir")(type("Heir", (method,), {"__module__": __name__}))
    network, images = tiny_network(NETWORKS.get(name, "batch")), torch.zeros(8, 3, 16, 16).byte()
    source = [images] if method.needs_source_data else None
    learner = {"method": "heir", "batch_size": 1}
    adapter = Adapter(network, learner, source_data=source, resize=None, normalize="none")
    assert all(adapter.step(images[:size].random_(256)).adapted for size in (8, 1, 8, 8))
    adapter.reset()
