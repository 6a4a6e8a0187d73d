"""`--engine flwr`: a SuperLink and a Ray of our own, for the length of one run."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedcond.errors import InputError, one_line
from fedcond.experiments.launch.offline import private_environment, scratch_root
from fedcond.experiments.launch.processes import Processes, free_ports, wait_for_port
from fedcond.experiments.launch.submission import submit, write_app
from fedcond_app.config.settings import Settings
from fedcond_app.data import simulate
from fedcond_app.hosting.threads import usable_cpus
from fedcond_app.storage.files import read_json, write_json
from fedcond_app.storage.run_folder import RunFolder, locked, out_path


@dataclass(frozen=True)
class Nodes:
    """Flower's simulated nodes. By default there are as many as the machine has room for."""

    count: int | None = None
    cpus: int = 1
    gpus: float = 0.0

    def federation_config(self) -> str:
        joining = bool(os.environ.get("RAY_ADDRESS"))
        if not joining:
            self._require_room()
        count = self.count or max(1, usable_cpus() // self.cpus)
        options: dict[str, Any] = {
            "num-supernodes": count,
            "client-resources-num-cpus": self.cpus,
            "client-resources-num-gpus": float(self.gpus),
        }
        if not joining:
            options["init-args-num-cpus"] = min(count * self.cpus, usable_cpus())
        return " ".join(f"{key}={value}" for key, value in options.items())

    def _require_room(self) -> None:
        if self.cpus > usable_cpus():
            raise InputError(f"a node asks for {self.cpus} CPUs, but there are {usable_cpus()}")
        if self.gpus:
            import torch

            if (present := torch.cuda.device_count()) < math.ceil(self.gpus):
                raise InputError(f"a node asks for {self.gpus:g} GPU(s), but there are {present}")


def run_on_flower(
    settings: Settings, nodes: Nodes, on_round: Callable[[int], None] = lambda _: None
) -> dict[str, Any]:
    if settings.deployed:
        raise InputError("dataset=sites runs on a SuperLink: see `fedcond deploy`")
    folder = RunFolder(out_path(settings.out))
    settings = settings.anchored().replacing(out=str(folder.path))
    folder.admit(settings, resume=settings.resume)
    federation = nodes.federation_config()
    simulate(settings)  # finds bad data now, and downloads once, before Flower takes its time
    run_app("fedcond_app", settings.as_config(), federation, folder, on_round)
    return read_json(folder.result)


def run_app(
    package: str,
    config: Mapping[str, Any],
    federation: str,
    folder: RunFolder,
    on_round: Callable[[int], None] = lambda _: None,
) -> None:
    try:
        with own_superlink() as (processes, scratch, is_up):
            app, options = (
                write_app(scratch / "app", config, package),
                ["--federation-config", federation],
            )
            submit(processes, app, "own", scratch / "run.log", options, on_round, is_up)
    except BaseException as error:
        _close_the_books(folder, error)
        raise


@contextmanager
def own_superlink() -> Iterator[tuple[Processes, Path, Callable[[], bool]]]:
    """Yield the processes, the folder and a health check of a SuperLink whose name is `own`."""
    with tempfile.TemporaryDirectory(dir=scratch_root(), ignore_cleanup_errors=True) as name:
        scratch, port = Path(name), free_ports(1)[0]
        variables = private_environment(scratch, own_ray=not os.environ.get("RAY_ADDRESS"))
        (home := Path(variables["FLWR_HOME"])).mkdir()
        connection = f'[superlink.own]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
        (home / "config.toml").write_text(connection)
        command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
        with Processes(variables, scratch) as processes:
            link = processes.start([*command, "--port", str(port)], scratch / "superlink.log")
            wait_for_port(port, link, scratch / "superlink.log")
            yield processes, scratch, lambda: link.poll() is None


def _close_the_books(folder: RunFolder, error: BaseException) -> None:
    """A ServerApp that we have killed could not say so itself."""
    if isinstance(error, InputError) or not folder.result.exists():
        return
    with locked(folder.path):
        shutil.rmtree(folder.spilled_data, ignore_errors=True)
        if (result := read_json(folder.result))["status"] == "running":
            failed = {"status": "failed", "error": one_line(error)}
            ending = failed if isinstance(error, Exception) else {"status": "interrupted"}
            write_json(folder.result, result | ending)
