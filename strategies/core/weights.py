"""Model weights as named NumPy arrays, and their way into and out of Flower records."""

import hashlib
import math
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict
from numpy.typing import NDArray

Weights = dict[str, NDArray[Any]]

_C_ORDER = b"'fortran_order': False"


def to_record(weights: Weights) -> ArrayRecord:
    """Put weights into a Flower record."""
    return ArrayRecord({name: Array(np.asarray(w, order="C")) for name, w in weights.items()})


def from_record(record: ArrayRecord) -> Weights:
    """Return read-only views of a record's arrays."""
    return {name: _view(array) for name, array in record.items()}


def _view(array: Array) -> NDArray[Any]:
    # Parsing the .npy header and copying the data would cost more than the sum they feed.
    offset = 10 + int.from_bytes(array.data[8:10], "little")
    dtype = np.dtype(array.dtype)
    plain = array.data[6:7] == b"\x01" and _C_ORDER in array.data[:offset]
    if not plain or len(array.data) != offset + dtype.itemsize * math.prod(array.shape):
        return array.numpy()
    return np.frombuffer(array.data, dtype, offset=offset).reshape(array.shape)


def unpack(content: RecordDict, name: str = "arrays") -> Weights:
    """Return the weights in one record of a message's content, read-only."""
    return from_record(content.array_records[name])


def number(content: RecordDict, name: str, default: float | None = None) -> float:
    """Return a number from any of the content's config or metric records."""
    records: list[Any] = [*content.config_records.values(), *content.metric_records.values()]
    for record in records:
        if isinstance(value := record.get(name), int | float):
            return value
    if default is None:
        raise KeyError(f"the message has no number {name!r}")
    return default


def prefixed(prefix: str, weights: Weights) -> Weights:
    return {prefix + name: array for name, array in weights.items()}


def under(prefix: str, weights: Weights) -> Weights:
    """Undo `prefixed`, dropping all other names."""
    return {n.removeprefix(prefix): a for n, a in weights.items() if n.startswith(prefix)}


def only(names: Collection[str], weights: Weights) -> Weights:
    return {name: array for name, array in weights.items() if name in names}


def without(names: Collection[str], weights: Weights) -> Weights:
    return {name: array for name, array in weights.items() if name not in names}


def added(sums: Weights, more: Weights) -> Weights:
    return {name: np.asarray(sums.get(name, 0) + array) for name, array in more.items()}


def cast_like(array: NDArray[Any], model: NDArray[Any]) -> NDArray[Any]:
    """Give an array its model's type back, so that a counter stays a whole number."""
    return np.asarray(array if model.dtype.kind == "f" else np.rint(array), dtype=model.dtype)


class RunningMean:
    """A weighted mean that holds one sum, however many models it takes in."""

    def __init__(self) -> None:
        self.total = 0.0
        self._sums: Weights = {}
        self._model: Weights = {}

    def add(self, weights: Weights, share: float) -> None:
        if not self._sums:
            self._model = weights
            self._sums = {name: np.zeros(array.shape) for name, array in weights.items()}
        for name, total in self._sums.items():
            total += np.multiply(weights[name], share, dtype=np.float64)
        self.total += share

    def result(self) -> Weights:
        return {n: cast_like(total / self.total, self._model[n]) for n, total in self._sums.items()}


def average(models: Iterable[tuple[Weights, float]]) -> Weights:
    """Return the mean of models, each given with its share."""
    mean = RunningMean()
    for weights, share in models:
        mean.add(weights, share)
    return mean.result()


def digest(weights: Weights) -> str:
    """Return the SHA-256 of names, types, shapes and values, in the order of the names."""
    sha = hashlib.sha256()
    for name in sorted(weights):
        array = weights[name]
        sha.update(f"{name}:{array.dtype}:{array.shape}".encode())
        sha.update(np.ascontiguousarray(array).data)
    return sha.hexdigest()


def require_finite(weights: Weights) -> Weights:
    for name, array in weights.items():
        if not np.isfinite(array).all():
            raise FloatingPointError(f"{name} holds NaN or infinity")
    return weights


def mismatch(weights: Weights, expected: Weights) -> str | None:
    """Say how weights differ from the expected ones in names, shapes or types."""
    if odd := set(weights) ^ set(expected):
        return f"its arrays have the wrong keys, such as {min(odd)!r}"
    for name, model in expected.items():
        got = weights[name]
        if (got.shape, got.dtype) != (model.shape, model.dtype):
            return f"{name} has shape {got.shape} {got.dtype}, not {model.shape} {model.dtype}"
    return None
