"""From a run's scores to its measures, `result.json` and `metrics.csv`."""

import platform
from collections.abc import Collection, Iterable, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from itertools import groupby
from statistics import fmean
from typing import Any

import numpy as np

from fedcond.partitions.schema import Description
from fedcond_app.config.settings import Settings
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


class Results:
    """Keys are named after `metric`, the task's headline."""

    def __init__(self, roster: Sequence[Description], progress: Progress, metric: str) -> None:
        self._roster, self._progress, self.metric = roster, progress, metric
        self.final = {s.client: s for s in progress.scores if s.round == progress.round}

    def summary(self, settings: Settings, peers: Mapping[int, list[int]]) -> dict[str, Any]:
        roster, metric = self._roster, self.metric
        others, blind = f"others_{metric}", f"unlabelled_{metric}"
        seen, unseen = self._split(self.final.values())
        values = [score.metrics[metric] for score in seen]
        size = "train_examples" if settings.revision > 1 else "test_examples"
        by_round = {point["round"]: point[metric] for point in self.curve()}
        five = [by_round.get(server_round) for server_round in settings.evenly_spaced_rounds()]
        drawn = (roster[a].cluster == roster[b].cluster for a, own in peers.items() for b in own)
        return {
            metric: fmean(values),
            f"weighted_{metric}": fmean(values, [getattr(roster[s.client], size) for s in seen]),
            f"worst_{metric}": min(values),
            f"p10_{metric}": float(np.percentile(values, 10)),
            f"unseen_{metric}": _mean(score.metrics[metric] for score in unseen),
            "unseen_steps": _mean(score.steps for score in unseen),
            blind: _mean(score.facts[blind] for score in unseen if blind in score.facts),
            others: _mean(score.facts[others] for score in seen if others in score.facts),
            f"auc_{metric}": None if None in five else _mean(five),
            "missing_clients": len(roster) - len(self.final),
            "adjusted_rand_index": _rand_index(roster, seen),
            "own_cluster_peers": _mean(drawn),
            **self._progress.model_dump(include={"bytes_up", "bytes_down", "evaluation_bytes"}),
            "seconds": round(self._progress.seconds, 3),
        }

    def curve(self) -> list[dict[str, Any]]:
        points, metric = [], self.metric
        for server_round, group in groupby(self._progress.scores, lambda score: score.round):
            scores = list(group)
            seen, unseen = (_mean(s.metrics[metric] for s in part) for part in self._split(scores))
            means = {metric: seen, f"unseen_{metric}": unseen}
            points.append({"round": server_round, **means, "bytes": scores[0].bytes_moved})
        return points

    def clients(self) -> list[dict[str, Any]]:
        entries = []
        for index, client in enumerate(self._roster):
            own = client.model_dump(include={"cluster", "seen", "train_examples", "test_examples"})
            entry = {"client": client.name, **own, self.metric: None}
            if score := self.final.get(index):
                entry |= {self.metric: score.metrics[self.metric], "steps": score.steps}
                entry |= score.facts | score.model_dump(include={"model_sha256"}, exclude_none=True)
            entries.append(entry)
        return entries

    def write_metrics(self, folder: RunFolder) -> None:
        names = (self.metric, "loss")
        header = ("round", "client", "cluster", "seen", *names, "steps", "bytes", "seconds")
        rows = (
            (s.round, c.name, c.cluster, c.seen, *values, s.steps, s.bytes_moved, s.seconds)
            for s in self._progress.scores
            for c, values in [(self._roster[s.client], map(s.metrics.get, names))]
        )
        write_csv(folder.metrics, header, rows)

    def _split(self, scores: Collection[Score]) -> tuple[list[Score], list[Score]]:
        seen = [score for score in scores if self._roster[score.client].seen]
        return seen, [score for score in scores if not self._roster[score.client].seen]


def _mean(values: Iterable[Any]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _rand_index(roster: Sequence[Description], scores: list[Score]) -> float | None:
    truth = [roster[score.client].cluster for score in scores]
    if len(set(truth)) < 2 or not all("found_cluster" in score.facts for score in scores):
        return None
    from sklearn.metrics import adjusted_rand_score

    return float(adjusted_rand_score(truth, [int(s.facts["found_cluster"]) for s in scores]))
