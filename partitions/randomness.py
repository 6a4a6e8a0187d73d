"""Random draws that depend on the seed and their purpose alone."""

import zlib

import numpy as np


def generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return a stream of its own for each seed and purpose."""
    return np.random.default_rng([seed, *(zlib.crc32(str(part).encode()) for part in purpose)])
