"""Gossip learning: average with a few uniformly drawn peers, then train (Hegedűs et al. 2019)."""

from collections.abc import Iterable
from typing import Any, ClassVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray
from pydantic import PositiveInt

from fedcond.strategies.core.federation import Federation
from fedcond.strategies.core.method import Client, Params
from fedcond.strategies.core.relay import Peer, Relay, RelayClient, pack_peers, unpack_peers
from fedcond.strategies.core.weights import Weights, average, from_record


class GossipParams(Params):
    peers: PositiveInt = 5


class GossipClient(RelayClient):
    def train(self, content: RecordDict) -> RecordDict:
        peers = [(peer.weights, peer.examples) for peer in unpack_peers(content)]
        trained = self.learner.train(average([(self.own(), self.learner.examples), *peers]))
        self.store.put("model", trained)
        return self.reply(trained)

    def join(self, peers: list[Peer]) -> Weights:
        return average((peer.weights, peer.examples) for peer in peers)


class Gossip(Relay):
    Params: ClassVar[type[Params]] = GossipParams
    Client: ClassVar[type[Client]] = GossipClient

    def __init__(self, federation: Federation | None = None, **arguments: Any) -> None:
        super().__init__(federation, **arguments)
        self.drawn: dict[int, list[int]] = {}

    def preferences(self, node: int, candidates: list[int]) -> NDArray[Any]:
        """Return the logits by which a client draws its peers."""
        return np.zeros(len(candidates))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.expected = from_record(arrays)
        nodes = self.federation.sample(server_round, grid.get_node_ids())
        self.drawn = {node: self._draw(node, server_round) for node in nodes}
        # Lazily, so that only the models in flight are in memory.
        return (self.message(node, self._mail(node), server_round, config) for node in nodes)

    def newcomer_peers(self) -> int:
        return int(self.params.peers)

    def latest_peers(self) -> dict[int, list[int]]:
        return self.drawn

    def state(self) -> Weights:
        pairs = [(node, peer) for node, peers in self.drawn.items() for peer in peers]
        return super().state() | {"drawn": np.array(pairs, dtype=np.uint64).reshape(-1, 2)}

    def restore(self, state: Weights) -> None:
        super().restore(state)
        self.drawn = {}
        for node, peer in state["drawn"].tolist():
            self.drawn.setdefault(node, []).append(peer)

    def _draw(self, node: int, server_round: int) -> list[int]:
        """Draw from the softmax without replacement. Gumbel noise does so with no exponent."""
        if self.federation.large and type(self).preferences is Gossip.preferences:
            nodes, count = self.trained_nodes(), self.params.peers
            places = self.federation.draw(len(nodes), count + 1, "peers", server_round, node)
            return [nodes[place] for place in places if nodes[place] != node][:count]
        candidates = [other for other in self.trained_nodes() if other != node]
        noise = self.federation.rng("peers", server_round, node).gumbel(size=len(candidates))
        best = np.argsort(-(self.preferences(node, candidates) + noise), kind="stable")
        return [candidates[place] for place in best[: self.params.peers]]

    def _mail(self, node: int) -> RecordDict:
        return pack_peers([peer for other in self.drawn[node] if (peer := self.peer(other))])
