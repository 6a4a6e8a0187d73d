"""A whole simulation in this process."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from flwr.clientapp.typing import Mod

from fedcond.errors import InputError
from fedcond_app.config.settings import Settings
from fedcond_app.data import simulate
from fedcond_app.hosting.host import Host
from fedcond_app.hosting.threads import ThreadTransport, usable_cpus
from fedcond_app.server.observers import Observer
from fedcond_app.server.roster import introduce
from fedcond_app.storage.run_folder import RunFolder, out_path


def run_in_process(
    settings: Settings,
    workers: int | None = None,
    observer: Observer | None = None,
    mods: Sequence[Mod] = (),
) -> dict[str, Any]:
    """Run checked settings, and return what `result.json` holds. `mods` wrap every client."""
    if settings.deployed:
        raise InputError("dataset=sites runs on a SuperLink: see `fedcond deploy`")
    folder = RunFolder(out_path(settings.out))
    given = settings.anchored().replacing(out=str(folder.path))
    folder.admit(given, resume=given.resume)
    decided, population = simulate(given)

    from fedcond_app.server.session import Session  # imports torch: only once all is in order

    with folder.claimed(given, resume=given.resume) as token, _quiet_flower():
        host = Host(decided, population, folder, mods)
        transport = ThreadTransport(host.handle, workers or usable_cpus(), decided.timeout)
        try:
            session = Session(decided, folder, token, observer or Observer(), population.facts)
            return session.run(
                transport, partial(introduce, transport, count=len(population.shares))
            )
        finally:
            host.cancelled.set()
            transport.close()


@contextmanager
def _quiet_flower() -> Iterator[None]:
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
