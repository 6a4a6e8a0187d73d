"""`fedcond sweep`."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from fedcond.errors import InputError, RunError
from fedcond.experiments.commands import terminal
from fedcond.experiments.engines import run_on
from fedcond.experiments.studies.folder import StudyFolder
from fedcond.experiments.studies.on_ray import Outcome, run_on_ray, small_files
from fedcond.experiments.studies.plan import Resources, Trial, plan, read_sweep
from fedcond_app.config.settings import Settings
from fedcond_app.hosting.threads import usable_cpus
from fedcond_app.server.observers import Observer
from fedcond_app.storage.run_folder import out_path
from fedcond_app.table import result_table


@dataclass(frozen=True)
class Placement:
    engine: str
    workers: int | None
    address: str | None
    cpus: int | None
    gpus: float | None


def sweep_command(name: str, overrides: dict[str, Any], placement: Placement, dry_run: bool) -> int:
    sweep = read_sweep(name)
    folder = StudyFolder(out_path(overrides.pop("out", None)))
    trials = plan(sweep, overrides)
    resources = Resources(
        cpus=placement.cpus or sweep.resources.cpus,
        gpus=sweep.resources.gpus if placement.gpus is None else placement.gpus,
    )
    if placement.engine == "flwr" and placement.address:
        raise InputError("with --engine flwr, name a Ray cluster in RAY_ADDRESS, not --address")
    folder.admit("sweep", resume=True)
    if dry_run:
        _list(trials, folder, placement.workers or usable_cpus())
        return 0
    with folder.claimed("sweep", sweep.description, trials, resume=True):
        if left := folder.unfinished(trials):
            terminal.say(f"Running {len(left)} of {len(trials)} trials in {folder.path}")
            _work_through(left, folder, placement, resources)
    for case in dict.fromkeys(trial.case for trial in trials):
        results = folder.by_method([trial for trial in trials if trial.case == case])
        terminal.out.print(result_table(results, case))
    terminal.say(f"The sweep is in {folder.path}; `fedcond report` makes a page of it.")
    if failed := folder.unfinished(trials):
        terminal.warn(f"{len(failed)} trial(s) failed; the same command tries them again")
    return int(bool(failed))


def _work_through(
    left: Sequence[Trial], folder: StudyFolder, placement: Placement, resources: Resources
) -> None:
    if placement.engine == "flwr":
        outcomes = _through_flower(left, placement.workers, resources)
    else:
        cpus = placement.workers * resources.cpus if placement.workers else None
        outcomes = run_on_ray(left, resources, placement.address, cpus)
    with terminal.progress_bar(len(left), "sweep", "trials") as bar:
        for done, (trial, outcome) in enumerate(outcomes, 1):
            if isinstance(outcome, str):
                folder.record_failure(trial, outcome)
                terminal.warn(f"{_title(trial)} failed: {outcome}")
            else:
                folder.receive(trial, outcome)
            bar.reach(done)
            if not terminal.err.is_terminal:
                terminal.err.print(f"{done}/{len(left)} {_title(trial)}", soft_wrap=True)


def _through_flower(
    trials: Sequence[Trial], nodes: int | None, resources: Resources
) -> Iterator[tuple[Trial, Outcome]]:
    """One trial at a time, because each spreads its clients over the whole machine."""
    for trial in trials:
        with tempfile.TemporaryDirectory(prefix="fedcond-trial-") as scratch:
            settings = Settings.parse(trial.settings | {"out": scratch})
            try:
                run_on("flwr", settings, Observer(), nodes, resources.cpus, resources.gpus)
                yield trial, small_files(Path(scratch))
            except (InputError, RunError) as error:
                yield trial, str(error)


def _list(trials: Sequence[Trial], folder: StudyFolder, cores: int) -> None:
    from fedcond.experiments.studies.estimate import Estimator

    estimator, total = Estimator(), 0.0
    left = {trial.id for trial in folder.unfinished(trials)}
    for trial in trials:
        seconds = estimator.seconds(Settings.parse(trial.settings)) if trial.id in left else None
        total += seconds or 0
        terminal.say(f"{'done' if seconds is None else f'{seconds:.0f} s':>9}  {_title(trial)}")
    duration = timedelta(seconds=round(total / min(cores, len(left) or 1)))
    terminal.say(f"{len(trials)} trials, {len(left)} to run: roughly {duration} on {cores} CPU(s).")


def _title(trial: Trial) -> str:
    return ", ".join(filter(None, [trial.case, trial.method, f"seed {trial.seed}"]))
