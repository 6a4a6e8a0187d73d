"""An ensemble run in this process."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

from fedcond_app.ensemble.data import simulate_sites
from fedcond_app.ensemble.host import TreeHost
from fedcond_app.ensemble.session import EnsembleSession
from fedcond_app.ensemble.settings import EnsembleSettings
from fedcond_app.hosting.threads import ThreadTransport, usable_cpus
from fedcond_app.server.roster import introduce
from fedcond_app.storage.run_folder import RunFolder, out_path


def run_in_process(
    settings: EnsembleSettings,
    workers: int | None = None,
    on_fitted: Callable[[int], None] = lambda _: None,
) -> dict[str, Any]:
    folder = RunFolder(out_path(settings.out))
    folder.admit(settings, resume=False)
    population = simulate_sites(settings)
    host = TreeHost(settings, population, folder)
    with (
        folder.claimed(settings, resume=False) as token,
        closing(
            ThreadTransport(host.handle, workers or usable_cpus(), settings.timeout)
        ) as transport,
        threadpool_limits(1, user_api="blas"),
    ):
        meet = partial(introduce, transport, count=len(population.shares))
        return EnsembleSession(settings, folder, token, transport).run(meet, on_fitted=on_fitted)
