"""Small data and models for the tests."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from PIL import Image

from streamtta.models.checkpoints import Checkpoint, write_checkpoint
from streamtta.models.classifier import Classifier
from streamtta.models.networks import BottleneckNet, small_cnn
from streamtta.vision.preprocessing import Preprocessing

REPOSITORY = Path(__file__).parents[1]
CLASSES, SIDE = 4, 12
CNG = {"method": "cng-sfda", "warmup": 16, "queue_size": 28, "lr": 0.01}


def pixels(seed, side=SIDE):
    return np.random.default_rng(seed).integers(256, size=(side, side, 3), dtype=np.uint8)


def encoded(seed=0, kind="PNG", side=SIDE):
    buffer = io.BytesIO()
    Image.fromarray(pixels(seed, side)).save(buffer, kind)
    return buffer.getvalue()


def write(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_tar(path, members, mode="w"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as tar:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            tar.addfile(info, io.BytesIO(content))
    return Path(path)


def write_domain(folder, size, seed=0, shard_size=16, label=lambda n: n % CLASSES, broken=()):
    for shard, start in enumerate(range(0, size, shard_size)):
        members = {}
        for n in range(start, min(start + shard_size, size)):
            members[f"{n:05}.png"] = b"no image" if n in broken else encoded(1000 * seed + n)
            members[f"{n:05}.cls"] = str(label(n)).encode()
        write_tar(Path(folder, f"{shard}.tar"), members)


def tiny_network(classes=CLASSES):
    torch.manual_seed(0)
    return BottleneckNet(small_cnn(classes), classes, width=16)


def tiny_classifier():
    return Classifier(tiny_network(), Preprocessing(), (SIDE, SIDE))


def save_tiny_model(path, classes=CLASSES, names=None):
    weights = tiny_network(classes).state_dict()
    write_checkpoint(Path(path), Checkpoint(weights, "small-cnn", Preprocessing(), names))


def save_scenario(scenario, path="scenario.yaml"):
    return str(write(path, json.dumps(scenario)))


def rows(table, *columns):
    return list(zip(*(table[column].to_pylist() for column in columns), strict=True))


def read(folder):
    return pq.read_table(folder)


def random_images(count, seed=0):
    return torch.from_numpy(np.stack([pixels(seed + n) for n in range(count)])).permute(0, 3, 1, 2)
