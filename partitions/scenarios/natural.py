"""Clients that the data itself names: a column, a folder or a file each."""

import numpy as np

from fedcond.errors import InputError
from fedcond.partitions.dataset import Array, Dataset
from fedcond.partitions.population import Population, Share
from fedcond.partitions.scenarios.dealing import FEWEST_TRAINING_SAMPLES, Request


def natural(dataset: Dataset, request: Request, *, unseen: list[str] | None = None) -> Population:
    """Each client splits its own samples. `unseen` names clients that never train."""
    if dataset.owners is None:
        raise InputError(
            "shift=natural needs data that names its clients: "
            "a client-column, or a folder with a file or a folder for each"
        )
    names = dataset.owner_names
    idle = _unseen_names(names, request, unseen)
    by_owner = np.argsort(dataset.owners, kind="stable")
    ends = np.cumsum(np.bincount(dataset.owners, minlength=len(names)))
    shares = [
        Share(name, 0, name not in idle, *_split(dataset, request, name, rows))
        for name, rows in zip(names, np.split(by_owner, ends[:-1]), strict=True)
    ]
    return Population(dataset, tuple(sorted(shares, key=lambda s: not s.seen)), dataset.classes)


def _unseen_names(names: tuple[str, ...], request: Request, named: list[str] | None) -> set[str]:
    if strangers := set(named or ()) - set(names):
        raise InputError(f"shift-args: the data has no client named {min(strangers)!r}")
    count = len(set(named)) if named else request.unseen_clients or 0
    if count >= len(names):
        raise InputError(f"{count} unseen clients leave none of the data's {len(names)} to train")
    return set(named or request.rng("unseen").permutation(names)[:count].tolist())


def _split(dataset: Dataset, request: Request, name: str, rows: Array) -> tuple[Array, Array]:
    # Keyed by name, so that a deployed site makes the same split without knowing the others.
    rng = request.rng("split", name)
    if dataset.is_test is not None and dataset.is_test[rows].any():
        train, test = rows[~dataset.is_test[rows]], rows[dataset.is_test[rows]]
    else:
        groups = None if dataset.groups is None else dataset.groups[rows]
        try:
            kept, held = request.hold_out(dataset.y[rows], groups, rng)
        except InputError as error:
            raise InputError(f"client {name!r}: {error}") from None
        train, test = rows[kept], rows[held]
    if len(train) < FEWEST_TRAINING_SAMPLES:
        raise InputError(f"client {name!r} has {len(train)} training sample(s), and needs two")
    return (
        _at_most(train, request.samples_per_client, rng),
        _at_most(test, request.test_samples_per_client, rng),
    )


def _at_most(rows: Array, count: int, rng: np.random.Generator) -> Array:
    return np.sort(rng.permutation(rows)[:count]) if count else rows
