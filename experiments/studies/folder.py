"""A study's folder: `study.json` lists the trials, and each has a folder under `trials/`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedcond.errors import InputError
from fedcond.experiments.studies.plan import Trial
from fedcond_app.storage.files import DamagedError, read_json, write_bytes, write_json
from fedcond_app.storage.run_folder import locked, require_free


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.index = path / "study.json"

    def folder_of(self, trial: Trial) -> Path:
        return self.path / "trials" / trial.id

    def trials(self) -> list[Trial]:
        return [Trial(**entry) for entry in read_json(self.index)["trials"]]

    def result(self, trial: Trial) -> dict[str, Any]:
        try:
            return read_json(self.folder_of(trial) / "result.json")
        except DamagedError:
            return {"status": "not run"}

    def unfinished(self, trials: Sequence[Trial]) -> list[Trial]:
        distinct = {trial.id: trial for trial in trials}
        return [trial for trial in distinct.values() if self.result(trial)["status"] != "completed"]

    def admit(self, kind: str, *, resume: bool) -> None:
        if not (resume and self.index.exists()):
            require_free(self.path)
        elif (held := read_json(self.index)["kind"]) != kind:
            raise InputError(f"{self.path} already holds a {held}: choose another --out")

    @contextmanager
    def claimed(
        self, kind: str, description: str, trials: Sequence[Trial], *, resume: bool
    ) -> Iterator[None]:
        """Hold the folder. Finished trials stay listed, unless new settings take their names."""
        self.admit(kind, resume=resume)
        with locked(self.path):
            planned = {(trial.case, trial.method) for trial in trials}
            kept = [
                trial
                for trial in (self.trials() if self.index.exists() else [])
                if (trial.case, trial.method) not in planned
                and self.result(trial)["status"] == "completed"
            ]
            entries = [trial.model_dump() for trial in (*trials, *kept)]
            write_json(self.index, {"kind": kind, "description": description, "trials": entries})
            yield

    def receive(self, trial: Trial, files: Mapping[str, bytes]) -> None:
        # The result comes last, because it marks the trial as done.
        for name in sorted(files, key=lambda name: name == "result.json"):
            write_bytes(self.folder_of(trial) / name, files[name])

    def record_failure(self, trial: Trial, error: str) -> None:
        entries = {"status": "failed", "error": error, "config": trial.settings}
        write_json(self.folder_of(trial) / "result.json", entries)

    def by_method(self, trials: Sequence[Trial]) -> dict[str, list[dict[str, Any]]]:
        results: dict[str, list[dict[str, Any]]] = {}
        for trial in trials:
            results.setdefault(trial.method, []).append(self.result(trial))
        return results
