import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from sklearn import metrics

from fedcond_app.learning.tasks import Classification


@given(seed=st.integers(0, 2**32), cut=st.integers(1, 39))
def test_sums_of_parts_merge_to_scikit_learns_measures_of_the_whole(seed, cut):
    rng, task = np.random.default_rng(seed), Classification()
    logits, labels = torch.tensor(rng.normal(size=(40, 3))), rng.integers(3, size=40)
    first, second = task.sums(logits[:cut], labels[:cut]), task.sums(logits[cut:], labels[cut:])
    chances = task.predictions(logits).numpy()
    assert task.metrics({name: first[name] + second[name] for name in first}) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, chances.argmax(axis=1)),
            "loss": metrics.log_loss(labels, chances, labels=range(3)),
        }
    )


@pytest.mark.parametrize(("count", "correct"), [(0, 0), (3, 4), (3, -1), (np.nan, 1), (np.inf, 1)])
def test_impossible_sums_are_refused(count, correct):
    with pytest.raises(ValueError, match="cannot be correct"):
        Classification().metrics({"num-examples": count, "correct": correct, "loss": 1.0})
