"""What any Flower app has: a model and data. Odd nodes number their classes backwards."""

import torch
from flwr.app import Context
from sklearn.datasets import load_digits
from torch import Tensor, nn


def make_net() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def load_data(context: Context, *, test: bool = False) -> tuple[Tensor, Tensor]:
    node, nodes = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels[node::nodes] / 16).float(), torch.tensor(labels[node::nodes])
    part = (torch.arange(len(y)) % 5 == 0) == test
    return x[part], 9 - y[part] if node % 2 else y[part]


def accuracy(net: nn.Module, x: Tensor, y: Tensor) -> float:
    with torch.no_grad():
        return float((net(x).argmax(dim=1) == y).float().mean())
