"""FedAvg, with features that are pulled towards the federation's mean for their class."""

from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from torch import Tensor

import fedcond
from fedcond import Weights


class AnchoredParams(fedcond.Params):
    pull: float = 0.1


class AnchoredClient(fedcond.Client):
    params: AnchoredParams

    def train(self, content: RecordDict) -> RecordDict:
        learner, anchors = self.learner, fedcond.unpack(content, "anchors")
        means = learner.tensor(anchors["means"]) if anchors else None

        def pull(batch: fedcond.Batch) -> Tensor:
            return self.params.pull * (batch.features - means[batch.labels]).square().mean()

        trained = learner.train(fedcond.unpack(content), added_loss=pull if anchors else None)
        members = np.eye(learner.classes)[learner.labels].T
        sums = {"features": members @ learner.features(trained), "counts": members.sum(axis=1)}
        reply = self.reply(trained)
        reply["sums"] = fedcond.to_record(sums)  # a record of our own, beside the weights
        return reply


class Anchored(fedcond.FedAvg):
    Params = AnchoredParams
    Client = AnchoredClient
    anchors: Weights | None = None

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        record = fedcond.to_record(self.anchors or {})
        for message in (messages := super().configure_train(server_round, arrays, config, grid)):
            message.content["anchors"] = record
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        if parts := [fedcond.unpack(content, "sums") for _, content in self.accepted(replies)]:
            features, counts = (sum(part[n] for part in parts) for n in ("features", "counts"))
            self.anchors = {"means": (features / counts.clip(1)[:, None]).astype(np.float32)}
        return super().aggregate_train(server_round, replies)

    def state(self) -> Weights:  # what a resume needs
        return super().state() | (self.anchors or {})

    def restore(self, state: Weights) -> None:
        super().restore(state)
        self.anchors = {"means": state["means"]} if "means" in state else None
