"""What a learner costs: passes through its networks, time and memory."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch.autograd.graph import register_multi_grad_hook

from streamtta.learners.base import Learner
from streamtta.models.classifier import Classifier, Prediction


class Meter:
    """Counts the images that pass through a classifier and its copies, and the wait for them."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(("samples", "forward", "backward", "waited_seconds"), 0.0)
        self._on = False

    def watch(self, model: Classifier) -> None:
        # A closure, since copying the model would copy a bound method's counter with it.
        model.register_forward_hook(lambda _, __, seen: self._note(seen))

    def waited(self, seconds: float) -> None:
        """No cost of the learner's, since a stream's first run loads the images for later ones."""
        self.counts["waited_seconds"] += seconds

    @contextmanager
    def counting(self, samples: int | None) -> Iterator[None]:
        """Count the passes made inside as the cost of so many samples, unless that is None."""
        self._on = samples is not None
        self.counts["samples"] += samples or 0
        try:
            yield
        finally:
            self._on = False

    def _note(self, seen: Prediction) -> None:
        if self._on:
            images = len(seen.logits)
            self._add("forward", images)
            # A backward pass counts once, whether its loss uses the logits, the features or both.
            if outputs := [each for each in (seen.logits, seen.features) if each.requires_grad]:
                register_multi_grad_hook(
                    outputs, lambda _: self._add("backward", images), mode="any"
                )

    def _add(self, kind: str, images: int) -> None:
        self.counts[kind] += images


def reset_peak_memory(device: torch.device) -> None:
    """So that a run is not charged for the runs before it in the same process."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        return
    with suppress(OSError, AttributeError):  # only Linux has these
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> float | None:
    """In bytes: of a GPU's tensors, or of the whole process. Unknown on macOS."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(OSError):
        if peak := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return 1024 * int(peak[1])
    return None


def summary(meter: Meter, learner: Learner) -> dict[str, float]:
    """Passes for each sample learnt from, the wait, the parameters trained and the peak memory."""
    samples = meter.counts["samples"]
    spent = {kind: meter.counts[kind] / samples for kind in ("forward", "backward") if samples}
    spent["waited_seconds"] = meter.counts["waited_seconds"]
    spent["trained"] = sum(each.numel() for each in learner.parameters() if each.requires_grad)
    if peak := peak_memory(learner.model.device):
        spent["peak_gb"] = peak / 1e9
    return spent
