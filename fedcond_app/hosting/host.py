"""A host answers the messages of the clients that it holds. Every engine runs this code."""

import logging
import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable, Mod

from fedcond.errors import one_line
from fedcond.partitions.population import Population
from fedcond_app.config.settings import Settings
from fedcond_app.hosting.parcels import DESCRIBE, REWIND, Briefing, Parcel, failure, text_record
from fedcond_app.hosting.resident import Resident
from fedcond_app.storage.run_folder import RunFolder

if TYPE_CHECKING:
    from fedcond_app.hosting.work import Work

_LOG = logging.getLogger("fedcond")


class Host:
    """Holds a whole simulated population, or a site's single client."""

    def __init__(
        self,
        settings: Settings,
        population: Population,
        folder: RunFolder,
        mods: Sequence[Mod] = (),
    ) -> None:
        self.settings, self._folder, self._mods = settings, folder, mods
        self._population = population
        self._residents = [
            Resident(population, index, settings, folder) for index in range(len(population.shares))
        ]
        self.cancelled = threading.Event()
        self._lock = threading.Lock()
        self._work: Work | None = None

    def handle(self, parcel: Parcel) -> Message:
        """Return the client's reply, or its error as a reply."""
        call: ClientAppCallable = partial(self._answer, parcel.briefing)
        for mod in reversed(self._mods):
            call = partial(_through, mod, call)
        context = Context(0, parcel.client, {"partition-id": parcel.client}, RecordDict(), {})
        try:
            return call(parcel.message, context)
        except Exception as error:
            _LOG.debug("client %s failed", parcel.client, exc_info=True)
            return failure(parcel.message, one_line(error))

    def _answer(self, briefing: Briefing, message: Message, context: Context) -> Message:
        resident = self._residents[0 if self.settings.deployed else context.node_id]
        kind = message.metadata.message_type
        if kind == DESCRIBE:
            described = text_record(description=resident.describe().model_dump_json())
            return Message(described, reply_to=message)
        resident.check_identity(briefing)
        if kind == REWIND:
            return Message(text_record(damage=resident.rewind(briefing.round)), reply_to=message)
        answer = partial(self._work_for(briefing).answer, resident, briefing)
        if kind == MessageType.TRAIN and _asks_for_clipping(message):
            from flwr.clientapp.mod import fixedclipping_mod

            return fixedclipping_mod(message, context, lambda inner, _: answer(inner))
        return answer(message)

    def _work_for(self, briefing: Briefing) -> "Work":
        from fedcond_app.hosting.work import Work  # imports torch, which introductions do without

        assert briefing.data_schema is not None
        with self._lock:
            if self._work is None:
                self._work = Work(
                    self.settings,
                    briefing.data_schema,
                    self._population,
                    self._folder,
                    self.cancelled,
                )
            return self._work


def _through(mod: Mod, call: ClientAppCallable, message: Message, context: Context) -> Message:
    return mod(message, context, call)


def _asks_for_clipping(message: Message) -> bool:
    return any("clipping_norm" in config for config in message.content.config_records.values())
