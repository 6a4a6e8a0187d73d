"""A study's folder: `study.json` lists the trials, and each has a folder under `trials/`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedcond.errors import InputError
from fedcond.experiments.studies.plan import Trial
from fedcond.experiments.studies.tuning import Candidate
from fedcond_app.config.settings import as_stored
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

    def kept_settings(self) -> dict[str, Any]:
        """Return what a study that goes on takes from the stored one."""
        stored = self.trials() if self.index.exists() else []
        return {"revision": as_stored(stored[0].settings)["revision"]} if stored else {}

    def admit(self, kind: str, *, resume: bool) -> None:
        if not (resume and self.index.exists()):
            require_free(self.path)
        elif (held := read_json(self.index)["kind"]) != kind:
            raise InputError(f"{self.path} already holds a {held}: choose another --out")

    @contextmanager
    def claimed(
        self, kind: str, description: str, trials: Sequence[Trial], *, resume: bool
    ) -> Iterator[None]:
        self.admit(kind, resume=resume)
        with locked(self.path):
            self.record(kind, description, trials)
            yield

    def record(
        self, kind: str, description: str, trials: Sequence[Trial], tuning: Sequence[Candidate] = ()
    ) -> None:
        """List the trials. Finished ones stay listed, unless new settings take their names."""
        stored = read_json(self.index) if self.index.exists() else {}
        planned = {(entry.case, entry.method) for entries in (trials, tuning) for entry in entries}
        kept = {
            key: [e for e in stored.get(key, []) if (e["case"], e["method"]) not in planned]
            for key in ("trials", "tuning")
        }
        done = [e for e in kept["trials"] if self.result(Trial(**e))["status"] == "completed"]
        entries = {
            "trials": [trial.model_dump(exclude_none=True) for trial in trials] + done,
            "tuning": [candidate.model_dump() for candidate in tuning] + kept["tuning"],
        }
        write_json(self.index, {"kind": kind, "description": description, **entries})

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
