"""The Oracle: one federation for each true cluster, all from the common start."""

from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedcond.strategies.core.clustered import Clustered, split_models
from fedcond.strategies.core.method import Client
from fedcond.strategies.core.weights import Weights, from_record, to_record, unpack


class OracleClient(Client):
    personal = True

    def personalise(self, content: RecordDict) -> Weights:
        models = split_models(unpack(content))
        return models[0] if len(models) == 1 else min(models, key=self.learner.loss)


class Oracle(Clustered):
    Client = OracleClient
    reference = True

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.models = split_models(from_record(arrays))
        self.models += self.models[:1] * (self.model_count() - len(self.models))
        self.expected = self.models[0]
        records = [to_record(model) for model in self.models]
        home = self.federation.true_clusters
        return [
            self.message(node, RecordDict({"arrays": records[home[node]]}), server_round, config)
            for node in self.federation.sample(server_round, grid.get_node_ids())
        ]

    def notes(self) -> list[str]:
        alone = self.model_count() == 1
        return ["the scenario has no true clusters, so oracle is fedavg"] if alone else []

    def trained_model(self, node: int, content: RecordDict) -> int:
        return self.federation.true_clusters[node]

    def serve(self, node: int, arrays: ArrayRecord) -> RecordDict:
        return serve_by_cluster(self.federation.true_clusters.get(node), arrays)


def serve_by_cluster(cluster: int | None, arrays: ArrayRecord) -> RecordDict:
    """Send a client its cluster's model. One from outside the simulation chooses among all."""
    if cluster is None:
        return RecordDict({"arrays": arrays})
    return RecordDict({"arrays": to_record(split_models(from_record(arrays))[cluster])})
