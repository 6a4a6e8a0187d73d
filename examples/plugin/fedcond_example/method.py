"""Each client predicts with a mix of its own model and the federation's."""

from collections.abc import Iterable

from flwr.app import RecordDict
from pydantic import Field

import fedcond
from fedcond import Weights


class MixtureParams(fedcond.Params):
    own_share: float = Field(0.5, ge=0, le=1)
    by_samples: bool = True


class MixtureClient(fedcond.Client):
    personal = True
    params: MixtureParams

    def fit(self, weights: Weights) -> Weights:
        # The store is the client's own, and lasts through skipped rounds, restarts and resumes.
        self.store.put("own", self.learner.train(self.mixed(weights)))
        return self.learner.train(weights)

    def personalise(self, content: RecordDict) -> Weights:
        return self.mixed(fedcond.unpack(content))

    def mixed(self, shared: Weights) -> Weights:
        own = self.store.get("own") or shared  # an unseen client has no model of its own
        share = self.params.own_share
        return fedcond.average([(own, share), (shared, 1 - share)])


class Mixture(fedcond.FedAvg):
    Params = MixtureParams
    Client = MixtureClient

    def combine(self, updates: Iterable[tuple[Weights, float]]) -> Weights:
        return fedcond.average((w, count if self.params.by_samples else 1) for w, count in updates)
