"""A grid whose clients' answers arrive as one sum, through Flower's SecAgg+ workflow."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Context,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.common import FitIns, parameters_to_ndarrays
from flwr.server import LegacyContext
from flwr.server.workflow import SecAggPlusWorkflow

from fedcond.errors import RunError, one_line
from fedcond.partitions.dataset import Array
from fedcond.partitions.schema import Schema
from fedcond.strategies.core.method import EXAMPLES
from fedcond.strategies.core.weights import cast_like, number, to_record, unpack
from fedcond_app.server.grid import ClientGrid
from fedcond_app.server.run import Run
from fedcond_app.transport.messages import KEYS, text_of
from fedcond_app.transport.whole_numbers import PROTOCOL, REACH, from_whole_numbers

_MOST_NEIGHBOURS = 15
_MODULUS = 2**52

Exchange = Callable[[list[Message]], list[Message]]


class _LostEarlyError(Exception):
    """The protocol survives no loss before the masks are made, so it starts again without them."""

    def __init__(self, left: set[int]) -> None:
        self.left = left


class SecureGrid(ClientGrid):
    def __init__(self, run: Run, quorum: float, schema: Schema, buffers: Collection[str]) -> None:
        super().__init__(run, quorum, schema, lambda _: None)
        self._most = max(run.roster[node].train_examples for node in run.training)
        self._terms = ConfigRecord({"most-examples": self._most, "buffers": sorted(buffers)})

    def exchange(
        self,
        messages: Iterable[Message],
        evaluations: Iterable[Message] = (),
        on_score: Callable[[Message], None] = lambda _: None,
    ) -> Iterator[Message]:
        """Yield one reply: the mean of the clients' models, or the sum of their other answers."""
        plain, waiting = super().exchange, iter(evaluations)
        if not (asks := {message.metadata.dst_node_id: message for message in messages}):
            yield from plain((), waiting, on_score)
            return
        for message in asks.values():
            message.content = RecordDict({**message.content, "secure": self._terms})
        first, now, asked = next(iter(asks.values())), self._run.context.round, len(asks)
        while True:
            try:
                numbers, replies = _summed(asks, lambda own: list(plain(own, waiting, on_score)))
                break
            except _LostEarlyError as lost:
                asks = {node: message for node, message in asks.items() if node in lost.left}
        if numbers is None or len(replies) < self._quorum * asked - 1e-9:
            raise RunError(f"round {now}: too few of {asked} clients remain for secure aggregation")
        yield Message(self._decoded(first, numbers, replies), reply_to=first)

    def _decoded(self, first: Message, numbers: Array, replies: list[Message]) -> RecordDict:
        layout, *others = {text_of(reply.content, "layout") for reply in replies}
        if others:
            raise RunError("the clients' masked answers differ in their shapes")
        sums = from_whole_numbers(numbers, json.loads(layout))
        if first.metadata.message_type != MessageType.TRAIN:
            return RecordDict({"arrays": to_record(sums)})
        examples = sum(number(reply.content, EXAMPLES) for reply in replies)
        mean = {
            name: cast_like(array + sums[name] * (self._most / examples), array)
            for name, array in unpack(first.content).items()
        }
        return RecordDict(
            {"arrays": to_record(mean), "metrics": MetricRecord({EXAMPLES: examples})}
        )


def _summed(asks: dict[int, Message], exchange: Exchange) -> tuple[Array | None, list[Message]]:
    """Run the protocol once. Return the sum, if it came about, and the answers that are in it."""
    masked: list[Message] = []
    means: list[Array] = []

    def send_and_receive(batch: list[Message], timeout: float | None = None) -> list[Message]:
        stage = batch[0].content[PROTOCOL]["stage"]
        batch = sorted(batch, key=lambda message: message.metadata.dst_node_id)
        replies = exchange(
            [_addressed(own, asks, stage == "collect_masked_vectors") for own in batch]
        )
        if stage in ("setup", "share_keys") and len(replies) < len(batch):
            raise _LostEarlyError({reply.metadata.src_node_id for reply in replies})
        masked.extend(replies if stage == "collect_masked_vectors" else ())
        return replies

    def aggregate_fit(_: int, results: Any, __: Any) -> tuple[None, dict[str, Any]]:
        means.extend(parameters_to_ndarrays(results[0][1].parameters))
        return None, {}

    if len(asks) < 2:
        return None, []
    # Flower's workflow is written for its older strategies, so these stand in for one and its grid.
    strategy: Any = SimpleNamespace(
        configure_fit=lambda _, p, __: [(SimpleNamespace(node_id=n), FitIns(p, {})) for n in asks],
        aggregate_fit=aggregate_fit,
    )
    grid: Any = SimpleNamespace(send_and_receive=send_and_receive)
    state = RecordDict({"config": ConfigRecord({"current_round": 0}), "parameters": ArrayRecord()})
    try:
        _workflow(len(asks))(grid, LegacyContext(Context(0, 0, {}, state, {}), strategy=strategy))
    except (KeyError, ValueError, IndexError, TypeError) as error:
        raise RunError(f"a client broke secure aggregation: {one_line(error)}") from None
    return (np.rint(means[0] * len(masked)) if means else None), masked


def _workflow(clients: int) -> SecAggPlusWorkflow:
    """With these ranges, Flower's rounding leaves whole numbers as they are."""
    neighbours = min(clients, _MOST_NEIGHBOURS)
    return SecAggPlusWorkflow(
        neighbours if neighbours < clients else 1.0,
        neighbours // 2 + 1,
        max_weight=1.0,
        clipping_range=float(REACH),
        quantization_range=2 * REACH,
        modulus_range=_MODULUS,
    )


def _addressed(stage: Message, asks: dict[int, Message], with_work: bool) -> Message:
    ask = asks[node := stage.metadata.dst_node_id]
    content = RecordDict({**(ask.content if with_work else {}), PROTOCOL: stage.content[PROTOCOL]})
    kind = ask.metadata.message_type if with_work else KEYS
    return Message(content, node, kind, group_id=ask.metadata.group_id)
