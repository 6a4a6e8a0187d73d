"""Labelled samples, before anyone owns them."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Column:
    """A table's column. A categorical one holds positions in `categories`."""

    name: str
    categories: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Dataset:
    """Images (samples, height, width, channels) or rows (samples, columns), with labels.

    `y` holds positions in `classes`. Missing values in rows are NaN.
    """

    x: Array
    y: Array
    classes: tuple[str, ...]
    columns: tuple[Column, ...] = ()
    is_test: Array | None = None  # the source's own test split
    owners: Array | None = None  # positions in `owner_names`, where the source names clients
    owner_names: tuple[str, ...] = ()
    groups: Array | None = None  # samples that no split may part
    superclass_of: tuple[int, ...] = ()  # by class, positions in `superclasses`
    superclasses: tuple[str, ...] = ()

    @property
    def is_images(self) -> bool:
        return self.x.ndim == 4


@dataclass(frozen=True)
class Samples:
    """One client's training or test data."""

    x: Array
    y: Array
    classes: tuple[str, ...]
    columns: tuple[Column, ...] = ()
    groups: Array | None = None

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Array) -> "Samples":
        groups = None if self.groups is None else self.groups[rows]
        return Samples(self.x[rows], self.y[rows], self.classes, self.columns, groups)
