"""FedBABU: the head stays frozen while federating; then all is fine-tuned (Oh et al. 2022)."""

from flwr.app import RecordDict
from pydantic import PositiveInt

from strategies.core.body import SharedBody
from strategies.core.method import Client, Params
from strategies.core.weights import Weights, unpack, without


class FedBabuParams(Params):
    epochs: PositiveInt = 5


class FedBabuClient(Client):
    personal = True
    params: FedBabuParams

    def fit(self, weights: Weights) -> Weights:
        head = self.learner.head
        return without(head, self.learner.train(self.learner.start() | weights, frozen=head))

    def personalise(self, content: RecordDict) -> Weights:
        return self.learner.train(self.learner.start() | unpack(content), epochs=self.params.epochs)


class FedBabu(SharedBody):
    Params = FedBabuParams
    Client = FedBabuClient
