"""Choosing among a method's candidate settings, from runs that hold no test data."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from fedcond.experiments.studies.plan import Trial


class Candidate(BaseModel):
    case: str
    method: str
    place: int
    settings: str
    validation_accuracy: float | None  # None: a trial failed, or lost a client
    chosen: bool = False


def judge(
    trials: Sequence[Trial], result_of: Callable[[Trial], Mapping[str, Any]]
) -> list[Candidate]:
    """Score candidates by the mean over seeds and all clients. Of equals, the first is chosen."""
    scores: dict[tuple[str, str], dict[tuple[int, str], list[Any]]] = {}
    for trial in trials:
        assert trial.candidate is not None
        own = scores.setdefault((trial.case, trial.method), {}).setdefault(trial.candidate, [])
        own += [client["accuracy"] for client in result_of(trial).get("clients", ())] or [None]
    judged = []
    for (case, method), by_candidate in scores.items():
        rivals = [
            Candidate(
                case=case,
                method=method,
                place=place,
                settings=text,
                validation_accuracy=None if None in values else fmean(values),
            )
            for (place, text), values in sorted(by_candidate.items())
        ]
        if sound := [rival for rival in rivals if rival.validation_accuracy is not None]:
            max(sound, key=lambda rival: rival.validation_accuracy or 0).chosen = True
        judged += rivals
    return judged
