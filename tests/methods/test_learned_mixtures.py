"""FedALA, FedPAC and PeFLL against references, on a model of two small layers."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from flwr.app import RecordDict
from helpers import weights_of
from scipy.special import softmax
from torch import nn

from fedcond.strategies.core.protocols import MemoryStore
from fedcond.strategies.core.weights import only, to_record
from fedcond.strategies.methods.fedala import FedAla
from fedcond_app.learning.learner import TorchLearner

HEAD = ("head.weight", "head.bias")
# The body is the identity, so features are inputs.
START = {
    "body.weight": np.eye(2, dtype=np.float32),
    "head.weight": np.float32([[1, 0], [0, 1], [-1, 0.5]]),
    "head.bias": np.float32([0, 0.1, 0.2]),
}
CENTRES = np.array([[2.0, 0], [0, 2], [-2, -1]])


def blobs(counts, seed=0):
    y = np.repeat(np.arange(len(counts)), counts)
    return np.float32(CENTRES[y] + np.random.default_rng(seed).normal(size=(len(y), 2))), y


def learner(x, y, **more):
    """One epoch is one step of plain gradient descent, at rate 1/2."""
    model = nn.Sequential(OrderedDict(body=nn.Linear(2, 2, bias=False), head=nn.Linear(2, 3)))
    y = None if y is None else torch.tensor(y)
    steps = {"batch_size": 1000, "lr": 0.5, "momentum": 0.0}
    return TorchLearner(model, torch.tensor(x), y, common_start=START, **steps, **more)


def sent(weights, **records):
    return RecordDict({n: to_record(w) for n, w in {"arrays": weights, **records}.items()})


def slopes(weights, x, y):
    features = x @ weights["body.weight"].T
    logits = features @ weights["head.weight"].T + weights["head.bias"]
    errors = (softmax(logits, axis=1) - np.eye(3)[y]) / len(y)
    return {
        "body.weight": (errors @ weights["head.weight"]).T @ x,
        "head.weight": errors.T @ features,
        "head.bias": errors.sum(0),
    }


def assert_close(got, expected, atol=1e-5):
    assert set(got) == set(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(got[name], array, atol=atol, err_msg=name)


@pytest.mark.parametrize(("layers", "top"), [(1, HEAD), (2, tuple(START))])
def test_fedala_settles_its_first_blend_and_then_takes_one_epoch(layers, top):
    (x, y), store = blobs([6, 2]), MemoryStore()
    params = FedAla.Params(layers=layers, eta=4, sample=1, threshold=10)
    rng = np.random.default_rng(1)
    own = {name: np.float32(START[name] + rng.normal(size=START[name].shape)) for name in top}
    shares = {name: np.ones_like(array) for name, array in own.items()}
    store.put("own", own)

    def blend():
        return START | {n: own[n] + shares[n] * (START[n] - own[n]) for n in top}

    for epochs in (11, 1):
        for _ in range(epochs):
            slope = slopes(blend(), x, y)
            shares = {n: (shares[n] - 4 * slope[n] * (START[n] - own[n])).clip(0, 1) for n in top}
        # Weight decay must not reach the blend.
        scored = FedAla.Client(learner(x, y, weight_decay=0.3), store, params)
        assert_close(scored.personalise(sent(START)), blend())
        assert scored.learner.steps == epochs
        trained = FedAla.Client(learner(x, y), store, params).fit(START)
        assert_close(trained, {n: blend()[n] - s / 2 for n, s in slopes(blend(), x, y).items()})
        assert_close(store.get("shares"), shares)
        assert shares["head.weight"].min() < 0.9
        own = only(top, trained)


def test_fedala_that_learns_no_blend_is_fedavg(train):
    ala = weights_of(train(method="fedala", method_args="eta = 0"))
    assert_close(ala, weights_of(train(method="fedavg")))


@pytest.mark.parametrize("method", ["fedala"])
def test_two_samples_a_client_under_batch_norm(train, method):
    tiny = {"model": "odd_parts:with_batch_norm", "samples_per_client": 2, "eval_every": 3}
    result = train(method=method, server_optimizer="adam", fraction_train=0.5, **tiny)
    weights = weights_of(result)
    assert not result["failures"]
    assert weights["2.num_batches_tracked"].dtype == np.int64
    assert weights["2.num_batches_tracked"] >= 3
    assert (weights["2.running_var"] > 0).all()
