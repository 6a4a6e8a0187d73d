"""DAC: gossip with peers whose models fit one's own data (Listo Zec et al. 2022)."""

from typing import Any

import numpy as np
from flwr.app import Message, RecordDict
from numpy.typing import NDArray
from pydantic import NonNegativeFloat

from fedcond.strategies.core.federation import Federation
from fedcond.strategies.core.relay import NEWCOMER_PEERS, Peer, unpack_peers
from fedcond.strategies.core.weights import Weights, average, to_record, unpack
from fedcond.strategies.methods.gossip import Gossip, GossipClient, GossipParams

_LEAST_LOSS = 1e-6


class DacParams(GossipParams):
    tau: NonNegativeFloat = 30.0


class DacClient(GossipClient):
    params: DacParams

    def train(self, content: RecordDict) -> RecordDict:
        reply = super().train(content)
        reply["scores"] = to_record({"scores": self._scores(unpack_peers(content))})
        return reply

    def join(self, peers: list[Peer]) -> Weights:
        logits = self.params.tau * self._scores(peers)
        shares = np.exp(logits - logits.max())
        return average((p.weights, p.examples * s) for p, s in zip(peers, shares, strict=True))

    def _scores(self, peers: list[Peer]) -> NDArray[Any]:
        return np.array([1 / max(self.learner.loss(peer.weights), _LEAST_LOSS) for peer in peers])


class Dac(Gossip):
    Params = DacParams
    Client = DacClient

    def __init__(self, federation: Federation | None = None, **arguments: Any) -> None:
        super().__init__(federation, **arguments)
        self.scores: dict[int, dict[int, float]] = {}  # by client, then by the peer it has met

    def preferences(self, node: int, candidates: list[int]) -> NDArray[Any]:
        met = self.scores.get(node, {})
        known: dict[int, float] = {}
        # From the least to the most similar peer, so that the most similar has the last word.
        for peer in sorted(met, key=lambda peer: (met[peer], peer)):
            known |= self.scores.get(peer, {})
        known |= met
        return np.array([self.params.tau * known.get(peer, 0.0) for peer in candidates])

    def newcomer_peers(self) -> int:
        return NEWCOMER_PEERS

    def fault(self, reply: Message) -> str | None:
        if reason := super().fault(reply):
            return reason
        scores = unpack(reply.content, "scores") if "scores" in reply.content else {}
        if np.shape(scores.get("scores", 0)) != (len(self.drawn[reply.metadata.src_node_id]),):
            return "it has not one score for each peer"
        return None

    def hear(self, node: int, content: RecordDict) -> None:
        scores = unpack(content, "scores")["scores"].tolist()
        self.scores.setdefault(node, {}).update(zip(self.drawn[node], scores, strict=True))

    def state(self) -> Weights:
        pairs = [(node, peer) for node, met in self.scores.items() for peer in met]
        return super().state() | {
            "met": np.array(pairs, dtype=np.uint64).reshape(-1, 2),
            "scores": np.array([self.scores[node][peer] for node, peer in pairs]),
        }

    def restore(self, state: Weights) -> None:
        super().restore(state)
        self.scores = {}
        for (node, peer), score in zip(state["met"].tolist(), state["scores"], strict=True):
            self.scores.setdefault(node, {})[peer] = float(score)
