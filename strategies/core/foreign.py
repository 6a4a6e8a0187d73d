"""Any Flower Strategy, as it is, on fedcond's round loop."""

import random
import threading
from collections.abc import Iterable, Iterator

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid, strategy as stock
from flwr.serverapp.strategy import Strategy

from fedcond.strategies.core.federation import Federation
from fedcond.strategies.core.method import Aggregate, Client, Method
from fedcond.strategies.core.weights import Weights, cast_like, from_record, number, to_record

_STATELESS = (
    stock.FedAvg,
    stock.FedProx,
    stock.FedMedian,
    stock.FedTrimmedAvg,
    stock.Krum,
    stock.MultiKrum,
    stock.Bulyan,
    stock.DifferentialPrivacyServerSideFixedClipping,
    stock.DifferentialPrivacyClientSideFixedClipping,
)
_GLOBAL_RANDOM = threading.Lock()


class ForeignClient(Client):
    """Trains the one model in the message, with the proximal term if Flower's FedProx asks."""

    def train(self, content: RecordDict) -> RecordDict:
        (record,) = content.array_records.values()
        pull = number(content, "proximal-mu", 0.0)
        return self.reply(self.learner.train(from_record(record), pull=pull))


class Foreign(Method):
    """Adds seeded sampling and the arrays' own types, which Flower's strategies do not keep."""

    Client = ForeignClient

    def __init__(self, strategy: Strategy, federation: Federation) -> None:
        super().__init__(federation)
        self.strategy = strategy

    def nodes_needed(self) -> int:
        names = ("min_train_nodes", "min_available_nodes")
        return max(getattr(layer, name, 0) for layer in self._layers() for name in names)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.expected = from_record(arrays)
        with _GLOBAL_RANDOM:
            before = random.getstate()
            random.seed(int(self.federation.rng("sample", server_round).integers(2**62)))
            try:
                messages = list(self.strategy.configure_train(server_round, arrays, config, grid))
            finally:
                random.setstate(before)
        return sorted(messages, key=lambda message: message.metadata.dst_node_id)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        arrays, metrics = self.strategy.aggregate_train(server_round, list(replies))
        if arrays is None:
            return None, metrics
        weights = from_record(arrays)
        return to_record({n: cast_like(weights[n], a) for n, a in self.expected.items()}), metrics

    def resume_obstacle(self) -> str | None:
        if hasattr(self.strategy, "state") and hasattr(self.strategy, "restore"):
            return None
        for layer in self._layers():
            if type(layer) not in _STATELESS or getattr(layer, "accountant", None):
                return f"{type(layer).__name__} may hold state, and has no state() and restore()"
        return None

    def state(self) -> Weights:
        state: Weights = getattr(self.strategy, "state", dict)()
        return state

    def restore(self, state: Weights) -> None:
        if restore := getattr(self.strategy, "restore", None):
            restore(state)

    def _layers(self) -> Iterator[Strategy]:
        layer: object = self.strategy
        while isinstance(layer, Strategy):
            yield layer
            layer = getattr(layer, "strategy", None)
