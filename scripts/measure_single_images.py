"""Print the table of docs/deploying.md on single images, before and after black frames."""

import torch

import streamtta

MODEL = "bundled:fashion-mnist/model.pt"
STREAM = {
    "root": "bundled:fashion-mnist",
    "domains": {"d": {"shards": "shard-000000.tar"}},
    "sequence": ["d"],
}


def count_wrong(adapter: streamtta.Adapter, images: torch.Tensor, labels: torch.Tensor) -> int:
    classes = torch.cat([adapter.step(image[None]).classes.cpu() for image in images])
    return int((classes != labels).sum())


def main() -> None:
    batch = next(streamtta.batches({"stream": STREAM, "batch_size": 576}))
    images, labels = batch.images, batch.labels
    print("learner", "of the first 512", "of 64 after black frames", sep="\t")
    for learner in "source", "steady", "tent":
        adapter = streamtta.Adapter(MODEL, learner)
        first = count_wrong(adapter, images[:512], labels[:512])
        for _ in range(64):
            adapter.step(torch.zeros_like(images[:1]))
        print(learner, first, count_wrong(adapter, images[512:], labels[512:]), sep="\t")


if __name__ == "__main__":
    main()
