"""Print the table of docs/deploying.md that compares an export with its learner."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import streamtta

MODEL = "bundled:fashion-mnist/model.pt"
NOISE = {"shards": ".", "corrupt": "gaussian_noise", "severity": 4, "scale": 224}
STREAM = {
    "root": "bundled:fashion-mnist",
    "domains": {"noise": NOISE},
    "sequence": [{"domain": "noise", "samples": 5000, "repeat": 2}],
}
LEARNERS = ["source", "bn", "tent", "rmt", {"method": "cng-sfda", "strong_view": "light"}]


def main() -> None:
    batches = list(streamtta.batches({"stream": STREAM}))
    first, further = ([batch for batch in batches if batch.segment == n] for n in (0, 1))

    def error(answer: Callable[..., streamtta.Answer], some: list[streamtta.StreamBatch]) -> str:
        wrong = [answer(batch.images).classes.cpu() != batch.labels for batch in some]
        return f"{100 * torch.cat(wrong).float().mean():.1f}"

    print("learner", "online", "predict", "exported", sep="\t")
    with tempfile.TemporaryDirectory() as scratch:
        for learner in LEARNERS:
            adapter = streamtta.Adapter(MODEL, learner)
            online = error(adapter.step, first)
            adapter.export(path := Path(scratch, "frozen.pt"))
            live, frozen = adapter.predict, streamtta.Adapter(path, "source").predict
            print(learner, online, error(live, further), error(frozen, further), sep="\t")


if __name__ == "__main__":
    main()
