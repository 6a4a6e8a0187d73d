"""A Flower node: a simulated one hosts many clients, and a deployed one is a single site."""

import sys
from collections.abc import Callable
from logging import ERROR
from pathlib import Path
from typing import Protocol

from flwr.app import Context, Message
from flwr.common import log
from threadpoolctl import threadpool_limits

from fedcond.errors import InputError, one_line
from fedcond.partitions.population import Population
from fedcond.partitions.spill import unspill
from fedcond_app.hosting.envelope import pack_replies, unpack_parcels
from fedcond_app.hosting.parcels import Briefing, Parcel, allow_messages, failure
from fedcond_app.hosting.site import Kind, Site
from fedcond_app.hosting.threads import ThreadTransport
from fedcond_app.storage.run_folder import RunFolder


class Handler(Protocol):
    def handle(self, parcel: Parcel) -> Message: ...


NewHost = Callable[[Kind, Population, RunFolder], Handler]

# A Ray worker outlives its messages, and keeps its host and threads for the run that it serves.
_hosted: dict[int, ThreadTransport] = {}


def answer_envelope(
    message: Message, context: Context, kind: type[Kind], new_host: NewHost[Kind]
) -> Message:
    allow_messages()
    parcels = unpack_parcels(message.content)
    briefing = parcels[0].briefing
    with threadpool_limits(1, user_api="blas"):
        # Only a Ray worker reads paths that the server names. The server cannot make a site one.
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            transport = _simulation(context, briefing, kind, new_host)
            replies = [reply for _, reply in transport.deliver(parcels)]
        else:
            replies = list(map(_site(context, briefing, kind, new_host), parcels))
    return Message(pack_replies(replies), reply_to=message)


def _simulation(
    context: Context, briefing: Briefing, kind: type[Kind], new_host: NewHost[Kind]
) -> ThreadTransport:
    if context.run_id not in _hosted:
        folder = RunFolder(Path(briefing.folder))
        if not folder.spilled_data.exists():
            raise InputError(f"every Ray worker must see the run folder {folder.path}")
        settings = kind.parse(context.run_config).anchored()
        host = new_host(settings, unspill(folder.spilled_data), folder)
        cpus = sys.modules["ray"].get_runtime_context().get_assigned_resources().get("CPU", 1)
        _hosted.clear()
        _hosted[context.run_id] = ThreadTransport(host.handle, max(1, int(cpus)))
    return _hosted[context.run_id]


def _site(
    context: Context, briefing: Briefing, kind: type[Kind], new_host: NewHost[Kind]
) -> Callable[[Parcel], Message]:
    try:
        site = Site(context.node_config)
        settings = site.settings(kind.parse(context.run_config))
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
    return new_host(settings, population, RunFolder(site.state / briefing.token)).handle
