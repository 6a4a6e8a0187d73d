"""`fedcond ensemble`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from fedcond.errors import InputError
from fedcond.experiments.commands import terminal
from fedcond_app.config.settings import SITES
from fedcond_app.ensemble.settings import EnsembleSettings, check_ensemble
from fedcond_app.storage.files import read_json
from fedcond_app.storage.run_folder import RunFolder, out_path

_APP = "fedcond_app.ensemble"
_ON_SCREEN = ("method", "MAE", "RMSE", "worst site MAE", "F1", "exchanges", "bytes")


def ensemble_command(
    values: Mapping[str, Any], engine: str, workers: int | None, server: Path | None
) -> None:
    if server:
        values = {"dataset": SITES, "clients": len(list(server.glob("keys/*.pub"))) or 1, **values}
    settings = check_ensemble(values)
    if settings.deployed != bool(server):
        raise InputError("real sites take --server and no dataset; a simulation takes no --server")
    folder = RunFolder(out_path(settings.out))
    settings = settings.anchored().replacing(out=str(folder.path))
    folder.admit(settings, resume=False)
    with terminal.progress_bar(len(settings.combiners()), "ensemble", "combiners") as bar:
        _run(settings, folder, engine, workers, server, bar.reach)
    from fedcond.experiments.report.ensemble import shown_errors, verdict, write_ensemble_report

    result = read_json(folder.result)
    shown = shown_errors(result)
    columns = [name for name in _ON_SCREEN if name in shown]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.columns[0].no_wrap = True
    for row in shown[columns].itertuples(index=False):
        table.add_row(*map(Text, row))
    terminal.out.print(table)
    terminal.say(verdict(result))
    for warning in result["warnings"]:
        terminal.warn(warning)
    terminal.say(f"The report is {write_ensemble_report(result, folder.path / 'report')}")


def _run(
    settings: EnsembleSettings,
    folder: RunFolder,
    engine: str,
    workers: int | None,
    server: Path | None,
    on_fitted: Callable[[int], None],
) -> None:
    if server:
        from fedcond.experiments.deployment.roles import require_running, run_on_sites

        require_running(server)
        run_on_sites(server, settings.as_config(), folder, on_fitted, _APP)
    elif engine == "flwr":
        from fedcond.experiments.launch.simulation import Nodes, run_app

        run_app(_APP, settings.as_config(), Nodes(workers).federation_config(), folder, on_fitted)
    else:
        from fedcond_app.ensemble.inprocess import run_in_process

        run_in_process(settings, workers, on_fitted)
