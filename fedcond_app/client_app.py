"""The ClientApp. A simulated node hosts many clients; a deployed one is a single site."""

import sys
from collections.abc import Callable
from logging import ERROR
from pathlib import Path

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.common import log
from threadpoolctl import threadpool_limits

from fedcond_app.config.settings import Settings
from fedcond_app.errors import InputError, one_line
from fedcond_app.hosting.envelope import pack_replies, unpack_parcels
from fedcond_app.hosting.host import Host
from fedcond_app.hosting.parcels import Briefing, Parcel, allow_messages, failure
from fedcond_app.hosting.site import Site
from fedcond_app.hosting.threads import ThreadTransport
from fedcond_app.storage.run_folder import RunFolder
from partitions.spill import unspill

app = ClientApp()

# A Ray worker outlives its messages, and keeps its host and threads for the run that it serves.
_hosted: dict[int, ThreadTransport] = {}


@app.train()
def answer(message: Message, context: Context) -> Message:
    """Answer an envelope, which may hold queries and evaluations as well as training."""
    allow_messages()
    parcels = unpack_parcels(message.content)
    with threadpool_limits(1, user_api="blas"):
        if _is_ray_worker():
            replies = [
                reply for _, reply in _simulation(context, parcels[0].briefing).deliver(parcels)
            ]
        else:
            replies = list(map(_site(context, parcels[0].briefing), parcels))
    return Message(pack_replies(replies), reply_to=message)


def _is_ray_worker() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _simulation(context: Context, briefing: Briefing) -> ThreadTransport:
    if context.run_id not in _hosted:
        folder = RunFolder(Path(briefing.folder))
        if not folder.spilled_data.exists():
            raise InputError(f"every Ray worker must see the run folder {folder.path}")
        settings = Settings.parse(context.run_config).anchored()
        host = Host(settings, unspill(folder.spilled_data), folder)
        cpus = sys.modules["ray"].get_runtime_context().get_assigned_resources().get("CPU", 1)
        _hosted.clear()
        _hosted[context.run_id] = ThreadTransport(host.handle, max(1, int(cpus)))
    return _hosted[context.run_id]


def _site(context: Context, briefing: Briefing) -> Callable[[Parcel], Message]:
    try:
        site = Site(context.node_config)
        settings = site.settings(context.run_config)
    except InputError as error:
        reason = f"its node config or the run's settings are wrong: {error}"
        return lambda parcel: failure(parcel.message, reason)
    try:
        population = site.population(settings)
    except (InputError, OSError) as error:
        # The reader's message may quote the data, so it stays in this site's log.
        log(ERROR, "fedcond: %s", one_line(error))
        reason = f"site {site.name} cannot read its data; its own log says why"
        return lambda parcel: failure(parcel.message, reason)
    return Host(settings, population, RunFolder(site.state / briefing.token)).handle
