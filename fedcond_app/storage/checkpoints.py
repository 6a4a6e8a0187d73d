"""The server's checkpoints: one file each, of which the last two are kept."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, model_validator

from fedcond.strategies.core.weights import Weights, prefixed, under
from fedcond_app.storage.card import Scaling
from fedcond_app.storage.files import read_arrays, write_arrays

_KEPT = 2


class Score(BaseModel):
    """One client at one evaluation."""

    round: int
    client: int
    metrics: dict[str, float]
    steps: int
    facts: dict[str, float] = {}
    model_sha256: str | None = None
    bytes_moved: int = 0
    seconds: float = 0.0

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, given: dict[str, Any]) -> dict[str, Any]:
        flat = {name: given[name] for name in ("accuracy", "loss") if given.get(name) is not None}
        return {"metrics": flat} | given


class Failure(BaseModel):
    round: int
    client: str
    reason: str


class Progress(BaseModel):
    """All that the round loop has counted by the end of a round."""

    round: int = 0
    stopped: bool = False  # by its user, before its last round
    bytes_up: int = 0
    bytes_down: int = 0
    evaluation_bytes: int = 0
    seconds: float = 0.0
    scaling: Scaling | None = None
    agreed: dict[str, list[float]] = {}
    statistic: str | None = None  # what the survey has made of `auto`
    took_part: set[int] = set()
    idle_rounds: list[int] = []  # in which a method that takes in models returned none
    scores: list[Score] = []
    failures: list[Failure] = []


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    weights: Weights
    method_state: Weights


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def rounds(self) -> list[int]:
        """Return the rounds on disk, the latest first."""
        files = self._folder.glob("round-*.safetensors")
        tags = (file.stem.removeprefix("round-") for file in files)
        return sorted((int(tag) for tag in tags if tag.isdigit()), reverse=True)

    def save(self, checkpoint: Checkpoint) -> None:
        progress = np.frombuffer(checkpoint.progress.model_dump_json().encode(), dtype=np.uint8)
        arrays = prefixed("model/", checkpoint.weights)
        arrays |= prefixed("method/", checkpoint.method_state)
        file = self._file(checkpoint.progress.round)
        write_arrays(file, {**arrays, "progress": progress}, durable=True)
        for old in self.rounds()[_KEPT:]:
            self._file(old).unlink()

    def load(self, server_round: int) -> Checkpoint:
        arrays = read_arrays(self._file(server_round))
        progress = Progress.model_validate_json(arrays["progress"].tobytes())
        return Checkpoint(progress, under("model/", arrays), under("method/", arrays))

    def drop_after(self, server_round: int) -> None:
        for later in (tag for tag in self.rounds() if tag > server_round):
            self._file(later).unlink()

    def _file(self, server_round: int) -> Path:
        return self._folder / f"round-{server_round:06d}.safetensors"
