"""Signs that one site writes a thing in another way than the rest: other words, or another unit."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from fedcond.errors import listing
from fedcond.partitions.dataset import is_encoded
from fedcond.partitions.description import Description, Summary

_FEWEST_ROWS = 10
_TIMES, _DEVIATIONS = 2.0, 4.0  # how far apart two means must lie


def other_codings(descriptions: Sequence[Description]) -> list[str]:
    """Return at most one doubt for each column of a table."""
    tables = [d for d in descriptions if not d.image_shape]
    by_column: dict[str, dict[str, Summary]] = {}
    for description in tables:
        for summary in (own for own in description.summaries if not is_encoded(own.name)):
            by_column.setdefault(summary.name.casefold(), {})[description.name] = summary
    doubts = [next(_other_words("the label", {d.name: d.held_classes or () for d in tables}), "")]
    for name, own in by_column.items():
        words = {holder: summary.categories or () for holder, summary in own.items()}
        doubts.append(next(_other_words(f"column {name!r}", words), "") or _other_unit(name, own))
    return list(filter(None, doubts))


def _other_words(where: str, held: Mapping[str, Collection[str]]) -> Iterator[str]:
    counts = Counter(name.casefold() for names in held.values() for name in names)
    for holder, names in held.items():
        others = sorted(counts.keys() - map(str.casefold, names))
        if min(len(names), len(others)) > 1 and all(counts[n.casefold()] == 1 for n in names):
            yield f"{where} has {listing(names)} at {holder}, but {listing(others)} elsewhere"


def _other_unit(name: str, summaries: Mapping[str, Summary]) -> str:
    known = [
        (s.mean, s.variance, holder)
        for holder, s in summaries.items()
        if s.categories is None and s.count >= _FEWEST_ROWS
    ]
    if len(known) < 2:
        return ""
    known.sort(key=lambda own: abs(own[0]))
    usual = known[len(known) // 2]
    if not np.median([variance for _, variance, _ in known]):  # a property of the client itself
        return ""
    for mean, variance, holder in (known[0], known[-1]):
        small, large = sorted([abs(mean), abs(usual[0])])
        apart = abs(mean - usual[0]) > _DEVIATIONS * math.sqrt(max(variance, usual[1]))
        if apart and large > _TIMES * small:
            return (
                f"column {name!r} averages {mean:.3g} at {holder} but {usual[0]:.3g} at "
                f"{usual[2]}, as if in another unit"
            )
    return ""
