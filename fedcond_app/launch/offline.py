"""The environment in which Flower and Ray contact nobody."""

import os
import site
import sys
from pathlib import Path

from fedcond_app.config.plugins import PLUGIN_PATH, plugin_folder

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Hides the GPUs from workers that have asked for none.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
}


def flower_environment(home: Path) -> dict[str, str]:
    """Return variables that keep Flower quiet and in `home`, with its commands on the path."""
    bypass = ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1", "localhost"]))
    variables = QUIET | {
        "FLWR_HOME": str(home),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        "no_proxy": bypass,
        PLUGIN_PATH: plugin_folder(),
    }
    if inherited := os.environ.get("PYTHONPATH"):
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, inherited.split(os.pathsep)))
    return variables


def private_environment(scratch: Path, *, own_ray: bool = True) -> dict[str, str]:
    """Return variables that keep Flower and Ray quiet, on loopback, and inside `scratch`."""
    # Ray asks cloud metadata services where it runs, unless it finds this file at home.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = flower_environment(scratch / "flwr") | {
        "HOME": str(scratch),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    if own_ray:
        variables |= {"RAY_TMPDIR": str(scratch), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return variables


def scratch_root() -> str | None:
    """Ray puts sockets below its folder, and a socket's path may hold about 100 characters."""
    return "/tmp" if os.access("/tmp", os.W_OK) else None
