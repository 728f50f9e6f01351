"""This benchmark compares a learner's step with its floor, the time of its network passes alone."""

import shutil
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

import streamtta
from benchmarks.common import peak_gb, write_photos
from streamtta.adapt.rules import LearnerWithRules
from streamtta.adapt.saving import write_tensors
from streamtta.bundled import DATA
from streamtta.devices import arithmetic, synchronize
from streamtta.learners.parts.queues import FeatureBank, KeyQueue
from streamtta.models.architectures import build_untrained
from streamtta.models.checkpoints import Checkpoint, write_checkpoint
from streamtta.models.classifier import BatchNorm, Classifier
from streamtta.models.config import Model
from streamtta.models.networks import BottleneckNet
from streamtta.models.source_model import open_model
from streamtta.runs.recorder import Recorder
from streamtta.store.folder import find_runs
from streamtta.vision.preprocessing import Preprocessing
from streamtta.vision.views import Views


class Setup(NamedTuple):
    resize: int
    crop: int
    steps: int


BATCH = 64
SETUPS = {
    "small": Setup(28, 28, 150),
    "resnet18": Setup(128, 112, 6),
    "resnet50": Setup(256, 224, 40),
}
PASSES = {"source": (0, 1), "tent": (1, 0), "cng-sfda": (3, 4), "ucon-sfda": (2, 1)}
"""In one step, each learner makes this many passes (with gradients, without gradients)."""
_WARM_STEPS = 2


def prepare(setup: str) -> None:
    """Create `model.pt` and `shards`. The small setup links to the bundled ones."""
    if setup == "small":
        Path("shards").symlink_to(DATA / "fashion-mnist")
        Path("model.pt").symlink_to("shards/model.pt")
        return
    write_photos(Path("photos"), BATCH * SETUPS[setup].steps)
    streamtta.pack("photos", "shards")
    arch = f"torchvision/{setup}"
    weights = BottleneckNet(build_untrained(arch, 7)[0], 7).state_dict()
    write_checkpoint(Path("model.pt"), Checkpoint(weights, arch, Preprocessing()))


def measure(setup: str, learner: str, device: str, compiled: bool) -> str:
    resize, crop, steps = SETUPS[setup]
    scenario = {
        "stream": {
            "domains": {"d": {"shards": "shards"}},
            "sequence": {"domain": "d", "samples": BATCH * steps},
        },
        "model": {"checkpoint": "model.pt", "resize": resize, "crop": crop},
        "learners": learner,
        "compile": compiled,
    }
    name = f"{setup} {learner}"
    if not Path("out").exists():
        name += ", first on its stream"
    spent = _instrument(torch.device(device))
    shutil.rmtree("out", ignore_errors=True)
    results = streamtta.run(scenario, "out", device=device, progress=False)
    seconds, (run,) = results.steps()["seconds"].to_pylist(), find_runs(Path("out"))
    start, times = sum(seconds[:_WARM_STEPS]), seconds[_WARM_STEPS:]
    spent = spent.copy()  # The floor's own passes must not count.
    floor = _floor(learner, crop, torch.device(device), max(len(times) // 3, 3))

    shares = {
        "waiting": sum(times) - spent["learning"] - spent["logging"],
        "views": spent["views"],
        "network": spent["network"],
        "method": spent["learning"] - spent["views"] - spent["network"],
        "logging": spent["logging"],
    }
    split = ", ".join(f"{part} {seconds / sum(times):.1%}" for part, seconds in shares.items())
    step, peak = statistics.fmean(times), run.record.cost.get("peak_gb") or peak_gb()
    return (
        f"{name}: {1000 * step:.1f} ms a step, {step / floor:.2f} x its floor ({split}); peak "
        f"{peak:.2f} GB; the first {_WARM_STEPS} steps take {start:.1f} s, and a checkpoint "
        f"{spent['checkpoint']:.2f} s"
    )


def _instrument(device: torch.device) -> Counter[str]:
    """Time the parts of each step after the first few, and start with full queues."""
    spent: Any = Counter()
    learn = LearnerWithRules.step

    def time_calls(owner: Any, name: str, part: str) -> None:
        original = getattr(owner, name)

        def timed(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = original(*arguments, **options)
            if spent["steps"] > _WARM_STEPS:
                spent[part] += time.perf_counter() - start
            return result

        setattr(owner, name, timed)

    def learn_with_full_queues(state: LearnerWithRules, batch: streamtta.Batch) -> Any:
        if not spent["steps"]:
            _fill_queues(state.learner, device)
        if spent["steps"] == _WARM_STEPS - 1:
            start = time.perf_counter()
            write_tensors(Path("scratch/state.pt"), state.state_dict())
            spent["checkpoint"] = time.perf_counter() - start
        spent["steps"] += 1
        return learn(state, batch)

    LearnerWithRules.step = learn_with_full_queues  # type: ignore[assignment,method-assign]
    time_calls(LearnerWithRules, "step", "learning")
    time_calls(Recorder, "add", "logging")
    time_calls(Classifier, "forward", "network")
    time_calls(torch.autograd, "backward", "network")
    for view in "weak", "strong":
        time_calls(Views, view, "views")
    return spent


def _fill_queues(learner: streamtta.Learner, device: torch.device) -> None:
    width, classes = learner.model.width, learner.model.classes
    for queue in learner.modules():
        while isinstance(queue, FeatureBank | KeyQueue) and queue.size < queue.capacity:
            features, logits = (torch.randn(BATCH, n, device=device) for n in (width, classes))
            if isinstance(queue, FeatureBank):
                queue.store(logits.argmax(1), streamtta.Prediction(logits, features))
            else:
                queue.push(F.normalize(features), logits.argmax(1))


def _floor(learner: str, side: int, device: torch.device, rounds: int) -> float:
    network = open_model(Model(checkpoint=Path("model.pt"))).network
    network.to(device, memory_format=torch.channels_last).train(learner != "source")  # type: ignore[call-overload]
    for module in network.modules():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(learner != "tent" or isinstance(module, BatchNorm))
    images = torch.rand(BATCH, 3, side, side, device=device).to(memory_format=torch.channels_last)

    def passes() -> None:
        for _ in range(PASSES[learner][0]):
            network(images).sum().backward()
        with torch.no_grad():
            for _ in range(PASSES[learner][1]):
                network(images)
        synchronize(device)

    with arithmetic(device, "fp32", deterministic=False):  # A GPU would otherwise use TF32.
        return statistics.fmean([_seconds(passes) for _ in range(rounds)][1:])


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
