"""Who holds which samples. Clients are lists of rows, so a thousand cost little memory."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedcond.partitions.dataset import Array, Dataset, Samples, rows_of


@dataclass(frozen=True)
class Share:
    """One client's rows of the data set, and how its view of them is shifted."""

    name: str
    cluster: int
    seen: bool  # an unseen client never takes part in training
    train: Array
    test: Array
    angle: float = 0.0
    relabel: tuple[int, ...] | None = None  # the client's label for each class


@dataclass(frozen=True)
class Population:
    """Every client of a simulation, training clients first."""

    dataset: Dataset
    shares: tuple[Share, ...]
    classes: tuple[str, ...]
    facts: dict[str, Any] = field(default_factory=dict)  # what the scenario wants reported

    @property
    def clusters(self) -> int:
        return len({share.cluster for share in self.shares})

    def train(self, client: int) -> Samples:
        return self.view(client, self.shares[client].train)

    def test(self, client: int) -> Samples:
        return self.view(client, self.shares[client].test)

    def view(self, client: int, rows: Array) -> Samples:
        """Return rows of the data set as this client sees them."""
        share, data = self.shares[client], self.dataset
        x, y = np.asarray(data.x[rows]), np.asarray(data.y[rows])
        if share.angle:
            x = _rotate(x, share.angle)
        if share.relabel is not None:
            y = np.asarray(share.relabel, dtype=np.int64)[y]
        groups, order = rows_of(data.groups, rows), rows_of(data.order, rows)
        return Samples(x, y, self.classes, data.columns, groups, order)


def _rotate(images: Array, angle: float) -> Array:
    square = images.shape[1] == images.shape[2]
    if angle % (90 if square else 180) == 0:
        return np.ascontiguousarray(np.rot90(images, int(angle // 90), axes=(1, 2)))
    from scipy import ndimage

    turned: Array = ndimage.rotate(images, angle, axes=(1, 2), reshape=False, order=1)
    return turned
