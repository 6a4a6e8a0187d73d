"""How a run ends badly: bad input is exit status 2, a failure while running is 1."""

import difflib
from collections.abc import Iterable, Sequence


class InputError(ValueError):
    """Bad settings or data. The message is one line that names the cause."""


class NoLabelsError(InputError):
    """Labels are needed, and the data has inputs alone."""


class PrivateError(InputError):
    """The message quotes a site's data. `public` says as much as may leave the site."""

    def __init__(self, message: str, public: str = "") -> None:
        super().__init__(message)
        self.public = public


class RunError(RuntimeError):
    """A run failed after it had started."""


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {text}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """End an error message with the nearest known word, or else a list of them."""
    words = list(known)
    if nearest := difflib.get_close_matches(word, words, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {listing(words, most=20)}" if words else "it takes none"


def require_none(faults: Sequence[str], lead: str = "") -> None:
    """Name all faults at once, so that one round of corrections is enough."""
    if faults:
        raise InputError(lead + listing(faults, most=30, between="; "))


def listing(items: Iterable[object], most: int = 6, between: str = ", ") -> str:
    """Join items for a message, cutting a long list short."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return between.join(words[:most]) + rest
