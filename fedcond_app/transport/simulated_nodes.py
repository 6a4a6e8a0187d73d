"""Messages over Flower's own Grid, to simulated nodes that each host any number of clients."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from flwr.app import Message
from flwr.serverapp import Grid

from fedcond.errors import RunError
from fedcond.partitions.spill import spill
from fedcond_app.storage.run_folder import RunFolder
from fedcond_app.transport.engine import Simulation
from fedcond_app.transport.messages import ClientMessage
from fedcond_app.transport.shipping import Shipment, collect, ship

_MESSAGES_PER_NODE = 16
_MOST_NODES = 64
_MOST_MESSAGES = 256
_MOST_BYTES = 256 * 2**20
_POLL_SECONDS = 0.05
_REGISTRATION_SECONDS = 120


class SimulatedNodes(Simulation):
    """Clients keep their state in the run folder, so any node can take any of them."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    @contextmanager
    def connected(self, folder: RunFolder) -> Iterator[None]:
        spill(self._population, folder.scratch)
        del self._population
        yield

    def deliver(self, messages: Iterable[ClientMessage]) -> Iterator[tuple[ClientMessage, Message]]:
        waiting, nodes = iter(messages), self._nodes()
        current = self._ship(_window(waiting, len(nodes)), nodes)
        while current.messages:
            window, busy = _window(waiting, len(nodes)), {m.client for m in current.messages}
            # Shipping ahead keeps nodes busy, but must not put a client on two of them at once.
            ahead = self._ship(window, nodes) if busy.isdisjoint(m.client for m in window) else None
            if troubles := collect(self._grid, current, self._settings.timeout, _POLL_SECONDS):
                # Flower never replaces a dead actor, which would lose clients in every round.
                raise RunError(f"a Ray worker failed, so the run must be resumed: {troubles[0]}")
            done, current = current, ahead or self._ship(window, nodes)
            for place, sent in enumerate(done.messages):
                yield sent, done.replies.pop(place)

    def _ship(self, window: list[ClientMessage], nodes: list[int]) -> Shipment:
        clients = dict.fromkeys(sent.client for sent in window)
        node_of = {client: nodes[place % len(nodes)] for place, client in enumerate(clients)}
        return ship(self._grid, window, node_of)

    def _nodes(self) -> list[int]:
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        while not (nodes := sorted(self._grid.get_node_ids())):
            if time.monotonic() > deadline:
                raise RunError("no node has joined; a run on real sites needs dataset=sites")
            time.sleep(_POLL_SECONDS)
        return nodes[:_MOST_NODES]


def _window(waiting: Iterator[ClientMessage], nodes: int) -> list[ClientMessage]:
    window: list[ClientMessage] = []
    sizes: dict[int, int] = {}
    for sent in waiting:
        window.append(sent)
        sizes |= {id(r): r.count_bytes() for r in sent.message.content.array_records.values()}
        full = len(window) >= min(_MESSAGES_PER_NODE * nodes, _MOST_MESSAGES)
        if full or sum(sizes.values()) > _MOST_BYTES:
            break
    return window
