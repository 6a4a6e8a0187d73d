"""Client-conditional learning (Brännvall 2026, arXiv 2603.11307).

The messages are FedAvg's. All that differs is the model, which each client conditions on a
statistic of its own data, and Adam at the server, without which the model barely learns to use it.
"""

from fedcond.strategies.methods.fedavg import FedAvg


class Conditional(FedAvg):
    statistic = "eigenvalues"
    server_optimizer = "adam"


class ConditionalSketch(Conditional):
    statistic = "sketch"
