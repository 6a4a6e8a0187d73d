"""Server optimisers, which treat the mean update as a gradient (Reddi et al. 2021)."""

from collections.abc import Collection
from typing import Literal

import numpy as np

from fedcond.strategies.core.weights import Weights, prefixed, under

OptimizerName = Literal["none", "momentum", "adam"]

_USUAL_RATE = {"none": 1.0, "momentum": 1.0, "adam": 0.01}
_MOMENTUM = 0.9
_BETA_1, _BETA_2, _EPSILON = 0.8, 0.95, 1e-5


class ServerOptimizer:
    """Moves a model towards the clients' mean. Buffers are averaged, never optimised."""

    def __init__(
        self, name: OptimizerName = "none", rate: float | None = None, buffers: Collection[str] = ()
    ) -> None:
        self._name = name
        self._rate = _USUAL_RATE[name] if rate is None else rate
        self._buffers = buffers
        self._steps = 0
        self._first: Weights = {}
        self._second: Weights = {}

    def step(self, current: Weights, mean: Weights) -> Weights:
        """Return the next model. What `mean` lacks stays as it is."""
        stepped = current | mean
        if self._name == "none" and self._rate == 1:
            return stepped
        self._steps += 1
        for name, target in mean.items():
            if name in self._buffers or target.dtype.kind != "f":
                continue
            move = target - current[name]
            if self._name == "momentum":
                move = self._first[name] = _MOMENTUM * self._first.get(name, 0.0) + move
            elif self._name == "adam":
                first = _BETA_1 * self._first.get(name, 0.0) + (1 - _BETA_1) * move
                second = _BETA_2 * self._second.get(name, 0.0) + (1 - _BETA_2) * move**2
                self._first[name], self._second[name] = first, second
                spread = np.sqrt(second / (1 - _BETA_2**self._steps))
                move = first / (1 - _BETA_1**self._steps) / (spread + _EPSILON)
            stepped[name] = np.asarray(current[name] + self._rate * move, dtype=target.dtype)
        return stepped

    def state(self) -> Weights:
        moments = prefixed("first/", self._first) | prefixed("second/", self._second)
        return {"steps": np.array(self._steps), **moments}

    def restore(self, state: Weights) -> None:
        self._steps = int(state["steps"])
        self._first, self._second = under("first/", state), under("second/", state)
