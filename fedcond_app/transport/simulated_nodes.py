"""Messages over Flower's own Grid, to simulated nodes that each host any number of clients."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, cycle, repeat

from flwr.app import ArrayRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedcond.errors import InputError, RunError
from fedcond.partitions.spill import spill
from fedcond_app.storage.run_folder import RunFolder
from fedcond_app.transport.engine import Simulation
from fedcond_app.transport.messages import DEVICE, ClientMessage, RoundContext, in_cohorts, text_of
from fedcond_app.transport.shipping import collect, ship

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

    def client_device(self, setting: str, context: RoundContext) -> str:
        """Ray shows a worker only the GPUs that it was given, so the workers must be asked."""
        if setting == "cpu":
            return setting
        asks = [Message(RecordDict(), place, DEVICE) for place in range(len(self._nodes()))]
        replies = [reply for _, reply in self.deliver(ClientMessage(m, context) for m in asks)]
        if refusals := [reply.error.reason for reply in replies if reply.has_error()]:
            raise InputError(f"{refusals[0]}; give each node one in client-resources-num-gpus")
        return text_of(replies[0].content, "device")

    def deliver(self, messages: Iterable[ClientMessage]) -> Iterator[tuple[ClientMessage, Message]]:
        windows = chain(_windows(in_cohorts(messages), self._nodes()), repeat(([], {})))
        current = ship(self._grid, *next(windows))
        while current.messages:
            (window, node_of), busy = next(windows), {m.client for m in current.messages}
            # Shipping ahead keeps nodes busy, but must not put a client on two of them at once.
            ahead = ship(self._grid, window, node_of) if busy.isdisjoint(node_of) else None
            if troubles := collect(self._grid, current, self._settings.timeout, _POLL_SECONDS):
                # Flower never replaces a dead actor, which would lose clients in every round.
                raise RunError(f"a Ray worker failed, so the run must be resumed: {troubles[0]}")
            done, current = current, ahead or ship(self._grid, window, node_of)
            for place, sent in enumerate(done.messages):
                yield sent, done.replies.pop(place)

    def _nodes(self) -> list[int]:
        deadline = time.monotonic() + _REGISTRATION_SECONDS
        while not (nodes := sorted(self._grid.get_node_ids())):
            if time.monotonic() > deadline:
                raise RunError("no node has joined; a run on real sites needs dataset=sites")
            time.sleep(_POLL_SECONDS)
        return nodes[:_MOST_NODES]


Window = tuple[list[ClientMessage], dict[int, int]]  # messages, and each client's node


def _windows(cohorts: Iterable[list[ClientMessage]], nodes: list[int]) -> Iterator[Window]:
    """Within a window, each cohort and each client has one node."""
    window: list[ClientMessage] = []
    node_of, sizes, count, turns = dict[int, int](), dict[int, int](), 0, cycle(nodes)
    for cohort in cohorts:
        homes = {node_of[sent.client] for sent in cohort if sent.client in node_of}
        full = count >= min(_MESSAGES_PER_NODE * len(nodes), _MOST_MESSAGES)
        if full or len(homes) > 1 or sum(sizes.values()) > _MOST_BYTES:
            yield window, node_of
            window, node_of, sizes, count, homes = [], {}, {}, 0, set()
        node_of |= dict.fromkeys((s.client for s in cohort), homes.pop() if homes else next(turns))
        window, count = window + cohort, count + 1
        records = {id(r): r for sent in cohort for r in sent.message.content.values()}
        sizes |= {key: r.count_bytes() for key, r in records.items() if isinstance(r, ArrayRecord)}
    yield window, node_of
