from pathlib import Path

import numpy as np
import pytest
from helpers import pixels, save_tiny_model
from PIL import Image

import streamtta


def test_a_model_trained_on_pooled_domains_runs_from_its_checkpoint_alone():
    for n in range(120):
        path = Path("raw", "ab"[n % 2], ["dark", "light"][n % 3 == 0], f"{n}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(n, 20) // 3 + np.uint8(160 * (n % 3 == 0))).save(path)
    streamtta.pack("raw", "data")
    options = {"epochs": 4, "resize": 14, "crop": 12, "batch_size": 12, "lr": 0.01}
    assert streamtta.train(["data/a", "data/b"], "small-cnn", "m.pt", **options) == 0

    scenario = {"stream": "data/stream.yaml", "model": {"checkpoint": "m.pt"}, "learners": "source"}
    assert streamtta.run(scenario).domains()["errors"].to_pylist() == [0, 0]
    assert next(streamtta.batches(scenario)).images.shape[2:] == (14, 14)
    save_tiny_model("m.pt", classes=2, names=("light", "dark"))
    with pytest.raises(streamtta.InputError, match="class 0 is 'light' in the model, but 'dark'"):
        streamtta.check(scenario, overrides={"model.resize": 12})
