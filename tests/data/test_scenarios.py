import numpy as np
import pytest
from hypothesis import assume, given, strategies as st

from fedcond.errors import InputError
from fedcond.partitions.dataset import Dataset
from fedcond.partitions.scenarios.dealing import Cluster, Request, deal, pools
from fedcond.partitions.spill import spill, unspill
from fedcond.partitions.splits import hold_out, task_rows
from fedcond_app.config import plugins

SHIFTS = list(plugins.BUILT_IN["shift"])


def made_up(count=600, classes=10, own_tests=False, owners=2, side=4, groups=False):
    rng = np.random.default_rng(0)
    y = np.arange(count) % classes
    x = rng.integers(40, size=(count, side, side, 1)) + 200 * (y % 3 == 0)[:, None, None, None]
    return Dataset(
        x.astype(np.uint8),
        y,
        tuple(map(str, range(classes))),
        is_test=np.arange(count) >= count * 0.8 if own_tests else None,
        owners=np.arange(count) // classes % owners,
        owner_names=tuple(f"site{n}" for n in range(owners)),
        groups=np.arange(count) // 7 if groups else None,
    )


def build(shift, dataset=None, arguments="", **request):
    scenario = plugins.bound("shift", shift, arguments, positional=2)
    return scenario(dataset or made_up(), Request(**request))


def assert_sound(population, dataset, request, *, natural=False):
    train = np.concatenate([share.train for share in population.shares])
    test = np.concatenate([share.test for share in population.shares])
    assert len(set(train)) == len(train), "a training sample serves twice"
    assert not set(train) & set(test), "a training sample is tested"
    assert all(len(s.train) >= 2 and len(set(s.test)) == len(s.test) > 0 for s in population.shares)
    if dataset.groups is not None and dataset.is_test is None:
        for share in population.shares:
            assert not set(dataset.groups[share.train]) & set(dataset.groups[share.test])
    if not request.samples_per_client:
        whole = (
            set(range(len(dataset.y))) - set(test) if natural else set(pools(dataset, request)[0])
        )
        assert set(train) == whole, "a training sample is lost"


@pytest.mark.parametrize("shift", SHIFTS)
@given(
    clients=st.integers(4, 12),
    clusters=st.sampled_from([2, 4]),
    unseen=st.none() | st.integers(0, 1),
    each=st.sampled_from([0, 12]),
    own_tests=st.booleans(),
    groups=st.booleans(),
    seed=st.integers(0, 10_000),
)
def test_no_sample_is_lost_reused_or_leaked(
    shift, clients, clusters, unseen, each, own_tests, groups, seed
):
    dataset = made_up(own_tests=own_tests, groups=groups)
    request = {
        "clients": clients,
        "clusters": 2 if shift == "domain" else clusters,
        "unseen_clients": unseen,
        "samples_per_client": each,
        "seed": seed,
    }
    population, again = (build(shift, dataset, **request) for _ in range(2))
    assert_sound(population, dataset, Request(**request), natural=shift == "natural")
    for share, twin in zip(population.shares, again.shares, strict=True):
        assert (share.train.tolist(), share.test.tolist()) == (
            twin.train.tolist(),
            twin.test.tolist(),
        )
    if shift != "natural":
        assert sum(share.seen for share in population.shares) == clients


def test_unseen_clients_come_from_every_cluster():
    population = build("label", clients=5, clusters=3)
    assert [share.cluster for share in population.shares if not share.seen] == [0, 1, 2]


def test_label_clusters_hold_disjoint_classes_in_training_and_tests():
    population = build("label", clusters=2, clients=2)
    first, second = (set(population.train(client).y) for client in range(2))
    assert (len(first), len(first | second)) == (5, 10)
    assert set(population.test(1).y) == second


def test_subclass_clusters_share_labels_through_different_classes():
    population = build("subclass", clients=2)
    fine = [set(population.dataset.y[share.train]) for share in population.shares[:2]]
    assert not fine[0] & fine[1]
    assert set(population.train(0).y) == set(population.train(1).y) == {0, 1}


def test_rotation_turns_training_and_test_images_alike():
    population = build("rotation", clusters=4, clients=4)
    for part in ("train", "test"):
        plain = population.dataset.x[getattr(population.shares[1], part)]
        assert np.array_equal(getattr(population, part)(1).x, np.rot90(plain, axes=(1, 2)))


def test_combined_crosses_the_two_rules_with_angles():
    shares = build("combined", clusters=4, clients=4).shares[:4]
    assert [share.angle for share in shares] == [0, 0, 180, 180]
    ones = [np.flatnonzero(share.relabel).tolist() for share in shares]
    assert ones == [[0, 2, 3, 4, 6], [1, 3, 5, 7, 9]] * 2
    assert build("combined", clusters=6, clients=6).train(2).x.shape[1:] == (4, 4, 1)


def test_permutations_differ():
    orders = {
        share.relabel for share in build("permutation", made_up(classes=3), clusters=6).shares
    }
    assert len(orders) == 6
    assert all(sorted(order) == [0, 1, 2] for order in orders)


def test_dirichlet_tests_follow_each_clients_own_shares():
    population = build("dirichlet", made_up(20_000), "alpha = 0.1")
    for client in range(10):
        train, test = (
            np.bincount(p(client).y, minlength=10) for p in (population.train, population.test)
        )
        assert np.abs(train / train.sum() - test / test.sum()).max() < 0.02
    assert (
        np.mean(
            [np.bincount(population.train(c).y).max() / len(population.train(c)) for c in range(10)]
        )
        > 0.4
    )


def test_a_hard_dirichlet_split_finishes_or_refuses():
    arguments = "alpha = 0.1, min-size = 40"
    population = build("dirichlet", made_up(52_000, side=1), arguments, clients=1000)
    assert min(len(share.train) for share in population.shares) >= 40
    assert sum(len(share.train) for share in population.shares) == 41_600
    with pytest.raises(InputError, match="min-size=40"):
        build("dirichlet", made_up(40_000, side=1), arguments, clients=1000)


@pytest.mark.parametrize("features", ["pixels", "pca", "embedding"])
@pytest.mark.parametrize("algorithm", ["kmeans", "gmm", "agglomerative", "dbscan"])
@pytest.mark.parametrize("clients", [1, 7])
def test_feature_clusters_give_every_sample_to_one_client(features, algorithm, clients):
    dataset = made_up()
    request = {
        "clients": clients,
        "embed": lambda images: images.reshape(len(images), -1)[:, :3] / 9,
    }
    arguments = f'features = "{features}", algorithm = "{algorithm}"'
    population = build("feature-clusters", dataset, arguments, **request)
    assert_sound(population, dataset, Request(**request))
    assert sum(population.facts["sizes"]) == 480
    assert population.facts["inertia"] > 0
    if clients > 1:
        assert all(len(set(dataset.y[share.train] % 3 == 0)) == 1 for share in population.shares)
        assert -1 <= population.facts["silhouette"] <= 1
    assert (population.facts["noise_share"] > 0) == (algorithm == "dbscan")


@pytest.mark.parametrize(
    ("shift", "asked", "cause"),
    [
        ("label", {"clusters": 11, "clients": 11}, "10 classes"),
        ("label", {"clusters": 5, "clients": 3}, "cannot fill 5 clusters"),
        ("iid", {"samples_per_client": 100}, "too few for 11 clients"),
        ("subclass", {"clusters": 6}, "only 5 subclasses"),
        ("combined", {"clusters": 3}, "must be even"),
        ("natural", {"unseen_clients": 2}, "none of the data's 2"),
        ("semantic", {"arguments": "rules = [[1], [1]]"}, "2 different"),
        ("dirichlet", {"arguments": "alpah = 1"}, "did you mean 'alpha'"),
    ],
)
def test_an_impossible_split_names_its_cause(shift, asked, cause):
    with pytest.raises(InputError, match=cause):
        build(shift, **asked)


def test_a_plug_in_cannot_deal_a_sample_twice():
    everything = np.ones(600, dtype=bool)
    with pytest.raises(InputError, match="members"):
        deal(made_up(), Request(), [Cluster(everything), Cluster(everything)])


@given(st.lists(st.integers(0, 5), min_size=2, max_size=60), st.floats(0.01, 0.99))
def test_held_out_parts_keep_groups_whole(groups, fraction):
    assume(len(set(groups)) > 1)
    groups = np.array(groups)
    kept, held = hold_out(groups % 2, groups, fraction, np.random.default_rng(0))
    assert sorted([*kept, *held]) == list(range(len(groups)))
    assert len(kept) > 0 < len(held)
    assert not set(groups[kept]) & set(groups[held])


@given(classes=st.integers(1, 6), tasks=st.integers(2, 4), replay=st.integers(0, 15))
def test_tasks_bring_each_sample_once_and_memory_never_looks_ahead(classes, tasks, replay):
    labels = np.arange(60) % classes
    arrived, at_hand = set(), set()
    for task in range(tasks):
        rows, met = task_rows(labels, tasks, task, replay, np.random.default_rng(1))
        remembered = set(rows) & arrived
        assert remembered <= at_hand
        assert len(remembered) == min(replay, len(arrived))
        arrived, at_hand = arrived | set(rows), set(rows)
        assert set(met) == set(labels[sorted(arrived)])
    assert len(arrived) == 60


def test_a_spilled_population_is_the_same(tmp_path):
    population = build("combined", made_up(groups=True), clusters=4)
    spill(population, tmp_path)
    mapped = unspill(tmp_path)
    assert isinstance(mapped.dataset.x, np.memmap)
    for client in range(len(population.shares)):
        for name in ("x", "y", "groups"):
            assert np.array_equal(
                getattr(mapped.test(client), name), getattr(population.test(client), name)
            )
