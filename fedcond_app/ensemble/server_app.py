"""The ensemble's ServerApp."""

from functools import partial

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedcond.partitions.spill import spill
from fedcond_app.ensemble.data import simulate_sites
from fedcond_app.ensemble.session import EnsembleSession
from fedcond_app.ensemble.settings import check_ensemble
from fedcond_app.hosting.nodes import SimulatedNodes
from fedcond_app.server.logs import log_end, log_round, logged_failure
from fedcond_app.server.roster import introduce
from fedcond_app.server.sites import Sites
from fedcond_app.storage.run_folder import RunFolder, out_path

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    with logged_failure():
        settings = check_ensemble(context.run_config).anchored()
        folder = RunFolder(out_path(settings.out))
        on_fitted = partial(log_round, total=len(settings.combiners()))
        with folder.claimed(settings, resume=False) as token:
            if settings.deployed:
                sites = Sites(grid, settings.clients, settings.timeout)
                EnsembleSession(settings, folder, token, sites).run(
                    sites.meet, sites.seat, on_fitted
                )
            else:
                population = simulate_sites(settings)
                spill(population, folder.spilled_data)
                nodes = SimulatedNodes(grid, settings.timeout)
                meet = partial(introduce, nodes, count=len(population.shares))
                EnsembleSession(settings, folder, token, nodes).run(meet, on_fitted=on_fitted)
    log_end(folder)
