"""A sweep: its trials, and where they run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fedcond.errors import InputError
from fedcond.experiments.studies.folder import StudyFolder
from fedcond.experiments.studies.on_ray import Outcome, run_on_ray, run_trial
from fedcond.experiments.studies.plan import Resources, Trial, plan, read_sweep
from fedcond_app.config.settings import out_path
from fedcond_app.launch.launchers import launcher_for


@dataclass(frozen=True)
class Placement:
    engine: str
    workers: int | None
    address: str | None
    cpus: int | None
    gpus: float | None

    def __post_init__(self) -> None:
        if self.engine == "flwr" and self.address:
            raise InputError("with --engine flwr, name a Ray cluster in RAY_ADDRESS, not --address")

    def outcomes(
        self, trials: Sequence[Trial], asked: Resources
    ) -> Iterator[tuple[Trial, Outcome]]:
        cpus, gpus = self.cpus or asked.cpus, asked.gpus if self.gpus is None else self.gpus
        if self.engine == "flwr":  # one at a time, because each takes the whole machine
            launcher = launcher_for(self.engine, self.workers, cpus, gpus)
            return ((trial, run_trial(trial.settings, launcher)) for trial in trials)
        most = self.workers * cpus if self.workers else None
        return run_on_ray(trials, Resources(cpus=cpus, gpus=gpus), self.address, most)


class SweepRun:
    def __init__(self, name: str, overrides: dict[str, Any]) -> None:
        self._sweep = read_sweep(name)
        self.folder = StudyFolder(out_path(overrides.pop("out", None)))
        self.trials = plan(self._sweep, overrides)
        self.folder.admit("sweep", resume=True)

    def run(self, placement: Placement, on_trial: Callable[[Trial, str | None], None]) -> None:
        """Run what is unfinished. `on_trial` hears of each end, with its error if it has one."""
        with self.folder.claimed("sweep", self._sweep.description, self.trials, resume=True):
            left = self.folder.unfinished(self.trials)
            for trial, outcome in placement.outcomes(left, self._sweep.resources) if left else ():
                if isinstance(outcome, str):
                    self.folder.record_failure(trial, outcome)
                else:
                    self.folder.receive(trial, outcome)
                on_trial(trial, outcome if isinstance(outcome, str) else None)
