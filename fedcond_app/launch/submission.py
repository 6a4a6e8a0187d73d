"""One `flwr run` against a SuperLink, followed to its true end."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedcond.errors import InputError, RunError
from fedcond_app.config.base import inline_toml
from fedcond_app.config.settings import RunSettings
from fedcond_app.launch.processes import Processes, last_lines
from fedcond_app.server.logs import BAD_INPUT, DONE, FAILED, ROUND
from fedcond_app.server.observers import Observer
from fedcond_app.storage.checkpoints import Progress
from fedcond_app.storage.files import read_json
from fedcond_app.storage.run_folder import RunFolder

_LOG = "run.log"
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_ROUND = re.compile(rf"{ROUND}(\d+)\n")
# The bundle only points at the installed package, so this works outside a checkout too.
_PROJECT = """[project]
name = "fedcond-run"
version = "1.0.0"
description = "A run of the installed fedcond"
license = "Apache-2.0"

[tool.flwr.app]
publisher = "fedcond"

[tool.flwr.app.components]
serverapp = "fedcond_server:app"
clientapp = "fedcond_client:app"

[tool.flwr.app.config]
"""


def write_app(
    folder: Path,
    config: Mapping[str, Any],
    package: str = "fedcond_app",
    attribute: str = "{side}_app.app",
) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    lines = "".join(f"{key} = {inline_toml(value)}\n" for key, value in config.items())
    (folder / "pyproject.toml").write_text(_PROJECT + lines, encoding="utf-8")
    for side in ("server", "client"):
        code = f"from {package} import {side}_app\n\napp = {attribute.format(side=side)}\n"
        (folder / f"fedcond_{side}.py").write_text(code)
    return folder


def submit(
    processes: Processes,
    connection: str,
    settings: RunSettings,
    observer: Observer,
    is_link_up: Callable[[], bool],
    options: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the result once the run has completed, and raise its error if it has not."""
    app, log = write_app(processes.folder / "app", settings.as_config()), processes.folder / _LOG
    child = processes.start(["flwr", "run", app, connection, "--stream", *options], log)
    try:
        while True:
            over = child.poll() is not None or not is_link_up()
            text = _COLOURS.sub("", log.read_text(errors="replace"))
            if rounds := _ROUND.findall(text):
                observer.advanced(Progress(round=int(rounds[-1])))
            for mark, error in ((BAD_INPUT, InputError), (FAILED, RunError)):
                if found := re.search(f"{re.escape(mark)}(.*)\n", text):
                    raise error(found[1].strip())
            if DONE in text:
                break
            if over:
                raise RunError(f"Flower stopped before the run was complete: {last_lines(text)}")
            processes.watch()
            time.sleep(0.3)
    finally:
        processes.end(child)
    result = read_json(RunFolder.of(settings).result)
    for failure in result.get("failures", ()):
        observer.warn("round {round}: left out client {client}: {reason}".format(**failure))
    return result


def stop_run(processes: Processes, connection: str) -> None:
    """Stop the run on a SuperLink that outlives us."""
    text = (processes.folder / _LOG).read_text(errors="replace")
    if started := re.search(r"started run (\d+)", text):
        with suppress(RunError):
            processes.flwr_json("stop", started[1], connection)
