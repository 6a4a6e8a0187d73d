"""Parcels over Flower's own Grid, to simulated nodes that each host any number of clients."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from flwr.app import Message, MessageType
from flwr.serverapp import Grid

from fedcond.errors import RunError
from fedcond_app.hosting.envelope import pack_parcels, unpack_replies
from fedcond_app.hosting.parcels import Parcel, failure

_PARCELS_PER_NODE = 16
_MOST_NODES = 64
_MOST_PARCELS = 256
_MOST_BYTES = 256 * 2**20
_POLL_SECONDS = 0.05
_REGISTRATION_SECONDS = 120


@dataclass
class Shipment:
    """Envelopes on their way, each by its message id with the positions of its parcels."""

    parcels: Sequence[Parcel]
    envelopes: dict[str, list[int]]
    replies: dict[int, Message]


def ship(
    grid: Grid, parcels: Sequence[Parcel], node_of: Mapping[int, int], ttl: float | None = None
) -> Shipment:
    """Send each node one envelope, with the parcels of its clients."""
    shipment = Shipment(parcels, {}, {})
    by_node = defaultdict(list)
    for place, parcel in enumerate(parcels):
        by_node[node_of.get(parcel.client)].append(place)
    for node, places in by_node.items():
        ticket = None
        if node is not None:
            content = pack_parcels([parcels[place] for place in places])
            message = Message(content, node, MessageType.TRAIN, ttl=ttl)
            ticket = next(iter(grid.push_messages([message])), None)
        if ticket:
            shipment.envelopes[ticket] = places
        else:
            shipment.replies |= {
                p: failure(parcels[p].message, "its node is offline") for p in places
            }
    return shipment


def collect(grid: Grid, shipment: Shipment, timeout: float, poll: float) -> list[str]:
    """Wait until every parcel has a reply or an error, and return the errors of whole nodes."""
    deadline, troubles = time.monotonic() + timeout, []

    def fail(places: list[int], reason: str) -> None:
        troubles.append(reason)
        shipment.replies |= {p: failure(shipment.parcels[p].message, reason) for p in places}

    while shipment.envelopes and time.monotonic() < deadline:
        for reply in grid.pull_messages(list(shipment.envelopes)):
            # An unavailable node's error comes from the SuperLink, so only this id tells whose.
            places = shipment.envelopes.pop(reply.metadata.reply_to_message_id, [])
            if reply.has_error():
                fail(places, " ".join(str(reply.error.reason).split())[-500:])
            else:
                own = unpack_replies(reply.content, [shipment.parcels[place] for place in places])
                shipment.replies |= zip(places, own, strict=True)
        if shipment.envelopes:
            time.sleep(poll)
    for places in shipment.envelopes.values():
        fail(places, f"no reply within {timeout:g} s")
    return troubles


class SimulatedNodes:
    """Clients keep their state in the run folder, so any node can take any of them."""

    def __init__(self, grid: Grid, timeout: float) -> None:
        self._grid, self._timeout = grid, timeout

    def deliver(self, parcels: Iterable[Parcel]) -> Iterator[tuple[Parcel, Message]]:
        waiting, nodes = iter(parcels), self._nodes()
        current = self._ship_next(waiting, nodes)
        while current.parcels:
            following = self._ship_next(waiting, nodes)  # keeps nodes busy while we wait
            if troubles := collect(self._grid, current, self._timeout, _POLL_SECONDS):
                # Flower never replaces a dead actor, which would lose clients in every round.
                raise RunError(f"a Ray worker failed, so the run must be resumed: {troubles[0]}")
            for place, parcel in enumerate(current.parcels):
                yield parcel, current.replies.pop(place)
            current = following

    def _ship_next(self, waiting: Iterator[Parcel], nodes: list[int]) -> Shipment:
        window: list[Parcel] = []
        sizes: dict[int, int] = {}
        for parcel in waiting:
            window.append(parcel)
            sizes |= {id(r): r.count_bytes() for r in parcel.message.content.array_records.values()}
            full = len(window) >= min(_PARCELS_PER_NODE * len(nodes), _MOST_PARCELS)
            if full or sum(sizes.values()) > _MOST_BYTES:
                break
        clients = dict.fromkeys(parcel.client for parcel in window)
        node_of = {client: nodes[place % len(nodes)] for place, client in enumerate(clients)}
        return ship(self._grid, window, node_of)

    def _nodes(self) -> list[int]:
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        while not (nodes := sorted(self._grid.get_node_ids())):
            if time.monotonic() > deadline:
                raise RunError("no node has joined; a run on real sites needs dataset=sites")
            time.sleep(_POLL_SECONDS)
        return nodes[:_MOST_NODES]
