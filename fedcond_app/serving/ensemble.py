"""Predictions from a saved combination of trees."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fedcond.errors import InputError, suggestion
from fedcond.strategies.ensemble.packing import unpack_combination
from fedcond_app.config.ensemble import EnsembleSettings
from fedcond_app.data.ensemble import tree_inputs
from fedcond_app.serving.inputs import read_inputs
from fedcond_app.storage.card import Card
from fedcond_app.storage.files import read_arrays
from fedcond_app.storage.run_folder import RunFolder


@dataclass(frozen=True)
class EnsembleModel:
    folder: RunFolder
    card: Card
    settings: EnsembleSettings
    site: str | None
    training_steps, labelled = 0, True

    def predict(self, source: str | Path) -> pd.DataFrame:
        card, site, schema = self.card, self.site, self.card.data_schema
        if site is not None and site not in card.sites:
            raise InputError(f"the run has no site {site!r}; {suggestion(site, card.sites)}")
        combiner = self.settings.combiner(card.method)
        combination = unpack_combination(read_arrays(self.folder.weights))
        names, x = read_inputs(Path(source), self.settings, schema)
        try:
            place = None if site is None else card.sites.index(site)
            values = combiner.predict(combination, tree_inputs(schema, x), place)
        except ValueError as error:
            raise InputError(f"{card.method}: {error}") from None
        frame = pd.DataFrame({"input": names, "prediction": values})
        if (reach := combiner.half_width(combination.state)) is not None:
            frame = frame.assign(low=values - reach, high=values + reach)
        if self.settings.threshold != "none":
            frame = frame.assign(alarm=values >= self.settings.threshold)
        return frame

    def export(self, path: str | Path) -> None:
        raise InputError("export writes PyTorch models; `fedcond predict` serves an ensemble")
