"""Names of classes, categories and clients: their order, their codes and their union."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedcond.partitions.dataset import Array

# Among numbers these mean no value. Among words they are categories, as `-` is beside `+`.
MARKS = frozenset({"none", "-", "--", "\u2013", "\u2014", ".", "missing"})


def composed(text: str) -> str:
    """Spell accents one way: macOS stores them as separate characters."""
    return unicodedata.normalize("NFC", text)


def readable(file_name: str) -> str:
    """Spell out the bytes of a name that are not UTF-8, which no text file could hold."""
    return file_name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def only_marks(categories: Sequence[str] | None) -> bool:
    """Tell whether a column shows nothing but signs that, among numbers, would be gaps."""
    return categories is not None and all(name.casefold() in MARKS for name in categories)


def natural_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sort distinct names so that `site2` comes before `site10`."""

    def key(name: str) -> tuple[list[Any], str]:
        parts = re.split(r"(\d+)", name.casefold())
        return [int(part) if place % 2 else part for place, part in enumerate(parts)], name

    return tuple(sorted(set(names), key=key))


def encode_names(values: Sequence[str] | Array) -> tuple[Array, tuple[str, ...]]:
    """Return each value's position among the distinct values, and those in natural order."""
    distinct, inverse = np.unique(np.asarray(values), return_inverse=True)
    found = [str(value) for value in distinct]
    names = natural_order(found)
    return positions(found, names)[inverse], names


def positions(names: Sequence[str], known: Sequence[str]) -> Array:
    """Return where each name stands in `known`, or -1."""
    place = {name: index for index, name in enumerate(known)}
    return np.array([place.get(name, -1) for name in names], dtype=np.int64)


def loose_positions(names: Sequence[str], known: Sequence[str]) -> Array:
    """Like `positions`, but another letter case will do where nothing matches exactly."""
    exact = positions(names, known)
    loose = positions([name.casefold() for name in names], [name.casefold() for name in known])
    return np.where(exact >= 0, exact, loose)


def merge_names(lists: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Unite several holders' names. Letter case counts only if it does for one holder."""
    if all(tuple(names) == tuple(lists[0]) for names in lists):
        return tuple(lists[0])
    if any(len({name.casefold() for name in names}) < len(names) for names in lists):
        return natural_order(name for names in lists for name in names)
    first_spelling = {name.casefold(): name for names in reversed(lists) for name in names}
    return natural_order(first_spelling.values())


def recode(codes: Array, lookup: Array) -> Array:
    """Translate a categorical column by `lookup`, where -1 and NaN both mean missing."""
    table = np.append(np.where(lookup < 0, np.nan, lookup), np.nan)
    recoded: Array = table[np.nan_to_num(codes, nan=-1).astype(np.int64)]
    return recoded
