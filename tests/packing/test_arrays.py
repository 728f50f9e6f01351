"""CIFAR-C's arrays are packed as a domain for each corruption and severity."""

import os

import numpy as np
from helpers import pixels
from packing_helpers import contents

from streamtta import pack
from streamtta.vision.decode import decode


def test_cifar_arrays_split_into_five_severities():
    images = np.stack([pixels(n) for n in range(15)])
    os.mkdir("c")
    for name in "fog", "snow":
        np.save(f"c/{name}.npy", images)
    np.save("c/labels.npy", np.tile([2, 0, 1], 5).astype(np.uint8))
    assert pack("c", "out") == {f"{kind}-{n}": 3 for kind in ("fog", "snow") for n in range(1, 6)}
    _, label, image = contents("out/snow/4")[0]
    assert label == 2
    assert np.array_equal(decode(image), images[9])
