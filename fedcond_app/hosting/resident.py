"""One client on its host: its data, its statistic and its folder."""

import hashlib
import threading
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedcond.errors import InputError
from fedcond.partitions.dataset import Array, Samples
from fedcond.partitions.population import Population
from fedcond.partitions.randomness import generator
from fedcond.partitions.splits import task_rows
from fedcond_app.config.settings import Settings
from fedcond_app.hosting.parcels import Briefing
from fedcond_app.learning.schema import Description, Schema, agree, summarise
from fedcond_app.storage.files import DamagedError, read_arrays, read_json, write_arrays, write_json
from fedcond_app.storage.run_folder import RunFolder
from fedcond_app.storage.store import DiskStore

if TYPE_CHECKING:
    from torch import Tensor

    from fedcond_app.learning.recipe import Recipe


@dataclass(frozen=True)
class TaskData:
    """The training data at hand during one task, in the agreed form and on the device."""

    x: "Tensor"
    y: Array
    groups: Array | None
    classes_met: Array | None  # None where the data does not arrive in tasks
    statistic: Array | None


def describe(population: Population, index: int, fingerprint: str = "") -> Description:
    share, train = population.shares[index], population.train(index)
    return Description(
        name=share.name,
        cluster=share.cluster,
        seen=share.seen,
        train_examples=len(train),
        test_examples=len(share.test),
        fingerprint=fingerprint,
        classes=train.classes,
        image_shape=train.x.shape[1:] if train.x.ndim == 4 else None,
        summaries=summarise(train),
    )


def agreed_schema(population: Population, settings: Settings) -> Schema:
    """Return the schema that a run over these clients would agree on."""
    descriptions = [describe(population, index) for index in range(len(population.shares))]
    return agree(descriptions, standardize=settings.standardize)


class Resident:
    def __init__(
        self, population: Population, index: int, settings: Settings, folder: RunFolder
    ) -> None:
        self._population, self._settings, self._folder = population, settings, folder
        self.index, self.share = index, population.shares[index]
        self._lock = threading.Lock()
        self._tasks: dict[int, TaskData] = {}
        self._checked = False

    def describe(self) -> Description:
        return describe(self._population, self.index, self.fingerprint)

    @cached_property
    def fingerprint(self) -> str:
        data, share = self._population.dataset, self.share
        sha = hashlib.sha256(f"{data.classes}{data.columns}{share.angle}{share.relabel}".encode())
        for rows in (share.train, share.test):
            sha.update(np.ascontiguousarray(data.x[rows]).data)
            sha.update(np.ascontiguousarray(data.y[rows]).data)
        return sha.hexdigest()

    def store(self) -> DiskStore:
        return DiskStore(self._folder.client(self.index) / "state", durable=self._settings.deployed)

    def rewind(self, completed: int) -> str:
        """Return the state to the end of a round, or else say what is damaged."""
        try:
            self.store().rewind(completed)
        except DamagedError as error:
            return str(error)
        return ""

    def check_identity(self, briefing: Briefing) -> None:
        """Tie the folder to this data, so that a restarted node is the same client or says not."""
        if self._checked:
            return
        file = self._folder.client(self.index) / "client.json"
        if file.exists():
            if read_json(file)["fingerprint"] != self.fingerprint:
                raise InputError("its data has changed since this run began")
        elif briefing.took_part:
            raise InputError("its state folder has lost the files of this run")
        else:
            identity = {"name": self.share.name, "fingerprint": self.fingerprint}
            write_json(file, identity, durable=self._settings.deployed)
        self._checked = True

    def task_data(self, recipe: "Recipe", task: int) -> TaskData:
        with self._lock:
            if task not in self._tasks:
                recent = {known: data for known, data in self._tasks.items() if known == task - 1}
                self._tasks = recent | {task: self._prepare(recipe, task)}
            return self._tasks[task]

    def test(self, recipe: "Recipe", classes_met: Array | None) -> tuple[Array, Array]:
        samples = self._population.test(self.index)
        x, y = recipe.schema.inputs(samples), recipe.schema.labels(samples)
        met = np.isin(y, classes_met) if classes_met is not None else None
        return (x[met], y[met]) if met is not None and met.any() else (x, y)

    def _prepare(self, recipe: "Recipe", task: int) -> TaskData:
        import torch

        settings, schema = self._settings, recipe.schema
        samples: Samples = self._population.train(self.index)
        met = None
        if settings.tasks > 1:
            rng = generator(settings.seed, "tasks", self.share.name)
            labels = schema.labels(samples)
            rows, met = task_rows(labels, settings.tasks, task, settings.replay, rng)
            samples = samples.take(rows)
        x, y = schema.inputs(samples), schema.labels(samples)
        statistic = None if recipe.statistic is None else self._statistic(recipe, task, x, y)
        return TaskData(torch.tensor(x, device=recipe.device), y, samples.groups, met, statistic)

    def _statistic(self, recipe: "Recipe", task: int, x: Array, y: Array) -> Array:
        """Compute it once: other processes, and this client after a restart, find it on disk."""
        file = self._folder.statistic(self.index, task)
        try:
            return read_arrays(file)["statistic"]
        except DamagedError:
            statistic = recipe.summarise(x, y)
        write_arrays(file, {"statistic": statistic}, durable=self._settings.deployed)
        return statistic
