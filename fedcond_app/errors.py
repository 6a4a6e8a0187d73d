"""How a run ends badly: bad input is exit status 2, a failure while running is 1."""

from partitions.errors import InputError

__all__ = ["BAD_INPUT", "DONE", "FAILED", "InputError", "RunError", "one_line"]

# `flwr run` exits 0 whatever happens, so a launcher looks for these in the ServerApp's log.
BAD_INPUT = "fedcond: bad input: "
FAILED = "fedcond: failed: "
DONE = "fedcond: the run is in "


class RunError(RuntimeError):
    """A run failed after it had started."""


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {text}"
