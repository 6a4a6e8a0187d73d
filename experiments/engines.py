"""One run on the engine of the user's choice."""

from typing import Any

from fedcond.errors import InputError, RunError, one_line
from fedcond_app.config.settings import Settings
from fedcond_app.server.observers import Observer
from fedcond_app.storage.checkpoints import Progress


def run_on(
    engine: str,
    settings: Settings,
    observer: Observer,
    workers: int | None = None,
    cpus: int = 1,
    gpus: float = 0.0,
) -> dict[str, Any]:
    if engine == "inprocess":
        from fedcond_app.inprocess import run_in_process

        try:
            return run_in_process(settings, workers, observer)
        except (InputError, RunError):
            raise
        except Exception as error:  # such as a plug-in's own
            raise RunError(one_line(error)) from error
    if engine != "flwr":
        raise InputError(f"engine must be 'inprocess' or 'flwr', not {engine!r}")
    from fedcond.experiments.launch.simulation import Nodes, run_on_flower

    result = run_on_flower(
        settings, Nodes(workers, cpus, gpus), lambda done: observer.advanced(Progress(round=done))
    )
    for failure in result["failures"]:
        observer.warn("round {round}: left out client {client}: {reason}".format(**failure))
    return result
