"""`fedcond run`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedcond.experiments.commands import terminal
from fedcond.experiments.engines import run_on
from fedcond_app.config.check import check_settings
from fedcond_app.storage.run_folder import out_path
from fedcond_app.table import result_table


def run_command(
    values: Mapping[str, Any], engine: str, workers: int | None, cpus: int, gpus: float
) -> None:
    settings = check_settings(values)
    folder = out_path(settings.out)
    with terminal.progress_bar(settings.rounds, settings.method) as bar:
        result = run_on(engine, settings.replacing(out=str(folder)), bar, workers, cpus, gpus)
    conclude(result, folder)


def conclude(result: Mapping[str, Any], folder: Path) -> None:
    from fedcond.experiments.report.curves import save_curves

    results = {result["config"]["method"]: [result]}
    terminal.out.print(result_table(results, describe(result["config"])))
    for note in result["notes"]:
        terminal.say(f"Note: {note}.")
    save_curves(results, folder / "curves.png")
    terminal.say(f"The run is in {folder}")


def describe(config: Mapping[str, Any]) -> str:
    shift = "" if config["shift"] == "auto" else f", {config['shift']}"
    return f"{Path(config['dataset']).name}{shift}, {config['clients']} clients: accuracy in %"
