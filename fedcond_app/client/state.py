"""One client on its host: its data and its folder."""

import hashlib
from functools import cached_property
from pathlib import Path

import numpy as np

from fedcond.errors import InputError
from fedcond.partitions.dataset import Array, Samples
from fedcond.partitions.description import Description, describe
from fedcond.partitions.disclosure import Screen, bare, common_rows
from fedcond.partitions.population import Population
from fedcond.partitions.schema import Schema
from fedcond.strategies.core.weights import Weights
from fedcond_app.client.engine import ClientEngine
from fedcond_app.config.base import read_list
from fedcond_app.config.settings import RunSettings
from fedcond_app.storage.files import DamagedError, read_json, write_arrays, write_json
from fedcond_app.storage.run_folder import RunFolder
from fedcond_app.storage.store import DiskStore
from fedcond_app.transport.messages import RoundContext


class ClientState:
    def __init__(
        self, engine: ClientEngine, population: Population, index: int, folder: RunFolder
    ) -> None:
        self.engine, self.population, self.folder = engine, population, folder
        self.index, self.share = index, population.shares[index]
        self.durable = not engine.shares_disk
        self._checked = False
        self.trained_alone = self.has_files = False
        self.kept: Weights = {}

    def describe(self, settings: RunSettings) -> tuple[Description, list[str]]:
        """Return what the client tells the server, and what a real site withholds from that."""
        told, real = (
            describe(self.population, self.index, self.fingerprint),
            not self.engine.shares_data,
        )
        told = told.model_copy(update={"own_model": True}) if self.engine.own_model else told
        if settings.schema_:
            return bare(told), []
        if not real and self.population.dataset.owners is None:
            return told, []
        declared = read_list(settings.categorical_columns, "categorical-columns")
        screen = Screen(settings.least_count, declared, classes_are_given=bool(settings.label_map))
        train, rows = (
            self.population.train(self.index),
            np.hstack([self.share.train, self.share.test]),
        )
        passed = screen.passed(told, train, self.population.view(self.index, rows))
        if real:
            return passed, screen.notes
        held = tuple(train.classes[label] for label in np.unique(train.y)) if train.classes else ()
        return told.model_copy(
            update={"held_classes": held, "would_withhold": bool(screen.notes)}
        ), []

    def require_fitting(self, schema: Schema) -> None:
        for samples in (self.population.train(self.index), self.population.test(self.index)):
            schema.inputs(samples)
            schema.labels(samples)

    def open_rows(self, samples: Samples, settings: RunSettings) -> Array:
        """Return the rows that may show in what this client sends in the clear."""
        if self.engine.shares_data:
            return np.arange(len(samples))
        return common_rows(samples, settings.least_count)

    @cached_property
    def fingerprint(self) -> str:
        data, share = self.population.dataset, self.share
        sha = hashlib.sha256(f"{data.classes}{data.columns}{share.angle}{share.relabel}".encode())
        for rows in (share.train, share.test):
            sha.update(np.ascontiguousarray(data.x[rows]).data)
            sha.update(np.ascontiguousarray(data.y[rows]).data)
        return sha.hexdigest()

    def with_notes(self, schema: Schema) -> Schema:
        """Notes may quote the data, so a site adds its own to its own copy alone."""
        return schema.model_copy(update={"notes": self.population.dataset.notes + schema.notes})

    def keep_misses(self, misses: Weights) -> None:
        """Keep how far off the final model is on the tests, for its sets and intervals."""
        write_arrays(self.folder.calibration(self.index), misses, durable=self.durable)

    def keep(self, misses: Weights, statistic: Array | None) -> None:
        """Keep what serving needs. A simulation's server does so for all, in one file."""
        if self.engine.shares_disk:
            self.kept = misses if statistic is None else misses | {"statistic": statistic}
        else:
            self.keep_misses(misses)

    @cached_property
    def _states(self) -> Path:
        return self.folder.client(self.index) / "state"

    def store(self, prefix: str = "") -> DiskStore:
        return DiskStore(self._states, prefix, durable=self.durable)

    def rewind(self, completed: int) -> str:
        """Return the state to the end of a round, or else say what is damaged."""
        try:
            self.store().rewind(completed)
        except DamagedError as error:
            return str(error)
        return ""

    def check_identity(self, context: RoundContext) -> None:
        """Tie the folder to this data, so that a restarted node is the same client or says not."""
        if self._checked or (self.engine.shares_disk and not context.took_part):
            return
        if not (file := self.folder.client(self.index) / "client.json").exists():
            if context.took_part:
                raise InputError("its state folder has lost the files of this run")
            self.claim_folder()
        elif read_json(file)["fingerprint"] != self.fingerprint:
            raise InputError("its data has changed since this run began")
        self._checked = True

    def claim_folder(self) -> None:
        """A simulated client does so only once it has state to lose."""
        if (
            not self.has_files
            and not (file := self.folder.client(self.index) / "client.json").exists()
        ):
            identity = {"name": self.share.name, "fingerprint": self.fingerprint}
            write_json(file, identity, durable=self.durable)
        self.has_files = True
