"""Looking at a running federation, and stopping its runs."""

from pathlib import Path
from typing import Any

from fedcond_app.deploy.kit import CONNECTION
from fedcond_app.deploy.launchers import beside_server
from fedcond_app.launch.processes import Processes
from fedcond_app.storage.files import read_json


def status(server: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Return the state of each site that has a key, and of each run by its id."""
    with beside_server(server) as processes:
        nodes = processes.flwr_json("supernode", "list", CONNECTION)["nodes"]
        runs = _runs(processes)
    by_id = {int(node["node-id"]): node["status"] for node in nodes}
    ledger = server / "registered.json"
    known: dict[str, Any] = read_json(ledger)["nodes"] if ledger.exists() else {}
    keys = {file.stem: file.read_text().strip() for file in sorted(server.glob("keys/*.pub"))}
    sites = {name: by_id.get(known.get(key, -1), "not admitted") for name, key in keys.items()}
    return sites, runs


def stop(server: Path) -> list[str]:
    """Stop every run that has not finished, and return their ids. They can be resumed."""
    with beside_server(server) as processes:
        active = [
            run for run, state in _runs(processes).items() if not state.startswith("finished")
        ]
        for run in active:
            processes.flwr_json("stop", run, CONNECTION)
    return active


def _runs(processes: Processes) -> dict[str, str]:
    return {
        str(run["run-id"]): run["status"] for run in processes.flwr_json("ls", CONNECTION)["runs"]
    }
