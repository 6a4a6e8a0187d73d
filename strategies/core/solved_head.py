"""A client's own head: ridge regression on the shared features, trusted as far as it earns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcond.strategies.core.label_shares import Array
from fedcond.strategies.core.weights import Weights

RIDGES = (0.03, 0.3, 3.0)
_SHARED_ALONE = np.array([1.0, 0.0])
_PENALTIES = np.array([1.0, 0.05])
_NATS_FOR_HALF_TRUST = 3.0
_LEAST_LEFT = 1e-12
_NEWTON_STEPS, _HALVINGS, _CLOSE_ENOUGH = 30, 20, 1e-3


@dataclass(frozen=True)
class Head:
    arrays: Weights  # for `read_out`; empty where the shared logits serve alone
    trust: float = 0.0


def solve_head(features: Array, logits: Array, labels: Array, offset: Array, kernel: bool) -> Head:
    """Without `kernel` the head is linear: its cost grows with the samples, and it keeps none.

    For classes it is fitted to the labels, and for a quantity to what the shared model leaves.
    """
    centre = features.mean(axis=0, dtype=np.float64)
    scale = float(np.sqrt(np.square(features - centre).sum() / len(features)))
    if not 0 < scale < np.inf or (labels == labels[0]).all():
        return Head({})
    rows = (features - centre) / scale
    quantity = logits.shape[1] == 1
    targets = (
        labels[:, None] - logits.astype(float) if quantity else np.eye(logits.shape[1])[labels]
    )
    targets -= targets.mean(axis=0)
    fits = (
        (*(add(targets, left_out) if quantity else mix(logits, left_out, offset, labels)), solution)
        for solution, left_out in (kernel_fits if kernel else linear_fits)(rows, targets)
    )
    saved, best, solution = max(fits, key=lambda fit: fit[0])
    if saved <= 0:
        return Head({})
    trust = float(1 / (1 + np.exp(_NATS_FOR_HALF_TRUST - saved)))
    shared, own = _SHARED_ALONE + trust * (best - _SHARED_ALONE)
    arrays = {"shared": shared, "centre": centre, "scale": scale, "solution": own * solution}
    arrays |= {"samples": rows} if kernel else {}
    return Head({name: np.asarray(array, np.float32) for name, array in arrays.items()}, trust)


def read_out(own: Mapping[str, Any], features: Any, logits: Any) -> Any:
    if "solution" not in own:
        return logits
    rows = (features - own["centre"]) / own["scale"]
    if (samples := own.get("samples")) is not None:
        lengths = rows.square().sum(1, keepdim=True) + samples.square().sum(1)
        rows = (rows @ samples.T - lengths / 2).exp()
    return own["shared"] * logits + rows @ own["solution"]


def kernel_fits(rows: Array, targets: Array) -> Iterator[tuple[Array, Array]]:
    """Yield for each ridge the solution, and each sample's prediction from the others."""
    halves = np.square(rows).sum(axis=1) / 2
    gram = np.exp(rows @ rows.T - halves - halves[:, None])
    for ridge in RIDGES:
        root = _inverse_root(gram, ridge)
        solution = root.T @ (root @ targets)
        yield solution, targets - solution / np.square(root).sum(axis=0)[:, None]


def linear_fits(rows: Array, targets: Array) -> Iterator[tuple[Array, Array]]:
    gram, products = rows.T @ rows, rows.T @ targets
    for ridge in RIDGES:
        root = _inverse_root(gram, ridge)
        solution = root.T @ (root @ products)
        # Centring has fitted an intercept, in which each sample has a share of 1 / n.
        leverage = np.square(rows @ root.T).sum(axis=1) + 1 / len(rows)
        yield solution, targets - (targets - rows @ solution) / (1 - leverage)[:, None]


def _inverse_root(gram: Array, ridge: float) -> Array:
    """Return R, so that R'R is the inverse of the ridged matrix."""
    from scipy.linalg import cholesky, lapack

    lower = cholesky(gram + ridge * np.eye(len(gram)), lower=True, check_finite=False)
    return np.asarray(lapack.dtrtri(lower, lower=1, overwrite_c=1)[0])


def add(residuals: Array, own: Array) -> tuple[float, Array]:
    """Like `mix`, under a normal likelihood. The shared output keeps its weight of 1."""
    before, overlap = float(np.square(residuals).sum()), float((residuals * own).sum())
    if overlap <= 0:
        return 0.0, _SHARED_ALONE
    weight = min(overlap / float(np.square(own).sum()), 1.0)
    after = max(float(np.square(residuals - weight * own).sum()), _LEAST_LEFT * before)
    return len(own) / 2 * float(np.log(before / after)), np.array([1.0, weight])


def mix(shared: Array, own: Array, offset: Array, labels: Array) -> tuple[float, Array]:
    """Fit the weights of the two by Newton's method. Return the nats that they save, and them."""
    parts = np.stack([shared.T, own.T], dtype=np.float64)  # part, class, sample
    flat, right = parts.reshape(2, -1), parts[:, labels, np.arange(len(labels))].sum(axis=1)

    def judged(weights: Array) -> tuple[float, Array]:
        logits = (weights @ flat).reshape(parts.shape[1:]) + offset[:, None]
        odds = np.exp(logits - (top := logits.max(axis=0)))
        entropy = (np.log(total := odds.sum(axis=0)) + top).sum() - weights @ right
        penalty = _PENALTIES @ (weights - _SHARED_ALONE) ** 2
        return entropy - offset[labels].sum() + penalty, odds / total

    weights = _SHARED_ALONE
    loss, chances = judged(weights)
    start = loss
    for _ in range(_NEWTON_STEPS):
        means = (weighted := parts * chances).sum(axis=1)
        slope = means.sum(axis=1) - right + 2 * _PENALTIES * (weights - _SHARED_ALONE)
        curvature = weighted.reshape(2, -1) @ flat.T - means @ means.T + 2 * np.diag(_PENALTIES)
        step = np.linalg.solve(curvature, slope)
        if slope @ step < _CLOSE_ENOUGH:
            break
        for _ in range(_HALVINGS):
            if (tried := judged(weights - step))[0] <= loss:
                break
            step = step / 2
        else:
            break
        weights, (loss, chances) = weights - step, tried
    return (start - loss, weights) if weights[1] > 0 else (0.0, _SHARED_ALONE)
