"""Ways to start a run, whatever its kind. A deployment's is in `fedcond_app.deploy`."""

from typing import TYPE_CHECKING, Any, Protocol

from fedcond.errors import InputError

if TYPE_CHECKING:
    from fedcond_app.config.settings import RunSettings
    from fedcond_app.server.observers import Observer


class Launcher(Protocol):
    def run(self, settings: "RunSettings", observer: "Observer") -> dict[str, Any]:
        """Run checked settings to their end, and return what `result.json` holds."""


def launcher_for(
    engine: str, workers: int | None = None, cpus: int = 1, gpus: float | None = None
) -> Launcher:
    if engine == "inprocess":
        from fedcond_app.launch.in_process import InProcessLauncher

        return InProcessLauncher(workers)
    if engine != "flwr":
        raise InputError(f"engine must be 'inprocess' or 'flwr', not {engine!r}")
    from fedcond_app.launch.simulation import FlowerLauncher

    return FlowerLauncher(workers, cpus, gpus)
