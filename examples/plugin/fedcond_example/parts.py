"""A statistic, a model and a scenario. Keyword arguments are their typed settings."""

import math

import numpy as np
from torch import nn

import fedcond


def label_shares(evidence: fedcond.Evidence, *, scale: float = 10.0) -> np.ndarray:
    return scale * np.bincount(evidence.labels, minlength=evidence.classes) / len(evidence.labels)


def dropout_mlp(shape: tuple[int, ...], classes: int, *, dropout: float = 0.2) -> nn.Module:
    hidden = nn.Linear(math.prod(shape), 64)
    return nn.Sequential(
        nn.Flatten(), hidden, nn.ReLU(), nn.Dropout(dropout), nn.Linear(64, classes)
    )


def label_offset(
    dataset: fedcond.Dataset, request: fedcond.Request, *, step: int = 1
) -> fedcond.Population:
    """Each cluster counts its labels from a different start."""
    count = len(dataset.classes)
    clusters = [
        fedcond.Cluster(relabel=tuple((label + step * place) % count for label in range(count)))
        for place in range(request.clusters)
    ]
    return fedcond.deal(dataset, request, clusters)
