"""The ServerApp, for Flower's simulations and deployments."""

from functools import partial
from logging import INFO, WARNING
from typing import Any

from flwr.app import Context
from flwr.common import log
from flwr.serverapp import Grid, ServerApp

from fedcond.partitions.spill import spill
from fedcond_app.config.check import check_settings
from fedcond_app.config.settings import SITE_COUNT_KEYS, Settings
from fedcond_app.data import simulate
from fedcond_app.hosting.nodes import SimulatedNodes
from fedcond_app.server.logs import log_end, log_round, logged_failure
from fedcond_app.server.observers import Observer
from fedcond_app.server.roster import introduce
from fedcond_app.server.session import Session
from fedcond_app.server.sites import Sites
from fedcond_app.storage.checkpoints import Progress
from fedcond_app.storage.run_folder import RunFolder, out_path
from fedcond_app.table import as_text, result_table

app = ServerApp()


class _Logged(Observer):
    def __init__(self, rounds: int) -> None:
        self._rounds, self._logged = rounds, 0

    def advanced(self, progress: Progress) -> None:
        if progress.round > self._logged:
            log_round(progress.round, self._rounds)
        self._logged = progress.round

    def warn(self, text: str) -> None:
        log(WARNING, "fedcond: %s", text)


@app.main()
def main(grid: Grid, context: Context) -> None:
    with logged_failure():
        settings = check_settings(context.run_config).anchored()
        folder = RunFolder(out_path(settings.out))
        settings = settings.replacing(out=str(folder.path))
        result = (_deploy if settings.deployed else _simulate)(grid, settings, folder)
    log(INFO, "\n%s", as_text(result_table({settings.method: [result]})))
    log_end(folder)


def _simulate(grid: Grid, given: Settings, folder: RunFolder) -> dict[str, Any]:
    folder.admit(given, resume=given.resume)
    # This stands in for the world that gives clients their data. No strategy can reach it.
    decided, population = simulate(given)
    with folder.claimed(given, resume=given.resume) as token:
        spill(population, folder.spilled_data)
        transport = SimulatedNodes(grid, decided.timeout)
        session = Session(decided, folder, token, _Logged(decided.rounds), population.facts)
        meet = partial(introduce, transport, count=len(population.shares))
        del population
        return session.run(transport, meet, device="cpu")


def _deploy(grid: Grid, settings: Settings, folder: RunFolder) -> dict[str, Any]:
    with folder.claimed(settings, resume=settings.resume, free=SITE_COUNT_KEYS) as token:
        unseen = 0 if settings.unseen_clients == "auto" else settings.unseen_clients
        sites = Sites(grid, settings.clients + unseen, settings.timeout)
        session = Session(settings, folder, token, _Logged(settings.rounds))
        return session.run(sites, sites.meet, device="cpu", seat=sites.seat)
