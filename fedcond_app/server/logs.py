"""What a ServerApp logs. Launchers read it, since `flwr run` exits 0 whatever happens."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from logging import ERROR, INFO, WARNING
from typing import Any

from flwr.common import log

from fedcond.errors import InputError, one_line
from fedcond_app.config.settings import RunSettings
from fedcond_app.server.observers import Observer
from fedcond_app.server.table import as_text, result_table
from fedcond_app.storage.checkpoints import Progress

ROUND = "fedcond: round "
BAD_INPUT = "fedcond: bad input: "
FAILED = "fedcond: failed: "
DONE = "fedcond: the run is in "


class Logged(Observer):
    def __init__(self, settings: RunSettings) -> None:
        self._settings, self._logged = settings, 0

    def advanced(self, progress: Progress) -> None:
        if progress.round > self._logged:
            log(INFO, "%s%d", ROUND, progress.round)
        self._logged = progress.round

    def warn(self, text: str) -> None:
        log(WARNING, "fedcond: %s", text)

    def ended(self, result: Mapping[str, Any]) -> None:
        if result["kind"] == "network":
            log(INFO, "\n%s", as_text(result_table({result["config"]["method"]: [result]})))
        log(INFO, "%s%s", DONE, self._settings.out)


@contextmanager
def logged_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log(ERROR, "%s%s", BAD_INPUT if isinstance(error, InputError) else FAILED, one_line(error))
        raise
