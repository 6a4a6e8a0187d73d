"""The data that a client trains a network on, with its statistic."""

from dataclasses import dataclass

import numpy as np
import torch

from fedcond.partitions.dataset import Array
from fedcond.partitions.randomness import generator
from fedcond.partitions.splits import task_rows
from fedcond_app.client.state import ClientState
from fedcond_app.learning.setup import ModelSetup
from fedcond_app.storage.files import DamagedError, read_arrays, write_arrays


@dataclass(frozen=True)
class TrainingData:
    """What is at hand during one of the run's `tasks`, in the agreed form and on the device."""

    x: torch.Tensor
    y: Array
    groups: Array | None
    order: Array | None
    classes_met: Array | None  # None where the data does not arrive in tasks
    statistic: Array | None
    validation: tuple[Array, Array] | None  # kept out of training, to choose a threshold on

    @classmethod
    def of(cls, client: ClientState, setup: ModelSetup, task: int) -> "TrainingData":
        settings, schema = setup.settings, setup.schema
        samples, met, validation = client.population.train(client.index), None, None
        if settings.tasks > 1:
            rng = generator(settings.seed, "tasks", client.share.name)
            labels = schema.labels(samples)
            rows, met = task_rows(labels, settings.tasks, task, settings.replay, rng)
            samples = samples.take(rows)
        if settings.chooses_threshold:
            samples, held = setup.set_aside(samples, client.share.name)
            validation = schema.inputs(held), schema.labels(held)
        x, y = schema.inputs(samples), schema.labels(samples)
        statistic = None if setup.statistic is None else _statistic(client, setup, task, x, y)
        inputs = torch.tensor(x, device=setup.device)
        return cls(inputs, y, samples.groups, samples.order, met, statistic, validation)

    def tests(self, client: ClientState, setup: ModelSetup) -> tuple[Array, Array]:
        """Return the client's test samples of the classes that it has met."""
        samples = client.population.test(client.index)
        x, y = setup.schema.inputs(samples), setup.schema.labels(samples)
        met = np.isin(y, self.classes_met) if self.classes_met is not None else None
        return (x[met], y[met]) if met is not None and met.any() else (x, y)


def _statistic(client: ClientState, setup: ModelSetup, task: int, x: Array, y: Array) -> Array:
    """Compute it once: other processes, and this client after a restart, find it on disk."""
    file = client.folder.statistic(client.index, task)
    try:
        return read_arrays(file)["statistic"]
    except DamagedError:
        statistic = setup.summarise(x, y)
    write_arrays(file, {"statistic": statistic}, durable=client.durable)
    return statistic
