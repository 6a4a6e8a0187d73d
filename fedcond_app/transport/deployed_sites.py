"""Messages to deployed sites: one client on each SuperNode, known by its name."""

import time
from collections.abc import Iterable, Iterator, Sequence

from flwr.app import Message
from flwr.serverapp import Grid

from fedcond.errors import InputError, RunError
from fedcond.partitions.description import Description
from fedcond.partitions.names import natural_order
from fedcond_app.config.settings import SITE_COUNT_KEYS, RunSettings
from fedcond_app.transport.engine import Engine, introductions, read_description
from fedcond_app.transport.messages import ClientMessage, RoundContext
from fedcond_app.transport.shipping import collect, ship

_POLL_SECONDS = 0.3


class DeployedSites(Engine):
    shares_disk = False
    joining_keys = SITE_COUNT_KEYS

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._node_by_name: dict[str, int] = {}
        self._asked: set[int] = set()
        self._names: Sequence[str] = ()

    def prepare(self, settings: RunSettings) -> RunSettings:
        self._expected, self._timeout = settings.clients + settings.named_unseen, settings.timeout
        return settings

    def meet(self, context: RoundContext) -> list[Description]:
        """Wait for the sites, and return them as a simulation would order them."""
        deadline = time.monotonic() + self._timeout
        while len(nodes := sorted(self._grid.get_node_ids())) < self._expected:
            if time.monotonic() > deadline:
                raise RunError(
                    f"only {len(nodes)} of {self._expected} sites joined within {self._timeout:g} s"
                )
            time.sleep(_POLL_SECONDS)
        found: dict[str, Description] = {}
        for node, reply in self._ask_who(nodes, context):
            description = read_description(reply, f"node {node}")
            if found.setdefault(description.name, description) is not description:
                raise InputError(
                    f"two sites are called {description.name!r}: give each its own name"
                )
            self._node_by_name[description.name] = node
        return sorted((found[name] for name in natural_order(found)), key=lambda d: not d.seen)

    def seat(self, roster: Sequence[Description]) -> None:
        self._names = [description.name for description in roster]

    def deliver(self, messages: Iterable[ClientMessage]) -> Iterator[tuple[ClientMessage, Message]]:
        listed = list(messages)
        if not listed:
            return
        online = set(self._grid.get_node_ids())
        self._recognise(sorted(online - self._asked), listed[0].context)
        node_of = {c: self._node_by_name[name] for c, name in enumerate(self._names)}
        reachable = {client: node for client, node in node_of.items() if node in online}
        shipment = ship(self._grid, listed, reachable, self._timeout)
        collect(self._grid, shipment, self._timeout, _POLL_SECONDS)
        for place, sent in enumerate(listed):
            yield sent, shipment.replies.pop(place)

    def _recognise(self, strangers: list[int], context: RoundContext) -> None:
        """Without authentication, a restarted node comes back under a new id."""
        for node, reply in self._ask_who(strangers, context):
            try:
                name = read_description(reply, f"node {node}").name
            except RunError:
                continue
            if name in self._node_by_name:
                self._node_by_name[name] = node

    def _ask_who(self, nodes: list[int], context: RoundContext) -> list[tuple[int, Message]]:
        self._asked.update(nodes)
        messages = introductions(len(nodes), context)
        shipment = ship(self._grid, messages, dict(enumerate(nodes)), self._timeout)
        collect(self._grid, shipment, self._timeout, _POLL_SECONDS)
        return [(node, shipment.replies[place]) for place, node in enumerate(nodes)]
