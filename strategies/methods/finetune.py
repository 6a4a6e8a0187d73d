"""FedAvg, then a few local epochs on a copy (Wang et al. 2019)."""

from flwr.app import RecordDict
from pydantic import PositiveInt

from fedcond.strategies.core.method import Client, Params
from fedcond.strategies.core.weights import Weights, unpack
from fedcond.strategies.methods.fedavg import FedAvg


class FinetuneParams(Params):
    epochs: PositiveInt = 5


class FinetuneClient(Client):
    personal = True
    params: FinetuneParams

    def personalise(self, content: RecordDict) -> Weights:
        return self.learner.train(unpack(content), epochs=self.params.epochs)

    def personalise_unlabelled(self, content: RecordDict) -> Weights:
        return unpack(content)


class Finetune(FedAvg):
    Params = FinetuneParams
    Client = FinetuneClient
