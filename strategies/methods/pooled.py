"""Pooled training, the protocol of Brännvall (2026). Not federated: clients send their data."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedcond.strategies.core.clustered import join_models, split_models
from fedcond.strategies.core.federation import Federation
from fedcond.strategies.core.method import Aggregate, Method, Params
from fedcond.strategies.core.weights import Weights, from_record, number, to_record, unpack
from fedcond.strategies.methods.oracle import OracleClient, serve_by_cluster


class PooledParams(Params):
    per_cluster: bool = False


class PooledClient(OracleClient):
    def train(self, content: RecordDict) -> RecordDict:
        reply = self.reply({})
        if number(content, "send-samples"):
            reply["samples"] = to_record(self.learner.raw_samples())
        return reply


class Pooled(Method):
    """Each round is `local-epochs` passes over the data of that round's clients."""

    Params = PooledParams
    Client = PooledClient
    reference = True

    def __init__(self, federation: Federation | None = None, **arguments: Any) -> None:
        super().__init__(federation, **arguments)
        self._models: list[Weights] = []
        self._nodes: list[int] = []
        self._task_held: dict[int, int] = {}

    @classmethod
    def default_statistic(cls, params: PooledParams) -> str:
        return "none" if params.per_cluster else "eigenvalues"

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        count = self.federation.clusters if self.params.per_cluster else 1
        self._models = split_models(from_record(arrays))
        self._models += self._models[:1] * (count - len(self._models))
        self._nodes = self.federation.sample(server_round, grid.get_node_ids())
        task = self._task(server_round)
        asks = (ConfigRecord({"send-samples": self._task_held.get(n) != task}) for n in self._nodes)
        return [
            self.message(node, RecordDict({"config": ask}), server_round, config)
            for node, ask in zip(self._nodes, asks, strict=True)
        ]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        if self.federation.train_centrally is None:
            raise ValueError("pooled training needs Federation.train_centrally")
        fresh = {node: unpack(c, "samples") for node, c in self.accepted(replies) if "samples" in c}
        for node, samples in fresh.items():
            self.federation.store.put(f"samples-{node}", samples)
            self._task_held[node] = self._task(server_round)
        pools: dict[int, list[Weights]] = defaultdict(list)
        for node in self._nodes:
            if held := fresh.get(node) or self.federation.store.get(f"samples-{node}"):
                pools[self._home(node) or 0].append(held)
        for place, pool in pools.items():
            model = self._models[place]
            self._models[place] = self.federation.train_centrally(model, pool, server_round)
        return to_record(join_models(self._models)), None

    def serve(self, node: int, arrays: ArrayRecord) -> RecordDict:
        return serve_by_cluster(self._home(node), arrays)

    def notes(self) -> list[str]:
        return ["pooled is not federated: the clients' data goes to the server"]

    def state(self) -> Weights:
        return {"held": np.array(list(self._task_held.items()), dtype=np.int64).reshape(-1, 2)}

    def restore(self, state: Weights) -> None:
        self._task_held = dict(state["held"].tolist())

    def _home(self, node: int) -> int | None:
        return self.federation.true_clusters.get(node) if self.params.per_cluster else 0

    def _task(self, server_round: int) -> int:
        return self.federation.task_of(server_round) if self.federation.task_of else 0
