"""Parcels to deployed sites: one client on each SuperNode, known by its name."""

import time
from collections.abc import Iterable, Iterator, Sequence

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedcond.errors import InputError, RunError
from fedcond.partitions.dataset import natural_order
from fedcond_app.hosting.nodes import collect, ship
from fedcond_app.hosting.parcels import DESCRIBE, Briefing, Parcel
from fedcond_app.learning.schema import Description
from fedcond_app.server.roster import read_description

_POLL_SECONDS = 0.3


class Sites:
    def __init__(self, grid: Grid, expected: int, timeout: float) -> None:
        self._grid, self._expected, self._timeout = grid, expected, timeout
        self._node_by_name: dict[str, int] = {}
        self._asked: set[int] = set()
        self._names: Sequence[str] = ()

    def meet(self, briefing: Briefing) -> list[Description]:
        """Wait for the sites, and return them as a simulation would order them."""
        deadline = time.monotonic() + self._timeout
        while len(nodes := sorted(self._grid.get_node_ids())) < self._expected:
            if time.monotonic() > deadline:
                raise RunError(
                    f"only {len(nodes)} of {self._expected} sites joined within {self._timeout:g} s"
                )
            time.sleep(_POLL_SECONDS)
        found: dict[str, Description] = {}
        for node, reply in self._ask_who(nodes, briefing):
            description = read_description(reply, f"node {node}")
            if found.setdefault(description.name, description) is not description:
                raise InputError(
                    f"two sites are called {description.name!r}: give each its own name"
                )
            self._node_by_name[description.name] = node
        return sorted((found[name] for name in natural_order(found)), key=lambda d: not d.seen)

    def seat(self, roster: Sequence[Description]) -> None:
        self._names = [description.name for description in roster]

    def deliver(self, parcels: Iterable[Parcel]) -> Iterator[tuple[Parcel, Message]]:
        listed = list(parcels)
        if not listed:
            return
        online = set(self._grid.get_node_ids())
        self._recognise(sorted(online - self._asked), listed[0].briefing)
        node_of = {c: self._node_by_name[name] for c, name in enumerate(self._names)}
        reachable = {client: node for client, node in node_of.items() if node in online}
        shipment = ship(self._grid, listed, reachable, self._timeout)
        collect(self._grid, shipment, self._timeout, _POLL_SECONDS)
        for place, parcel in enumerate(listed):
            yield parcel, shipment.replies.pop(place)

    def _recognise(self, strangers: list[int], briefing: Briefing) -> None:
        """Without authentication, a restarted node comes back under a new id."""
        for node, reply in self._ask_who(strangers, briefing):
            try:
                name = read_description(reply, f"node {node}").name
            except RunError:
                continue
            if name in self._node_by_name:
                self._node_by_name[name] = node

    def _ask_who(self, nodes: list[int], briefing: Briefing) -> list[tuple[int, Message]]:
        self._asked.update(nodes)
        parcels = [Parcel(Message(RecordDict(), c, DESCRIBE), briefing) for c in range(len(nodes))]
        shipment = ship(self._grid, parcels, dict(enumerate(nodes)), self._timeout)
        collect(self._grid, shipment, self._timeout, _POLL_SECONDS)
        return [(node, shipment.replies[place]) for place, node in enumerate(nodes)]
