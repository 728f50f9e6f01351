"""This module derives each seed by hashing its purpose, such as `(seed, "epoch", 3)`.

A checkpoint therefore need not save a random generator's state.
"""

import hashlib

import numpy as np


def derive_seed(*purpose: int | str) -> int:
    """Return a 63-bit seed, which is the same for the same purpose on every machine."""
    digest = hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def rng_for(*purpose: int | str) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*purpose))
