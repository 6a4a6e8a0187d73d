"""What a client does in an ensemble run."""

import json
import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.app import Message

from fedcond.partitions.schema import Schema
from fedcond.strategies.core.weights import Weights, prefixed, to_record, unpack
from fedcond.strategies.ensemble.interface import Rows, SiteData
from fedcond.strategies.ensemble.packing import unpack_combination
from fedcond.strategies.ensemble.trees import as_array, grow, predictions
from fedcond_app.client.state import ClientState
from fedcond_app.config.ensemble import EnsembleSettings
from fedcond_app.data.ensemble import tree_inputs, validation_split
from fedcond_app.learning import ensemble_scores
from fedcond_app.storage.card import Card
from fedcond_app.storage.files import write_arrays
from fedcond_app.transport.messages import RoundContext, text_of, text_record


class EnsembleRunner:
    def __init__(self, settings: EnsembleSettings, schema: Schema) -> None:
        self._settings, self._schema = settings, schema
        self._sites: dict[int, _Site] = {}

    def answer(self, client: ClientState, context: RoundContext, message: Message) -> Message:
        site = self._sites.get(client.index) or self._new_site(client)
        site = replace(site, node=message.metadata.dst_node_id, round=context.round)
        step = getattr(site, f"on_{message.metadata.message_type.removeprefix('query.')}")
        details, content = json.loads(text_of(message.content, "details")), text_record()
        content["arrays"] = to_record(step(unpack(message.content), **details))
        return Message(content, reply_to=message)

    def _new_site(self, client: ClientState) -> "_Site":
        samples = client.population.train(client.index)
        x = tree_inputs(self._schema, self._schema.inputs(samples))
        parts = validation_split(client.population, client.index, self._settings)
        train, validation = (Rows(x[rows], samples.y[rows]) for rows in parts)
        site = _Site(self._settings, self._schema, client, train, validation)
        return self._sites.setdefault(client.index, site)


@dataclass(frozen=True)
class _Site:
    settings: EnsembleSettings
    schema: Schema
    client: ClientState
    train: Rows
    validation: Rows
    node: int = 0
    round: int = 0  # each combiner has one

    def on_grow(self, arrays: Weights) -> Weights:
        train, groups = self.train, self.client.population.test(self.client.index).groups
        present = np.maximum((~np.isnan(train.x)).sum(axis=0), 1)
        return {
            "model": as_array(grow(train.x, train.y, self.settings.growth)),
            "centroid": np.nansum(train.x, axis=0, dtype=float) / present,
            "labels": np.array([len(train.y), train.y.mean(), train.y.var()]),
            "test_groups": np.array(0 if groups is None else len(np.unique(groups))),
        }

    def on_measure(
        self, arrays: Weights, names: list[str], centre: float, spread: float
    ) -> Weights:
        members = predictions(unpack_combination(arrays).models, self.validation.x)
        measured: Weights = {}
        for place, name in enumerate(names):
            own = self.settings.combiner(name).measure(members, self.validation.y, centre, spread)
            measured |= prefixed(f"{place}/", own)
        return measured

    def on_ask(self, arrays: Weights, name: str) -> Weights:
        # Within its round a combiner reads what it has just put, and nothing of another's.
        store = self.client.store(f"{self.round}-").at(self.round, self.round)
        simulated = self.client.engine.shares_data
        site = SiteData(self.train, self.validation, store, self.settings.growth, simulated)
        return self.settings.combiner(name).answer(site, arrays)

    def on_score(self, arrays: Weights, names: list[str], by_group: bool) -> Weights:
        settings, validation = self.settings, self.validation
        test = self.client.population.test(self.client.index)
        x = tree_inputs(self.schema, self.schema.inputs(test))
        units = ensemble_scores.units_of(len(x), test.groups if by_group else None, settings.seed)
        threshold = None if settings.threshold == "none" else settings.threshold
        scores: Weights = {}
        for place, name in enumerate(names):
            combiner, combination = settings.combiner(name), unpack_combination(arrays, place)
            errors = np.abs(combiner.predict(combination, validation.x, self.node) - validation.y)
            started = time.thread_time()
            predicted = combiner.predict(combination, x, self.node)
            seconds = time.thread_time() - started
            reach = combiner.half_width(combination.state)
            own = ensemble_scores.site_sums(predicted, test.y, units, threshold, reach)
            own["validation"] = np.array([len(errors), errors.sum()])
            scores |= prefixed(f"{place}/", own | {"seconds": np.array(seconds)})
        return scores

    def on_keep(self, arrays: Weights, **chosen: Any) -> Weights:
        config, name = self.settings.as_config(), self.client.share.name
        write_arrays(self.client.folder.weights, arrays, durable=True)
        Card(settings=config, data_schema=self.schema, site=name, **chosen).write(
            self.client.folder
        )
        return {}
