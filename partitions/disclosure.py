"""What a real site keeps to itself: names that few hold, and columns that identify people."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from fedcond.errors import listing
from fedcond.partitions.dataset import Array, Column, Samples
from fedcond.partitions.description import Description, Summary

_ID = re.compile(r"\b(id|mrn|ssn|phone)\b|^(patient|subject|person)( ?(id|no|nr|number))?$")
_PERSONAL = re.compile(r"\b((first|last|sur)?name|notes?|comments?|address|e ?mail)\b")
_WORDS_OF_FREE_TEXT = 6


def holders(samples: Samples, rows: Array | slice = slice(None)) -> int:
    """Count rows, or groups where there are any."""
    return len(samples.y[rows] if samples.groups is None else np.unique(samples.groups[rows]))


def common_rows(samples: Samples, least: int) -> Array:
    """Return the rows that sums by class may hold: none of a class that too few hold."""
    labels = samples.y if samples.classes else np.zeros(len(samples))
    common = [label for label in np.unique(labels) if holders(samples, labels == label) >= least]
    return np.flatnonzero(np.isin(labels, common))


def bare(description: Description) -> Description:
    """Under a schema that was agreed beforehand, a site tells only its name and its size."""
    nothing = dict.fromkeys(("target", "pixel_range", "dominant_class"))
    return description.model_copy(update=nothing | {"classes": (), "summaries": ()})


@dataclass
class Screen:
    """`notes` tell the site what was withheld. They quote its data, so they stay there."""

    least: int
    declared: Collection[str] = ()  # columns that are categories, whatever they look like
    classes_are_given: bool = False  # by the settings, so that their names say nothing
    notes: list[str] = field(default_factory=list)

    def passed(self, told: Description, train: Samples, whole: Samples) -> Description:
        """`whole` are all of the site's samples, its tests included."""
        if self.least <= 1:
            return told
        if tiny := holders(train) < self.least:
            self.notes.append(f"fewer than {self.least} rows or groups train, so no summary leaves")
        summaries = [_empty(own) if tiny else own for own in told.summaries]
        if train.columns:
            each = zip(told.summaries, train.columns, train.x.T, strict=True)
            summaries = [self._column(own, column, values, train) for own, column, values in each]
        classes = (
            told.classes
            if self.classes_are_given
            else self._common("the label", whole.y, whole.classes, whole)
        )
        named = told.dominant_class in classes and not tiny
        return told.model_copy(
            update={
                "summaries": tuple(summaries),
                "classes": classes,
                "unnamed_classes": classes != told.classes,
                "dominant_class": told.dominant_class if named else None,
                "target": _empty(told.target) if told.target and tiny else told.target,
            }
        )

    def _column(self, summary: Summary, column: Column, values: Array, train: Samples) -> Summary:
        if column.categories == () or self._identifies(column, values):
            self.notes.append(
                f"column {column.name!r} is empty, an id or free text: it is left out"
            )
            return _empty(summary).model_copy(update={"left_out": column.categories != ()})
        if column.categories is None:
            held = summary.count if train.groups is None else holders(train, ~np.isnan(values))
            return summary if held >= self.least else _empty(summary)
        common = self._common(f"column {column.name!r}", values, column.categories, train)
        kept = tuple(name for name in summary.categories or () if name in common)
        return (summary if kept else _empty(summary)).model_copy(
            update={"categories": kept, "has_rare": kept != summary.categories}
        )

    def _common(
        self, where: str, codes: Array, names: tuple[str, ...], samples: Samples
    ) -> tuple[str, ...]:
        counts = {name: holders(samples, codes == code) for code, name in enumerate(names)}
        if rare := [name for name, count in counts.items() if 0 < count < self.least]:
            self.notes.append(
                f"{where}: withheld {listing(rare, 3)}, which fewer than {self.least} hold"
            )
        return tuple(name for name, count in counts.items() if count >= self.least)

    def _identifies(self, column: Column, values: Array) -> bool:
        if column.name.casefold() in map(str.casefold, self.declared):
            return False
        if _ID.search(words := _words(column.name)):
            return True
        if column.categories is None:  # a running number, of which the tests have taken some
            if len(values) <= 5 * self.least or values[0] % 1 or (values % 1 != 0).any():
                return False
            return bool(len(np.unique(values)) == len(values) > np.ptp(values) / 2)
        lengths = [len(name.split()) for name in column.categories]
        return bool(_PERSONAL.search(words) or np.mean(lengths) >= _WORDS_OF_FREE_TEXT)


@lru_cache(maxsize=1024)
def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).casefold().strip()


def _empty(summary: Summary) -> Summary:
    """Keep the name, the kind, and whether there are gaps."""
    categories = None if summary.categories is None else ()
    return Summary(
        name=summary.name, count=0, missing=min(summary.missing, 1), categories=categories
    )
