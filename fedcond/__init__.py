"""Client-conditional federated learning on Flower. These names are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from experiments.api import Result as Result
    from experiments.api import compare as compare
    from experiments.api import run as run
    from experiments.conformance import check_strategy as check_strategy
    from fedcond_app.errors import InputError as InputError
    from fedcond_app.errors import RunError as RunError
    from fedcond_app.learning.conditioning import condition as condition
    from fedcond_app.learning.conditioning import set_vector as set_vector
    from fedcond_app.learning.learner import TorchLearner as TorchLearner
    from fedcond_app.learning.statistics import Evidence as Evidence
    from fedcond_app.learning.statistics import Statistic as Statistic
    from fedcond_app.learning.statistics import eigenvalues as eigenvalues
    from fedcond_app.learning.statistics import sketch as sketch
    from partitions.dataset import Dataset as Dataset
    from partitions.population import Population as Population
    from partitions.scenarios.dealing import Cluster as Cluster
    from partitions.scenarios.dealing import Request as Request
    from partitions.scenarios.dealing import deal as deal
    from strategies.core.federation import Federation as Federation
    from strategies.core.method import Client as Client
    from strategies.core.method import Method as Method
    from strategies.core.method import Params as Params
    from strategies.core.weights import Weights as Weights
    from strategies.core.weights import average as average
    from strategies.core.weights import to_record as to_record
    from strategies.core.weights import unpack as unpack
    from strategies.ensemble.interface import Combination as Combination
    from strategies.ensemble.interface import Combiner as Combiner
    from strategies.ensemble.interface import Committee as Committee
    from strategies.methods.fedavg import FedAvg as FedAvg
    from strategies.methods.ifca import Ifca as Ifca

# Each is imported on first use, so that a plug-in pays only for what it takes.
_HOMES = {
    "experiments.api": "Result compare run",
    "experiments.conformance": "check_strategy",
    "fedcond_app.errors": "InputError RunError",
    "fedcond_app.learning.conditioning": "condition set_vector",
    "fedcond_app.learning.learner": "TorchLearner",
    "fedcond_app.learning.statistics": "Evidence Statistic eigenvalues sketch",
    "partitions.dataset": "Dataset",
    "partitions.population": "Population",
    "partitions.scenarios.dealing": "Cluster Request deal",
    "strategies.core.federation": "Federation",
    "strategies.core.method": "Client Method Params",
    "strategies.core.weights": "Weights average to_record unpack",
    "strategies.ensemble.interface": "Combination Combiner Committee",
    "strategies.methods.fedavg": "FedAvg",
    "strategies.methods.ifca": "Ifca",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOME_OF)

    def __getattr__(name: str) -> Any:
        if name not in _HOME_OF:
            raise AttributeError(f"module 'fedcond' has no attribute {name!r}")
        return getattr(import_module(_HOME_OF[name]), name)

    def __dir__() -> list[str]:
        return __all__
