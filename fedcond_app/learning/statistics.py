"""The vectors in which a client sums up its training data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from pydantic import PositiveInt

from fedcond.partitions.dataset import Array
from fedcond_app.storage.card import Scaling

_LOG_FLOOR = 1e-6
_LARGEST_ENTRY = 32.0  # Larger inputs make local SGD diverge.
_MOST_DEVIATIONS = 5.0
_POOLED_SIDE = 7
_SHARES_WEIGHT = 1.5


@dataclass(frozen=True)
class Evidence:
    """A client's training data, as a statistic sees it.

    `features` are images in [0, 1] as (samples, height, width, channels), or rows of numbers.
    `centre` is a typical value that all clients share.
    """

    features: Array
    labels: Array
    classes: int
    centre: Array | float = 0.0


@dataclass(frozen=True)
class Statistic:
    """A function of `Evidence`, with how its vector is used."""

    compute: Callable[..., Array]
    shapes_head: bool = False
    positive: bool = False  # federated scaling takes logs first

    def __call__(self, evidence: Evidence) -> Array:
        return self.compute(evidence)


def eigenvalues(evidence: Evidence, *, size: PositiveInt = 32) -> Array:
    """Return the top PCA eigenvalues of features joined with one-hot labels, padded with zeros."""
    count = len(evidence.labels)
    one_hot = np.eye(evidence.classes)[evidence.labels]
    joined = np.hstack([evidence.features.reshape(count, -1), one_hot], dtype=np.float64)
    joined -= joined.mean(axis=0)
    # Both Gram matrices have the same non-zero eigenvalues, so take the smaller.
    gram = joined @ joined.T if count < joined.shape[1] else joined.T @ joined
    top = np.linalg.eigvalsh(gram)[::-1][:size].clip(min=0) / max(count - 1, 1)
    return np.pad(top, (0, size - len(top)))


def sketch(evidence: Evidence, *, size: PositiveInt = 32) -> Array:
    """Return a fixed random projection of class means, feature mean and label shares."""
    count = len(evidence.labels)
    features = coarse_rows(evidence)
    mean = features.mean(axis=0)
    spread = np.sqrt(features.var(axis=0).sum()) or 1.0
    one_hot = np.eye(evidence.classes)[evidence.labels]
    sizes = one_hot.sum(axis=0)
    # One extra sample at the overall mean shrinks rare classes, and leaves absent ones at zero.
    class_means = one_hot.T @ (features - mean) / (sizes[:, None] + 1)
    shares = _SHARES_WEIGHT * (sizes / count - 1 / evidence.classes)
    joined = np.concatenate([class_means.ravel() / spread, mean / spread, shares])
    vector: Array = joined @ _projection(len(joined), size)
    return vector / float(np.sqrt(np.mean(vector**2)) or 1.0)


def coarse_rows(evidence: Evidence) -> Array:
    features = _pooled(np.asarray(evidence.features)) - evidence.centre
    return features.reshape(len(features), -1).astype(np.float64)


def _pooled(images: Array) -> Array:
    if images.ndim != 4:
        return images
    for axis in (1, 2):
        side = images.shape[axis]
        if side > _POOLED_SIDE + 1:
            edges = np.arange(_POOLED_SIDE + 1) * side // _POOLED_SIDE
            widths = np.diff(edges).reshape([-1 if a == axis else 1 for a in range(4)])
            images = np.add.reduceat(images, edges[:-1], axis=axis) / widths
    return images


@lru_cache(maxsize=4)
def _projection(rows: int, columns: int) -> Array:
    # Saved models depend on this matrix, and only the legacy generator promises never to change.
    return np.random.RandomState(0).standard_normal((rows, columns))


EIGENVALUES = Statistic(eigenvalues, positive=True)
SKETCH = Statistic(sketch, shapes_head=True)


def fit_scaling(vectors: Sequence[Array], *, of_logs: bool) -> Scaling:
    values = _logs(np.stack(vectors)) if of_logs else np.stack(vectors)
    deviation = np.where(values.std(axis=0) > 1e-6, values.std(axis=0), 1.0)
    return Scaling(mean=values.mean(axis=0).tolist(), deviation=deviation.tolist(), of_logs=of_logs)


def scaled(vector: Array, scaling: Scaling | None) -> Array:
    """Return the vector that the model sees, whose entries are bounded either way."""
    if scaling is None:
        bounded = vector * (_LARGEST_ENTRY / max(np.abs(vector).max(), _LARGEST_ENTRY))
    else:
        values = _logs(vector) if scaling.of_logs else vector
        standard = (values - np.array(scaling.mean)) / np.array(scaling.deviation)
        bounded = standard.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
    return np.asarray(bounded, dtype=np.float32)


def _logs(values: Array) -> Array:
    logs: Array = np.log(np.maximum(values, _LOG_FLOOR))
    return logs
