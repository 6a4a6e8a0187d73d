"""The error for anything that the user can put right."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad settings or data. The message is one line that names the cause."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """End an error message with the nearest known word, or else a list of them."""
    words = list(known)
    if nearest := difflib.get_close_matches(word, words, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {listing(words, most=20)}" if words else "it takes none"


def listing(items: Iterable[object], most: int = 6) -> str:
    """Join items for a message, cutting a long list short."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest
