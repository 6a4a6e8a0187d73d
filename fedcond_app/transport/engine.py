"""An engine, as the server sees it: how a run's clients are found and reached."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from flwr.app import Message, RecordDict
from pydantic import ValidationError

from fedcond.errors import RunError
from fedcond.partitions.description import Description
from fedcond_app.config.settings import RunSettings
from fedcond_app.data.simulation import populate
from fedcond_app.storage.run_folder import RunFolder
from fedcond_app.transport.messages import DESCRIBE, ClientMessage, RoundContext, text_of


class Engine(ABC):
    shares_disk: ClassVar[bool]  # whether clients see the server's files
    joining_keys: ClassVar[frozenset[str]] = frozenset()  # settings that newcomers may change
    server_device: ClassVar[str | None] = "cpu"  # None: as the settings say
    facts: Mapping[str, Any] = {}  # what the scenario wants reported
    notes: tuple[str, ...] = ()  # on reading the data, which only a simulation sees

    @abstractmethod
    def prepare(self, settings: RunSettings) -> RunSettings:
        """Return the settings with all that the data decides. Nothing is written yet."""

    def connected(self, folder: RunFolder) -> AbstractContextManager[None]:
        return nullcontext()

    @abstractmethod
    def meet(self, context: RoundContext) -> list[Description]:
        """Find out who is there."""

    def seat(self, roster: Sequence[Description]) -> None:  # noqa: B027
        """Learn the numbers that the run gives its clients."""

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
        return self._settings

    def meet(self, context: RoundContext) -> list[Description]:
        replies = self.deliver(introductions(self._count, context))
        return [read_description(reply, f"client {sent.client}") for sent, reply in replies]


def introductions(count: int, context: RoundContext) -> list[ClientMessage]:
    return [ClientMessage(Message(RecordDict(), node, DESCRIBE), context) for node in range(count)]


def read_description(reply: Message, sender: str) -> Description:
    if reply.has_error():
        raise RunError(f"{sender} cannot take part: {reply.error.reason}")
    try:
        return Description.model_validate_json(text_of(reply.content, "description"))
    except (KeyError, ValidationError):
        raise RunError(f"{sender} sent a malformed description of its data") from None
