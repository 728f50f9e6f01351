"""Remake streamtta/data/fashion-mnist from Debian's package `dataset-fashion-mnist`.

The shards hold the test split, and the model sees only the training split.
"""

import gzip
import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np

import streamtta
from streamtta.bundled import DATA

SOURCE = Path("/usr/share/datasets/fashion-mnist")
CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot".split()  # noqa: SIM905


def pack_split(split: str, scratch: Path) -> Path:
    def read(name: str, header: int) -> np.ndarray:
        data = gzip.decompress((SOURCE / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    np.save(scratch / "images.npy", read("images-idx3", 16).reshape(-1, 28, 28))
    np.save(scratch / "labels.npy", read("labels-idx1", 8))
    (scratch / "classes.txt").write_text("\n".join(CLASSES))
    out = scratch / split
    streamtta.pack(scratch / "images.npy", out, classes=scratch / "classes.txt", shard_size=2000)
    return out


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    home = DATA / "fashion-mnist"
    with tempfile.TemporaryDirectory() as scratch:
        test, training = (pack_split(split, Path(scratch)) for split in ("t10k", "train"))
        shutil.copytree(test, home, ignore=shutil.ignore_patterns("*.yaml"), dirs_exist_ok=True)
        streamtta.train(training, "small-cnn", home / "model.pt", epochs=3, device="cpu")


if __name__ == "__main__":
    main()
