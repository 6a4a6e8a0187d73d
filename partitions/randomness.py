"""Random draws that depend on the seed and their purpose alone."""

import zlib

import numpy as np


def generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return a stream of its own for each seed and purpose."""
    words = [seed, *(zlib.crc32(str(part).encode()) for part in purpose)]
    # An array gives the same stream as a list, in half the time.
    return np.random.default_rng(np.array(words, np.uint32) if seed < 2**32 else words)
