"""Messages to deployed sites: one client on each SuperNode, known by its name."""

import time
from collections.abc import Iterable, Iterator, Sequence

from flwr.app import Message
from flwr.serverapp import Grid

from fedcond.errors import RunError, require_none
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
        self._known: dict[str, str] = {}  # each site's fingerprint

    def prepare(self, settings: RunSettings) -> RunSettings:
        self._expected, self._timeout = settings.clients + settings.named_unseen, settings.timeout
        return settings

    def meet(self, context: RoundContext) -> list[Description]:
        """Wait for the sites, and return them as a simulation would order them."""
        deadline = time.monotonic() + self._timeout
        replies: dict[int, Message] = {}
        # A node that goes away before it has answered is restarting, and is waited for.
        while len(replies) < self._expected:
            if time.monotonic() > deadline:
                joined = f"{len(set(self._grid.get_node_ids()))} of {self._expected}"
                raise RunError(f"only {joined} sites joined within {self._timeout:g} s")
            if len(nodes := set(self._grid.get_node_ids())) < self._expected:
                time.sleep(_POLL_SECONDS)
                continue
            replies |= self._ask_who(sorted(nodes - replies.keys()), context)
            online = set(self._grid.get_node_ids())
            replies = {node: reply for node, reply in replies.items() if node in online}
        found, faults = dict[str, Description](), []
        for node, reply in replies.items():
            try:
                description = read_description(reply, f"node {node}")
            except RunError as error:
                faults.append(str(error))
                continue
            if found.setdefault(description.name, description) is not description:
                faults.append(f"two sites are called {description.name!r}: give each its own name")
            self._node_by_name[description.name] = node
        self._known = {name: description.fingerprint for name, description in found.items()}
        self._asked = set(replies)
        require_none(faults)
        return sorted((found[name] for name in natural_order(found)), key=lambda d: not d.seen)

    def seat(self, roster: Sequence[Description]) -> None:
        self._names = [description.name for description in roster]

    def deliver(self, messages: Iterable[ClientMessage]) -> Iterator[tuple[ClientMessage, Message]]:
        listed = list(messages)
        if not listed:
            return
        online = set(self._grid.get_node_ids())
        self._recognise(online, listed[0].context)
        node_of = {c: self._node_by_name[name] for c, name in enumerate(self._names)}
        reachable = {client: node for client, node in node_of.items() if node in online}
        shipment = ship(self._grid, listed, reachable, self._timeout)
        collect(self._grid, shipment, self._timeout, _POLL_SECONDS)
        for place, sent in enumerate(listed):
            yield sent, shipment.replies.pop(place)

    def _recognise(self, online: set[int], context: RoundContext) -> None:
        """Without authentication, a restarted node comes back under a new id.

        It takes a site's place once that site's own node is gone, and if it has that site's data.
        Until then it is asked again.
        """
        for node, reply in self._ask_who(sorted(online - self._asked), context).items():
            try:
                told = read_description(reply, f"node {node}")
            except RunError:
                continue
            if self._known.get(told.name) != told.fingerprint:
                self._asked.add(node)
            elif self._node_by_name[told.name] not in online:
                self._asked.add(node)
                self._node_by_name[told.name] = node

    def _ask_who(self, nodes: list[int], context: RoundContext) -> dict[int, Message]:
        messages = introductions(range(len(nodes)), context)
        shipment = ship(self._grid, messages, dict(enumerate(nodes)), self._timeout)
        collect(self._grid, shipment, self._timeout, _POLL_SECONDS)
        return {node: shipment.replies[place] for place, node in enumerate(nodes)}
