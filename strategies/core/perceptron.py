"""A small dense network in NumPy, with ReLU between its layers, and its gradients."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcond.strategies.core.weights import Weights


def draw(sizes: Sequence[int], rng: np.random.Generator) -> Weights:
    """Return layers whose outputs are about as large as their inputs (He et al. 2015)."""
    layers: Weights = {}
    for at, shape in enumerate(pairwise(sizes)):
        deviation = np.sqrt((2 if at else 1) / shape[0])
        layers[f"{at}.weight"] = rng.normal(0, deviation, shape).astype(np.float32)
        layers[f"{at}.bias"] = np.zeros(shape[1], np.float32)
    return layers


def forward(layers: Weights, rows: NDArray[Any]) -> list[NDArray[Any]]:
    """Return each layer's input, and then the output."""
    values, depth = [rows], len(layers) // 2
    for at in range(depth):
        output = values[-1] @ layers[f"{at}.weight"] + layers[f"{at}.bias"]
        values.append(output if at == depth - 1 else np.maximum(output, 0))
    return values


def backward(
    layers: Weights, values: list[NDArray[Any]], slopes: NDArray[Any]
) -> tuple[Weights, NDArray[Any]]:
    """Take slopes in the output back to the layers, summed over the rows, and to the input."""
    gradients: Weights = {}
    for at in reversed(range(len(layers) // 2)):
        gradients |= {f"{at}.weight": values[at].T @ slopes, f"{at}.bias": slopes.sum(axis=0)}
        slopes = slopes @ layers[f"{at}.weight"].T
        if at:
            slopes = slopes * (values[at] > 0)
    return gradients, slopes
