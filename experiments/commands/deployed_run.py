"""`fedcond deploy run` and `fedcond deploy local`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedcond.errors import InputError
from fedcond.experiments.commands import terminal
from fedcond.experiments.commands.run import conclude
from fedcond.experiments.deployment.local import find_sites, local_federation
from fedcond.experiments.deployment.roles import require_running, run_on_sites
from fedcond_app.config.check import check_settings
from fedcond_app.config.settings import SITE_COUNT_KEYS, SITES, Settings
from fedcond_app.data import simulate
from fedcond_app.storage.run_folder import RunFolder, out_path


def run_on_server(server: Path, values: Mapping[str, Any]) -> None:
    if values.get("dataset", SITES) != SITES:
        raise InputError("each site names its own data in its site.toml, so leave dataset out")
    settings = _for_sites(values, len(list((server / "keys").glob("*.pub"))))
    require_running(server)
    _follow(server, settings)


def run_locally(values: Mapping[str, Any]) -> None:
    sites = find_sites(Path(values.get("dataset", "digits")).expanduser())
    settings = _for_sites(values, len(sites))
    simulate(check_settings({**values, "shift": "natural"}))  # names bad data here, in full
    with local_federation(sites, Path(settings.out) / "sites") as (server, is_up):
        _follow(server, settings, is_up)
    terminal.say(f"Each site's own model is in {Path(settings.out) / 'sites'}")


def _for_sites(values: Mapping[str, Any], sites: int) -> Settings:
    """Unless told otherwise, the run waits for every site."""
    settings = check_settings({**values, "dataset": SITES})
    unseen = 0 if settings.unseen_clients == "auto" else settings.unseen_clients
    clients = settings.clients if "clients" in values else max(sites - unseen, 1)
    folder = RunFolder(out_path(settings.out))
    settings = settings.replacing(clients=clients, out=str(folder.path))
    folder.admit(settings.anchored(), resume=settings.resume, free=SITE_COUNT_KEYS)
    return settings


def _follow(server: Path, settings: Settings, is_up: Callable[[], bool] = lambda: True) -> None:
    folder = RunFolder(Path(settings.out))
    with terminal.progress_bar(settings.rounds, settings.method) as bar:
        result = run_on_sites(server, settings.as_config(), folder, bar.reach, is_up=is_up)
    for failure in result["failures"]:
        terminal.warn("round {round}: left out site {client}: {reason}".format(**failure))
    conclude(result, folder.path)
