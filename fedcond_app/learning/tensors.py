"""Between a PyTorch model and the arrays that methods pass around."""

import numpy as np
import torch
from torch import Tensor, nn

from fedcond.partitions.dataset import Array
from fedcond.strategies.core.protocols import OWN, VECTOR
from fedcond.strategies.core.weights import Weights, under, without
from fedcond_app.learning.conditioning import set_vector

SCORING_BATCH = 128


@torch.no_grad()
def predict_logits(model: nn.Module, x: Tensor) -> Tensor:
    model.eval()
    return torch.cat([model(batch) for batch in x.split(SCORING_BATCH)])


def read_weights(model: nn.Module) -> Weights:
    return {name: to_numpy(tensor) for name, tensor in model.state_dict().items()}


def load_weights(model: nn.Module, weights: Weights) -> None:
    for name, tensor in model.state_dict().items():
        if tensor.device.type == "cpu":
            np.copyto(tensor.numpy(), weights[name], casting="unsafe")
        else:
            tensor.copy_(torch.tensor(weights[name]))
    if VECTOR in weights:
        set_vector(model, np.array(weights[VECTOR]))


def own_weights(weights: Weights) -> Weights:
    return under(OWN, without([VECTOR], weights))


def buffer_names(model: nn.Module) -> frozenset[str]:
    return frozenset(model.state_dict()) - {n for n, _ in model.named_parameters()}


def to_numpy(tensor: Tensor) -> Array:
    return np.array(tensor.detach().cpu().numpy(), order="C")
