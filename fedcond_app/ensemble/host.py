"""What a site does in an ensemble run."""

import json
import threading
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Message

from fedcond.errors import one_line
from fedcond.partitions.population import Population
from fedcond.strategies.core.weights import Weights, prefixed, to_record, unpack
from fedcond.strategies.ensemble.interface import Rows, SiteData
from fedcond.strategies.ensemble.trees import as_array, grow, predictions
from fedcond_app.ensemble import saved, scoring
from fedcond_app.ensemble.data import tree_inputs, validation_split
from fedcond_app.ensemble.settings import EnsembleSettings
from fedcond_app.hosting.parcels import DESCRIBE, Parcel, failure, text_of, text_record
from fedcond_app.hosting.resident import describe
from fedcond_app.learning.schema import Schema
from fedcond_app.storage.files import read_arrays, write_arrays
from fedcond_app.storage.run_folder import RunFolder


class TreeHost:
    def __init__(
        self, settings: EnsembleSettings, population: Population, folder: RunFolder
    ) -> None:
        self._settings, self._population, self._folder = settings, population, folder
        self._sites: dict[int, _Site] = {}
        self._lock = threading.Lock()

    def handle(self, parcel: Parcel) -> Message:
        message, index = parcel.message, 0 if self._settings.deployed else parcel.client
        try:
            if message.metadata.message_type == DESCRIBE:
                described = describe(self._population, index).model_dump_json()
                return Message(text_record(description=described), reply_to=message)
            assert parcel.briefing.data_schema is not None
            with self._lock:
                given = (self._settings, self._population, index, parcel.briefing.data_schema)
                site = self._sites.setdefault(index, _Site(*given, self._folder))
            step = getattr(site, f"on_{message.metadata.message_type.removeprefix('query.')}")
            details = json.loads(text_of(message.content, "details"))
            content = text_record()
            content["arrays"] = to_record(step(parcel.client, unpack(message.content), **details))
            return Message(content, reply_to=message)
        except Exception as error:
            return failure(message, one_line(error))


class _Files:
    """A `Store` whose values count at once, because an ensemble has no rounds."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, name: str) -> Weights | None:
        return read_arrays(file) if (file := self._file(name)).exists() else None

    def put(self, name: str, weights: Weights) -> None:
        write_arrays(self._file(name), weights)

    def _file(self, name: str) -> Path:
        return self._folder / f"{name.encode().hex()}.safetensors"


class _Site:
    def __init__(
        self,
        settings: EnsembleSettings,
        population: Population,
        index: int,
        schema: Schema,
        folder: RunFolder,
    ) -> None:
        self._settings, self._population, self._index = settings, population, index
        self._schema, self._folder = schema, folder

    @cached_property
    def _parts(self) -> tuple[Rows, Rows]:
        samples = self._population.train(self._index)
        x = tree_inputs(self._schema, self._schema.inputs(samples))
        train, validation = validation_split(self._population, self._index, self._settings)
        return Rows(x[train], samples.y[train]), Rows(x[validation], samples.y[validation])

    def on_grow(self, seat: int, arrays: Weights) -> Weights:
        train, groups = self._parts[0], self._population.test(self._index).groups
        present = np.maximum((~np.isnan(train.x)).sum(axis=0), 1)
        return {
            "model": as_array(grow(train.x, train.y, self._settings.growth)),
            "centroid": np.nansum(train.x, axis=0, dtype=float) / present,
            "labels": np.array([len(train.y), train.y.mean(), train.y.var()]),
            "test_groups": np.array(0 if groups is None else len(np.unique(groups))),
        }

    def on_measure(
        self, seat: int, arrays: Weights, names: list[str], centre: float, spread: float
    ) -> Weights:
        rows = self._parts[1]
        members = predictions(saved.unpack(arrays).models, rows.x)
        measured: Weights = {}
        for place, name in enumerate(names):
            own = self._settings.combiner(name).measure(members, rows.y, centre, spread)
            measured |= prefixed(f"{place}/", own)
        return measured

    def on_ask(self, seat: int, arrays: Weights, name: str) -> Weights:
        store = _Files(self._folder.client(self._index) / name.encode().hex()[:200])
        site = SiteData(*self._parts, store, self._settings.growth, not self._settings.deployed)
        return self._settings.combiner(name).answer(site, arrays)

    def on_score(self, seat: int, arrays: Weights, names: list[str], by_group: bool) -> Weights:
        settings, validation = self._settings, self._parts[1]
        test = self._population.test(self._index)
        x = tree_inputs(self._schema, self._schema.inputs(test))
        units = scoring.units_of(len(x), test.groups if by_group else None, settings.seed)
        threshold = None if settings.threshold == "none" else settings.threshold
        scores: Weights = {}
        for place, name in enumerate(names):
            combiner, combination = settings.combiner(name), saved.unpack(arrays, place)
            errors = np.abs(combiner.predict(combination, validation.x, seat) - validation.y)
            started = time.thread_time()
            predicted = combiner.predict(combination, x, seat)
            seconds = time.thread_time() - started
            reach = combiner.half_width(combination.state)
            own = scoring.site_sums(predicted, test.y, units, threshold, reach)
            own |= {
                "validation": np.array([len(errors), errors.sum()]),
                "seconds": np.array(seconds),
            }
            scores |= prefixed(f"{place}/", own)
        return scores

    def on_keep(self, seat: int, arrays: Weights, **card: Any) -> Weights:
        name = self._population.shares[self._index].name
        saved.save(self._folder, arrays, self._settings, self._schema, site=name, **card)
        return {}
