"""Combinations in messages and on disk, and predictions from a saved one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedcond.errors import InputError, suggestion
from fedcond.strategies.core.weights import Weights, prefixed, under
from fedcond.strategies.ensemble.interface import Combination
from fedcond.strategies.ensemble.trees import as_array
from fedcond_app.ensemble.data import tree_inputs
from fedcond_app.ensemble.settings import EnsembleSettings
from fedcond_app.learning.schema import Schema
from fedcond_app.serving.inputs import read_inputs
from fedcond_app.storage.files import read_arrays, read_json, write_arrays, write_json
from fedcond_app.storage.run_folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd

KIND = "ensemble"


def pack(combinations: Sequence[Combination]) -> Weights:
    """A model that several combinations use is held once."""
    pool = {m: at for at, m in enumerate(dict.fromkeys(m for c in combinations for m in c.models))}
    packed = {f"pool/{at}": as_array(model) for model, at in pool.items()}
    for place, combination in enumerate(combinations):
        packed |= prefixed(f"{place}/state/", combination.state)
        packed[f"{place}/models"] = np.array([pool[m] for m in combination.models], dtype=np.int64)
    return packed


def unpack(packed: Weights, place: int = 0) -> Combination:
    models = tuple(packed[f"pool/{at}"].tobytes() for at in packed[f"{place}/models"])
    return Combination(under(f"{place}/state/", packed), models)


def save(
    folder: RunFolder, packed: Weights, settings: EnsembleSettings, schema: Schema, **card: Any
) -> None:
    write_arrays(folder.weights, packed, durable=True)
    entries = {"kind": KIND, "settings": settings.as_config(), "data_schema": schema.model_dump()}
    write_json(folder.card, entries | card, durable=True)


def predict(
    folder: RunFolder, source: Path, site: str | None, reading: Mapping[str, Any]
) -> "pd.DataFrame":
    import pandas as pd

    card = read_json(folder.card)
    name, sites, site = card["method"], card["sites"], site or card.get("site")
    if site is not None and site not in sites:
        raise InputError(f"the run has no site {site!r}; {suggestion(site, sites)}")
    settings = EnsembleSettings.parse(card["settings"]).for_new_files(reading)
    schema, combiner = Schema.model_validate(card["data_schema"]), settings.combiner(name)
    combination = unpack(read_arrays(folder.weights))
    names, x = read_inputs(source, settings, schema)
    try:
        place = None if site is None else sites.index(site)
        values = combiner.predict(combination, tree_inputs(schema, x), place)
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None
    frame = pd.DataFrame({"input": names, "prediction": values})
    if (reach := combiner.half_width(combination.state)) is not None:
        frame = frame.assign(low=values - reach, high=values + reach)
    if settings.threshold != "none":
        frame = frame.assign(alarm=values >= settings.threshold)
    return frame
