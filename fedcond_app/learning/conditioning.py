"""Conditioning any PyTorch model on a client's vector."""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedcond.errors import InputError

Model = TypeVar("Model", bound=nn.Module)

# Server Adam moves every weight at one rate, so these factors set how fast each part learns.
_SHARED_HEAD = 0.1
_SHAPED_HEAD = 0.1
# With many classes the head sees a projection of the vector, which keeps its cost in bounds.
_CLASSES_TIMES_RANK = 320
_LEAST_RANK = 8


class ConditionedLinear(nn.Linear):
    """A dense layer that also takes the client's vector, or one vector for each sample."""

    vector: Tensor

    def __init__(self, layer: nn.Linear, size: int) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight, self.bias = layer.weight, layer.bias
        self.register_buffer("vector", layer.weight.new_zeros(size), persistent=False)
        self.columns: nn.Parameter | None = None
        self.shaping: nn.Parameter | None = None
        self.reduction: nn.Parameter | None = None
        self._normalise = False

    def concatenate(self) -> None:
        """Add the columns that joining the vector to this layer's input would add."""
        size = len(self.vector)
        bound = 1 / math.sqrt(self.in_features + size) if self.weight.any() else 0.0
        columns = self.weight.new_empty(self.out_features, size).uniform_(-bound, bound)
        self.columns = nn.Parameter(columns)

    def shape(self, *, normalise: bool) -> None:
        """Make this layer's weights a linear function of the vector."""
        size = len(self.vector)
        rank = min(size, max(_LEAST_RANK, _CLASSES_TIMES_RANK // self.out_features))
        if rank < size:
            self.reduction = nn.Parameter(self.weight.new_empty(rank, size).normal_(0, size**-0.5))
        self.shaping = nn.Parameter(self.weight.new_zeros(self.weight.numel(), rank))
        self._normalise = normalise

    def forward(self, input: Tensor) -> Tensor:
        if self.shaping is None:
            output = functional.linear(input, self.weight, self.bias)
        else:
            output = self._shaped(input, self.shaping)
        if self.columns is None:
            return output
        # The same as concatenating, but the vector's share is computed once for the batch.
        return output + functional.linear(self.vector, self.columns)

    def _shaped(self, features: Tensor, shaping: Tensor) -> Tensor:
        vector = self.vector
        if self.reduction is not None:
            reduced = functional.linear(vector, self.reduction)
            vector = functional.normalize(reduced, dim=-1) * vector.norm(dim=-1, keepdim=True)
        if self._normalise:
            # Without it, the head and the features grow together in early rounds and overshoot.
            features = functional.layer_norm(features, features.shape[-1:])
        own = functional.linear(_SHAPED_HEAD * vector, shaping).unflatten(-1, self.weight.shape)
        weight = torch.add(own, self.weight, alpha=_SHARED_HEAD)
        if vector.ndim == 1:
            return functional.linear(features, weight, self.bias)
        output = torch.einsum("bi,boi->bo", features, weight)
        return output if self.bias is None else output + self.bias


def condition(model: Model, size: int = 32, *, shape_head: bool = False) -> Model:
    """Join a vector to the input of the model's first dense layer, in place.

    With `shape_head` it also shapes the weights of the last one. See `set_vector`.
    """
    names = dense_layers(model)
    if not names or not names[0]:
        raise InputError("a model needs a torch.nn.Linear layer inside it to be conditioned")
    layers = {}
    for name in {names[0], names[-1]} if shape_head else {names[0]}:
        layer = model.get_submodule(name)
        assert isinstance(layer, nn.Linear)
        layers[name] = ConditionedLinear(layer, size)
        model.set_submodule(name, layers[name])
    layers[names[0]].concatenate()
    if shape_head:
        has_body = any(not name.startswith(f"{names[-1]}.") for name, _ in model.named_parameters())
        layers[names[-1]].shape(normalise=has_body)
    return model


def set_vector(model: nn.Module, vector: Any) -> None:
    """Tell a conditioned model whose data it sees. The vector is no part of its `state_dict`."""
    for layer in model.modules():
        if isinstance(layer, ConditionedLinear):
            layer.vector = torch.as_tensor(vector).to(layer.weight)


def dense_layers(model: nn.Module) -> list[str]:
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
