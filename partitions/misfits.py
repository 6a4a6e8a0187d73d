"""Where holders' columns differ, as files of one folder or as sites."""

from collections import Counter
from collections.abc import Iterable, Sequence

from fedcond.errors import InputError, listing
from fedcond.partitions.names import only_marks


def differing_columns(held: Iterable[tuple[str, Sequence[str]]]) -> list[str]:
    """Name each holder that lacks a column which most have, or has one which most lack."""
    sets = {holder: {name.casefold() for name in names} for holder, names in held}
    counts = Counter(name for own in sets.values() for name in own)
    usual = {name for name, count in counts.items() if 2 * count >= len(sets)}
    faults = [
        f"{holder} {verb} the column(s) {listing(sorted(odd))}"
        for holder, own in sets.items()
        for verb, odd in (("lacks", usual - own), ("has, unlike most,", own - usual))
        if odd
    ]
    return [*faults, "set columns=shared or columns=all to go on"] if faults else []


def differing_kinds(columns: Iterable[tuple[str, str, Sequence[str] | None]]) -> list[str]:
    """Take holder, name and categories of each column that has values."""
    holders: dict[tuple[str, bool], str] = {}
    for holder, name, categories in columns:
        if not only_marks(categories):
            holders.setdefault((name.casefold(), categories is None), holder)
    return [
        f"column {name!r} holds numbers at {holder} but text at {holders[name, False]}: "
        "list it in categorical-columns, or that text in missing-values"
        for (name, numeric), holder in holders.items()
        if numeric and (name, False) in holders
    ]


def chosen_columns(held: Sequence[Sequence[str]], rule: str) -> tuple[list[str], str]:
    """Return the columns that `columns` keeps, and what there is to say about that."""
    counts = Counter(name.casefold() for names in held for name in names)
    spelled = {name.casefold(): name for names in reversed(held) for name in names}
    partial = [spelled[key] for key, count in counts.items() if count < len(held)]
    kept = [spelled[key] for key in counts if rule == "all" or spelled[key] not in partial]
    if not kept:
        raise InputError("the clients share no column")
    fate = "are gaps where they are absent" if rule == "all" else "are left out"
    return kept, f"the column(s) {listing(partial)} {fate}" if partial else ""
