"""How a run ends badly: bad input is exit status 2, a failure while running is 1."""

from partitions.errors import InputError

__all__ = ["InputError", "RunError", "one_line"]


class RunError(RuntimeError):
    """A run failed after it had started."""


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {text}"
