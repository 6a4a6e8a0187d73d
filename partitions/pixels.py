"""Images that are deeper than bytes, and the range that their values span."""

import math
from collections.abc import Iterable

import numpy as np

from fedcond.partitions.dataset import Array

Range = tuple[float, float]
BYTES: Range = (0.0, 255.0)


def full_range(pixels: Array) -> Range:
    """Round the values' reach up to whole bits, so that it shows no single pixel."""
    low, reach = float(pixels.min()), float(max(pixels.max(), -pixels.min()))
    if reach <= 1:
        top = 2.0 ** math.ceil(math.log2(reach or 1))
    else:
        top = 2.0 ** math.ceil(math.log2(reach + 1)) - 1
        top = max(top, BYTES[1]) if (pixels == np.rint(pixels)).all() else top
    return (-top if low < 0 else 0.0, top)


def widest(ranges: Iterable[Range | None]) -> Range | None:
    known = [own for own in ranges if own]
    return (min(low for low, _ in known), max(high for _, high in known)) if known else None


def stretched(pixels: Array, span: Range) -> Array:
    """Spread bytes over a range. Deeper values stay as they are."""
    if pixels.dtype != np.uint8:
        return pixels.astype(np.float32, copy=False)
    return np.asarray(pixels * np.float32((span[1] - span[0]) / 255) + np.float32(span[0]))


def as_bytes(pixels: Array, span: Range | None = None) -> Array:
    if pixels.dtype == np.uint8:
        return pixels
    low, high = span or full_range(pixels)
    return np.rint((pixels - low) * (255 / (high - low))).clip(0, 255).astype(np.uint8)
