"""Local training: batches cut from tensors, fused SGD, and no wait for the device per step."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from fedcond.partitions.dataset import Array
from fedcond.partitions.randomness import generator
from fedcond.partitions.splits import hold_out
from fedcond.strategies.core.weights import Weights, only
from fedcond_app.learning.conditioning import dense_layers, set_vector
from fedcond_app.learning.machine import seeded_torch
from fedcond_app.learning.tasks import Classification, Task

_SCORING_BATCH = 128


class CancelledError(Exception):
    """The run is over, so a client has stopped in the middle of its work."""


@dataclass
class Effort:
    """What a learner and its parts have done so far."""

    steps: int = 0
    loss: float = 0.0


@dataclass(frozen=True)
class TorchLearner:
    """A `Learner` over a PyTorch classifier, and inputs and labels on the model's device."""

    model: nn.Module
    x: Tensor
    y: Tensor
    epochs: int = 1
    batch_size: int = 32
    lr: float = 0.01
    momentum: float = 0.9
    weight_decay: float = 0.0
    bfloat16: bool = False
    validation_fraction: float = 0.2
    seed: int = 0
    server_round: int = 0
    client: int = 0
    groups: Array | None = None
    vectors: Tensor | None = None  # one for each sample, where a batch mixes clients
    common_start: Weights | None = None
    draws_randomly: bool = True  # whether the model may use the global generator, as dropout does
    export: Callable[[], Weights] | None = None
    cancelled: threading.Event = field(default_factory=threading.Event)
    effort: Effort = field(default_factory=Effort)
    task: Task = field(default_factory=Classification)

    @property
    def examples(self) -> int:
        return len(self.y)

    @property
    def labels(self) -> Array:
        return self.y.cpu().numpy()

    @property
    def head(self) -> tuple[str, ...]:
        return head_names(self.model)

    @property
    def buffers(self) -> frozenset[str]:
        return buffer_names(self.model)

    @property
    def steps(self) -> int:
        return self.effort.steps

    @property
    def training_loss(self) -> float:
        return self.effort.loss

    def start(self) -> Weights:
        if self.common_start is None:
            raise ValueError("this method needs TorchLearner(common_start=...)")
        return self.common_start

    def train(
        self,
        weights: Weights,
        *,
        epochs: int | None = None,
        pull: float = 0.0,
        anchor: Weights | None = None,
        frozen: Collection[str] = (),
        as_round: int | None = None,
        lr_scale: float = 1.0,
    ) -> Weights:
        load_weights(self.model, weights)
        named = dict(self.model.named_parameters())
        moving = {name: p for name, p in named.items() if p.requires_grad and name not in frozen}
        anchors = {n: _like(p, (anchor or weights)[n]) for n, p in moving.items()} if pull else {}
        velocities = {name: torch.zeros_like(p) for name, p in moving.items()}
        rng = self._rng("batches", self.server_round if as_round is None else as_round)
        losses = []
        self.model.train()
        with self._own_draws(rng):
            for rows in self._batches(self.epochs if epochs is None else epochs, rng):
                losses.append(self._backward(rows, list(moving.values())))
                self._step(moving, velocities, anchors, pull, self.lr * lr_scale)
        self.effort.steps += len(losses)
        self.effort.loss = float(torch.stack(losses).mean()) if losses else 0.0
        return read_weights(self.model) | only(frozen, weights)

    def logits(self, weights: Weights) -> Array:
        load_weights(self.model, weights)
        return predict_logits(self.model, self.x).cpu().numpy()

    def loss(self, weights: Weights) -> float:
        load_weights(self.model, weights)
        return float(self.task.loss(predict_logits(self.model, self.x), self.y))

    def gradient(self, weights: Weights) -> Weights:
        load_weights(self.model, weights)
        named = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        self.model.eval()
        rows = next(self._batches(1, self._rng("gradient", self.server_round)))
        self._backward(rows, list(named.values()))
        return {name: _to_numpy(p.grad) for name, p in named.items() if p.grad is not None}

    def split(self) -> tuple["TorchLearner", "TorchLearner"]:
        rng = self._rng("validation", 0)
        fitting, validation = hold_out(self.labels, self.groups, self.validation_fraction, rng)
        return self._part(fitting), self._part(validation)

    def raw_samples(self) -> Weights:
        if self.export is None:
            raise PermissionError("this client does not hand out its data")
        return self.export()

    def _part(self, rows: Array) -> "TorchLearner":
        groups = None if self.groups is None else self.groups[rows]
        return replace(self, x=self.x[rows], y=self.y[rows], groups=groups)

    def _rng(self, purpose: str, server_round: int) -> np.random.Generator:
        return generator(self.seed, purpose, server_round, self.client)

    def _own_draws(self, rng: np.random.Generator) -> AbstractContextManager[Any]:
        seed = int(rng.integers(2**62))
        return seeded_torch(seed) if self.draws_randomly else nullcontext()

    def _batches(self, epochs: int, rng: np.random.Generator) -> Iterator[Tensor]:
        # BatchNorm cannot learn from one sample, so a lone last one joins the batch before.
        lone = self.examples % self.batch_size == 1 and bool(self.buffers)
        cuts = list(range(self.batch_size, self.examples - lone, self.batch_size))
        for _ in range(epochs):
            order = torch.from_numpy(rng.permutation(self.examples)).to(self.x.device)
            for rows in order.tensor_split(cuts):
                if self.cancelled.is_set():
                    raise CancelledError
                yield rows

    def _backward(self, rows: Tensor, parameters: list[nn.Parameter]) -> Tensor:
        if self.vectors is not None:
            set_vector(self.model, self.vectors[rows])
        for parameter in parameters:
            parameter.grad = None
        with torch.autocast(self.x.device.type, torch.bfloat16) if self.bfloat16 else nullcontext():
            loss = self.task.loss(self.model(_take(self.x, rows)), self.y[rows])
        loss.backward(inputs=parameters)
        return loss.detach()

    @torch.no_grad()
    def _step(
        self,
        moving: dict[str, nn.Parameter],
        velocities: dict[str, Tensor],
        anchors: dict[str, Tensor],
        pull: float,
        lr: float,
    ) -> None:
        gradients = {name: p.grad for name, p in moving.items() if p.grad is not None}
        for name, gradient in gradients.items() if pull else ():
            gradient.add_(moving[name] - anchors[name], alpha=pull)
        # The functional form, because building an `optim.SGD` imports the compiler: seconds.
        sgd(
            [moving[name] for name in gradients],
            list(gradients.values()),
            [velocities[name] if self.momentum else None for name in gradients],
            fused=True,
            lr=lr,
            momentum=self.momentum,
            weight_decay=self.weight_decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )


@torch.no_grad()
def predict_logits(model: nn.Module, x: Tensor) -> Tensor:
    model.eval()
    return torch.cat([model(batch) for batch in x.split(_SCORING_BATCH)])


def read_weights(model: nn.Module) -> Weights:
    return {name: _to_numpy(tensor) for name, tensor in model.state_dict().items()}


def load_weights(model: nn.Module, weights: Weights) -> None:
    for name, tensor in model.state_dict().items():
        if tensor.device.type == "cpu":
            np.copyto(tensor.numpy(), weights[name], casting="unsafe")
        else:
            tensor.copy_(torch.tensor(weights[name]))


def head_names(model: nn.Module) -> tuple[str, ...]:
    last = dense_layers(model)[-1:]
    return tuple(name for name in model.state_dict() if name.rpartition(".")[0] in last)


def buffer_names(model: nn.Module) -> frozenset[str]:
    return frozenset(model.state_dict()) - {n for n, _ in model.named_parameters()}


def _take(x: Tensor, rows: Tensor) -> Tensor:
    """Gather a batch. Along the memory's own order, each sample is one block copy."""
    if x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last):
        return x.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)
    return x.index_select(0, rows)


def _to_numpy(tensor: Tensor) -> Array:
    return np.array(tensor.detach().cpu().numpy(), order="C")


def _like(parameter: Tensor, values: Array) -> Tensor:
    return torch.empty_like(parameter).copy_(torch.tensor(values))
