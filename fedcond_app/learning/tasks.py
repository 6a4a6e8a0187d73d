"""What a network is trained for: its loss, its metrics and its predictions."""

import math
from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from fedcond.partitions.dataset import Array
from fedcond.strategies.core.method import EXAMPLES

Sums = Mapping[str, float]


class Task(Protocol):
    headline: str  # the metric that results lead with

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the mean over a batch."""

    def sums(self, outputs: Tensor, targets: Array) -> Sums:
        """Sum up predictions. Sums of several batches or clients merge by addition."""

    def metrics(self, sums: Sums) -> dict[str, float]:
        """Raise `ValueError` for sums that no predictions could give."""

    def predictions(self, outputs: Tensor) -> Tensor: ...


class Classification:
    headline = "accuracy"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, targets)

    def sums(self, outputs: Tensor, targets: Array) -> Sums:
        logits, labels = outputs.cpu(), torch.tensor(targets)
        if not logits.isfinite().all():
            raise FloatingPointError("its model predicts NaN or infinity")
        return {
            EXAMPLES: len(labels),
            "correct": int((logits.argmax(dim=1) == labels).sum()),
            "loss": float(self.loss(logits, labels)) * len(labels),
        }

    def metrics(self, sums: Sums) -> dict[str, float]:
        count, correct, loss = sums[EXAMPLES], sums["correct"], sums["loss"]
        if not (0 <= correct <= count and 0 < count < math.inf):
            raise ValueError(f"{correct} of {count} cannot be correct")
        known = {"loss": loss / count} if 0 <= loss < math.inf else {}
        return {"accuracy": correct / count} | known

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(dim=1)
