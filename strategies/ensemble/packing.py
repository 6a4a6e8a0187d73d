"""Combinations as arrays, for messages and files."""

from collections.abc import Sequence

import numpy as np

from fedcond.strategies.core.weights import Weights, prefixed, under
from fedcond.strategies.ensemble.interface import Combination
from fedcond.strategies.ensemble.trees import as_array


def pack_combinations(combinations: Sequence[Combination]) -> Weights:
    """A model that several combinations use is held once."""
    pool = {m: at for at, m in enumerate(dict.fromkeys(m for c in combinations for m in c.models))}
    packed = {f"pool/{at}": as_array(model) for model, at in pool.items()}
    for place, combination in enumerate(combinations):
        packed |= prefixed(f"{place}/state/", combination.state)
        packed[f"{place}/models"] = np.array([pool[m] for m in combination.models], dtype=np.int64)
    return packed


def unpack_combination(packed: Weights, place: int = 0) -> Combination:
    models = tuple(packed[f"pool/{at}"].tobytes() for at in packed[f"{place}/models"])
    return Combination(under(f"{place}/state/", packed), models)
