"""An engine, as the server sees it: how a run's clients are found and reached."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from flwr.app import Message, RecordDict
from pydantic import ValidationError

from fedcond.errors import RunError
from fedcond.partitions.dataset import Array
from fedcond.partitions.description import Description, Outlines
from fedcond.partitions.population import LARGE_FLEET, Population
from fedcond.partitions.randomness import generator
from fedcond_app.config.settings import RunSettings, Settings
from fedcond_app.data.simulation import populate
from fedcond_app.storage.run_folder import RunFolder
from fedcond_app.transport.messages import DESCRIBE, ClientMessage, RoundContext, text_of


@dataclass(frozen=True)
class LargeFleet:
    """A fleet of which only a sample is heard before round 1."""

    roster: Sequence[Description]
    seen: Array
    sample: list[int]
    fingerprint: str  # of all the data, since most clients never tell their own

    @classmethod
    def of(cls, population: Population, seed: int) -> "LargeFleet":
        training = generator(seed, "before round 1").permutation(np.flatnonzero(population.seen))
        sha, data = hashlib.sha256(), population.dataset
        for values in (data.x, data.y, data.owners):
            sha.update(b"" if values is None else np.ascontiguousarray(values).data)
        sample = sorted(training[:LARGE_FLEET].tolist())
        return cls(Outlines(population), population.seen, sample, sha.hexdigest())


class Engine(ABC):
    shares_disk: ClassVar[bool]  # whether clients see the server's files
    joining_keys: ClassVar[frozenset[str]] = frozenset()  # settings that newcomers may change
    server_device: ClassVar[str | None] = "cpu"  # None: as the settings say
    facts: Mapping[str, Any] = {}  # what the scenario wants reported
    notes: tuple[str, ...] = ()  # on reading the data, which only a simulation sees
    large_fleet: LargeFleet | None = None

    @abstractmethod
    def prepare(self, settings: RunSettings) -> RunSettings:
        """Return the settings with all that the data decides. Nothing is written yet."""

    def connected(self, folder: RunFolder) -> AbstractContextManager[None]:
        return nullcontext()

    @abstractmethod
    def meet(self, context: RoundContext) -> list[Description]:
        """Find out who is there."""

    def client_device(self, setting: str, context: RoundContext) -> str | None:
        """Return the kind of device that simulated clients use. Real sites choose their own."""
        return None

    def seat(self, roster: Sequence[Description]) -> None:  # noqa: B027
        """Learn the numbers that the run gives its clients."""

    def limit_work(self, at_once: int) -> bool:
        """Hand out no more at once, unless the user has chosen. Tell whether a CPU stays idle."""
        return False

    @abstractmethod
    def deliver(self, messages: Iterable[ClientMessage]) -> Iterator[tuple[ClientMessage, Message]]:
        """Yield each message with its reply or an error, in order, holding few at a time.

        A client answers its own messages one after another.
        """


class Simulation(Engine):
    """Stands in for the world that gives clients their data. No strategy can reach it."""

    shares_disk = True

    def prepare(self, settings: RunSettings) -> RunSettings:
        self._settings, self._population = populate(settings)
        self._count, self.facts = len(self._population.shares), self._population.facts
        self.notes = self._population.dataset.notes
        if self._count > LARGE_FLEET and settings.revision > 1 and isinstance(settings, Settings):
            self.large_fleet = LargeFleet.of(self._population, settings.seed)
        return self._settings

    def meet(self, context: RoundContext) -> list[Description]:
        heard = self.large_fleet.sample if self.large_fleet else range(self._count)
        replies = self.deliver(introductions(heard, context))
        return [read_description(reply, f"client {sent.client}") for sent, reply in replies]


def introductions(clients: Iterable[int], context: RoundContext) -> list[ClientMessage]:
    return [ClientMessage(Message(RecordDict(), node, DESCRIBE), context) for node in clients]


def read_description(reply: Message, sender: str) -> Description:
    if reply.has_error():
        raise RunError(f"{sender} cannot take part: {reply.error.reason}")
    try:
        return Description.model_validate_json(text_of(reply.content, "description"))
    except (KeyError, ValidationError):
        raise RunError(f"{sender} sent a malformed description of its data") from None
