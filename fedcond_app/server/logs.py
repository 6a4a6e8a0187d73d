"""What a ServerApp logs. Launchers read it, since `flwr run` exits 0 whatever happens."""

from collections.abc import Iterator
from contextlib import contextmanager
from logging import ERROR, INFO

from flwr.common import log

from fedcond.errors import InputError, one_line
from fedcond_app.storage.run_folder import RunFolder

ROUND = "fedcond: round "
BAD_INPUT = "fedcond: bad input: "
FAILED = "fedcond: failed: "
DONE = "fedcond: the run is in "


def log_round(done: int, total: int) -> None:
    log(INFO, "%s%d of %d", ROUND, done, total)


def log_end(folder: RunFolder) -> None:
    log(INFO, "%s%s", DONE, folder.path)


@contextmanager
def logged_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log(ERROR, "%s%s", BAD_INPUT if isinstance(error, InputError) else FAILED, one_line(error))
        raise
