"""A client's work under several methods, in turns so short that a busy machine slows all alike."""

import time
from collections.abc import Sequence

import numpy as np

from fedcond.partitions.dataset import Array
from fedcond.partitions.schema import agreed_schema
from fedcond_app.config.settings import Settings
from fedcond_app.data.simulation import simulate
from fedcond_app.learning.machine import one_thread_each
from fedcond_app.learning.setup import ModelSetup
from fedcond_app.learning.statistics import scaled


def client_seconds(settings: Settings, methods: Sequence[str]) -> Array:
    """Return by client and method the time of its statistic and of all its rounds' training."""
    _, population = simulate(settings)
    clients = range(len(population.shares))
    schema = agreed_schema(population, standardize=settings.standardize)
    setups = [ModelSetup(settings.replacing(method=method), schema) for method in methods]
    seconds = np.zeros((len(clients), len(methods)))
    with one_thread_each():
        for client in clients:
            samples = population.train(client)
            x, y = schema.inputs(samples), schema.labels(samples)
            for place in np.roll(np.arange(len(methods)), client):
                setup, started = setups[place], time.perf_counter()
                vector = scaled(setup.summarise(x, y), None) if setup.statistic else None
                summarised = time.perf_counter()
                setup.learner(x, y, vector).train(setup.start)
                a_round = time.perf_counter() - summarised
                seconds[client, place] = summarised - started + settings.rounds * a_round
    return seconds
