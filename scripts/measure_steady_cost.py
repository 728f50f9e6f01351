"""Measure the processor time of a `steady` sample on ResNet-18, in frozen passes."""

import statistics
import time

import torch
from torchvision.models import resnet18

from streamtta import Adapter

SETTINGS = (112, 64, 5), (112, 1, 40), (224, 1, 20)
"""Each setting is the side of the images, the batch size, and the number of timed steps."""
STEPS_IN_A_TURN = 5


def seconds_for_step(adapter: Adapter, side: int, batch_size: int) -> float:
    images = torch.randint(256, (batch_size, 3, side, side), dtype=torch.uint8)
    start = time.process_time()
    adapter.step(images)
    return time.process_time() - start


def main() -> None:
    torch.set_num_threads(1)
    for side, batch_size, steps in SETTINGS:
        times: dict[Adapter, list[float]] = {
            Adapter(resnet18(), learner, resize=None, normalize="imagenet"): []
            for learner in ("steady", "source")
        }
        # The learners take turns, so that a change in the machine's load affects both.
        for _ in range(steps // STEPS_IN_A_TURN):
            for adapter, seconds in times.items():
                seconds += (
                    seconds_for_step(adapter, side, batch_size) for _ in range(STEPS_IN_A_TURN)
                )
        ours, frozen = (statistics.median(seconds) / batch_size for seconds in times.values())
        cost = f"{1000 * ours:.0f} ms, or {ours / frozen:.1f} passes"
        print(f"{side} px in batches of {batch_size}: {cost}")


if __name__ == "__main__":
    main()
