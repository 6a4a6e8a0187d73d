"""From a run's scores to its measures, `result.json` and `metrics.csv`."""

import platform
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from statistics import fmean
from typing import Any

import numpy as np

from fedcond_app.config.settings import Settings
from fedcond_app.learning.schema import Description
from fedcond_app.storage.checkpoints import Progress, Score
from fedcond_app.storage.files import write_csv
from fedcond_app.storage.run_folder import RunFolder


def versions(learner: str = "torch") -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("fedcond", "flwr", learner, "numpy"):
        try:
            found[name] = version(name)
        except PackageNotFoundError:  # run from a Flower bundle
            continue
    return found


def final_scores(progress: Progress) -> dict[int, Score]:
    return {score.client: score for score in progress.scores if score.round == progress.round}


def summarise(
    settings: Settings,
    roster: Sequence[Description],
    progress: Progress,
    peers: Mapping[int, list[int]],
) -> dict[str, Any]:
    final = final_scores(progress).values()
    seen = [score for score in final if roster[score.client].seen]
    unseen = [score for score in final if not roster[score.client].seen]
    accuracies = [score.accuracy for score in seen]
    sizes = [roster[score.client].test_examples for score in seen]
    by_round = {point["round"]: point["accuracy"] for point in curve(roster, progress)}
    five = [by_round.get(server_round) for server_round in settings.evenly_spaced_rounds()]
    drawn = (roster[a].cluster == roster[b].cluster for a, own in peers.items() for b in own)
    return {
        "accuracy": fmean(accuracies),
        "weighted_accuracy": fmean(accuracies, sizes),
        "worst_accuracy": min(accuracies),
        "p10_accuracy": float(np.percentile(accuracies, 10)),
        "unseen_accuracy": _mean(score.accuracy for score in unseen),
        "unseen_steps": _mean(score.steps for score in unseen),
        "others_accuracy": _mean(
            s.facts["others_accuracy"] for s in seen if "others_accuracy" in s.facts
        ),
        "auc_accuracy": None if None in five else _mean(five),
        "adjusted_rand_index": _rand_index(roster, seen),
        "own_cluster_peers": _mean(drawn),
        "bytes_up": progress.bytes_up,
        "bytes_down": progress.bytes_down,
        "evaluation_bytes": progress.evaluation_bytes,
        "seconds": round(progress.seconds, 3),
    }


def curve(roster: Sequence[Description], progress: Progress) -> list[dict[str, Any]]:
    by_round: dict[int, list[Score]] = {}
    for score in progress.scores:
        by_round.setdefault(score.round, []).append(score)
    return [
        {
            "round": server_round,
            "accuracy": _mean(s.accuracy for s in scores if roster[s.client].seen),
            "unseen_accuracy": _mean(s.accuracy for s in scores if not roster[s.client].seen),
            "bytes": scores[0].bytes_moved,
        }
        for server_round, scores in by_round.items()
    ]


def client_entries(roster: Sequence[Description], progress: Progress) -> list[dict[str, Any]]:
    final = final_scores(progress)
    entries = []
    for index, client in enumerate(roster):
        entry: dict[str, Any] = {
            "client": client.name,
            **client.model_dump(include={"cluster", "seen", "train_examples", "test_examples"}),
            "accuracy": None,
        }
        if score := final.get(index):
            entry |= {"accuracy": score.accuracy, "steps": score.steps, **score.facts}
            entry |= {"model_sha256": score.model_sha256} if score.model_sha256 else {}
        entries.append(entry)
    return entries


def write_metrics(folder: RunFolder, roster: Sequence[Description], progress: Progress) -> None:
    header = ("round", "client", "cluster", "seen", "accuracy", "loss", "steps", "bytes", "seconds")
    rows = (
        (s.round, c.name, c.cluster, c.seen, s.accuracy, s.loss, s.steps, s.bytes_moved, s.seconds)
        for s in progress.scores
        for c in [roster[s.client]]
    )
    write_csv(folder.metrics, header, rows)


def _mean(values: Iterable[Any]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _rand_index(roster: Sequence[Description], scores: list[Score]) -> float | None:
    truth = [roster[score.client].cluster for score in scores]
    if len(set(truth)) < 2 or not all("found_cluster" in score.facts for score in scores):
        return None
    from sklearn.metrics import adjusted_rand_score

    return float(adjusted_rand_score(truth, [int(s.facts["found_cluster"]) for s in scores]))
