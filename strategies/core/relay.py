"""Peer-to-peer methods. Flower has no links between peers, so the server relays their models."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

from fedcond.strategies.core.federation import Federation
from fedcond.strategies.core.method import EXAMPLES, Aggregate, Client, Method
from fedcond.strategies.core.weights import (
    RunningMean,
    Weights,
    number,
    prefixed,
    to_record,
    under,
    unpack,
)

NEWCOMER_PEERS = 20


@dataclass(frozen=True)
class Peer:
    weights: Weights
    examples: float
    profile: Weights  # whatever else the method says about the peer


class RelayClient(Client):
    """Keeps its own model. A newcomer joins the peers that it is sent for one round."""

    personal = True

    def own(self) -> Weights:
        return self.store.get("model") or self.learner.start()

    def join(self, peers: list[Peer]) -> Weights:
        """Return a newcomer's starting point."""
        raise NotImplementedError

    def personalise(self, content: RecordDict) -> Weights:
        if peers := unpack_peers(content):
            return self.learner.train(self.join(peers))
        return self.own()


class Relay(Method):
    """Holds each client's latest model in the store. The server's own model is their mean."""

    def __init__(self, federation: Federation | None = None, **arguments: Any) -> None:
        super().__init__(federation, **arguments)
        self._trained: set[int] = set()
        self._in_order: list[int] = []

    def peer(self, node: int) -> Peer | None:
        held = self.federation.store.get(f"peer-{node}")
        if held is None:
            return None
        return Peer(under("model/", held), float(held["examples"]), under("profile/", held))

    def newcomer_peers(self) -> int:
        return NEWCOMER_PEERS

    def hear(self, node: int, content: RecordDict) -> None:
        """Take note of anything in a reply besides the model."""

    def hold(self, node: int, content: RecordDict) -> None:
        profile = unpack(content, "profile") if "profile" in content else {}
        held = prefixed("model/", unpack(content)) | prefixed("profile/", profile)
        examples = np.array(number(content, EXAMPLES))
        self.federation.store.put(f"peer-{node}", {**held, "examples": examples})
        self._trained.add(node)
        self.hear(node, content)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        mean = RunningMean()
        for node, content in self.accepted(replies):
            self.hold(node, content)
            mean.add(unpack(content), number(content, EXAMPLES))
        return (to_record(mean.result()) if mean.total else None), None

    def trained_nodes(self) -> list[int]:
        if len(self._in_order) != len(self._trained):
            self._in_order = sorted(self._trained)
        return self._in_order

    def serve(self, node: int, arrays: ArrayRecord) -> RecordDict:
        if node in self._trained:
            return RecordDict()
        nodes = self.trained_nodes()
        places = self.federation.draw(len(nodes), self.newcomer_peers(), "newcomer", node)
        peers = (self.peer(nodes[place]) for place in places)
        return pack_peers([peer for peer in peers if peer])

    def state(self) -> Weights:
        return {"trained": np.array(self.trained_nodes(), dtype=np.uint64)}

    def restore(self, state: Weights) -> None:
        self._trained, self._in_order = set(state["trained"].tolist()), []


def pack_peers(peers: list[Peer]) -> RecordDict:
    content = RecordDict({"peers": MetricRecord({EXAMPLES: [peer.examples for peer in peers]})})
    for place, peer in enumerate(peers):
        content[f"model-{place}"] = to_record(peer.weights)
        content[f"profile-{place}"] = to_record(peer.profile)
    return content


def unpack_peers(content: RecordDict) -> list[Peer]:
    counts = content.metric_records["peers"][EXAMPLES] if "peers" in content else []
    return [
        Peer(unpack(content, f"model-{at}"), float(examples), unpack(content, f"profile-{at}"))
        for at, examples in enumerate(np.atleast_1d(counts))
    ]
