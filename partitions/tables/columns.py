"""From a sheet's columns to numbers, categories and names."""

import logging
from functools import cached_property

import numpy as np
import pandas as pd

from fedcond.errors import InputError, listing
from fedcond.partitions.dataset import Array, Column
from fedcond.partitions.names import encode_names
from fedcond.partitions.sources.limits import MOST_CATEGORIES
from fedcond.partitions.sources.options import ReadOptions
from fedcond.partitions.tables import cells
from fedcond.partitions.tables.cells import loosely
from fedcond.partitions.tables.sheet import Sheet

_FEWEST_ROWS_TO_CALL_IT_AN_ID = 50


class ColumnReader:
    """Reads each distinct text once. `numeric` are the columns that may hold numbers."""

    def __init__(
        self, sheet: Sheet, names: list[str], numeric: list[int], options: ReadOptions
    ) -> None:
        self._sheet, self._names, self._numeric, self._options = sheet, names, numeric, options
        self._own_blanks = {mark.casefold() for mark in options.missing_values}
        self._blank_numbers = [cells.to_number(mark, ".") for mark in options.missing_values]
        self._factorised: dict[int, tuple[Array, list[str]]] = {}

    def feature(self, place: int, *, categorical: bool) -> tuple[Array, Column]:
        name = self._names[place]
        if not categorical and (values := self.numbers(place)) is not None:
            return values, Column(name)
        codes, texts = self.texts(place, cells.BLANKS)
        distinct, categories = encode_names([text.casefold() for text in texts] or [""])
        count = len(categories)
        is_id = 2 * count > len(codes) >= _FEWEST_ROWS_TO_CALL_IT_AN_ID and not categorical
        if count > MOST_CATEGORIES or is_id:
            raise InputError(
                f"{self._sheet.source}: column {name!r} has {count} different texts, such as "
                f"{texts[0]!r}; if it is an id, a date or free text, list it in ignore-columns"
            )
        return np.where(codes < 0, np.nan, distinct[codes]), Column(
            name, categories if texts else ()
        )

    def numbers(self, place: int) -> Array | None:
        """Return a column's numbers, with NaN for no value, or None if it holds text."""
        column = self._sheet.columns[place]
        values = column if column.dtype.kind == "f" else self._parse(place)
        if values is None:
            return None
        if np.isinf(values).any():
            row = int(np.isinf(values).argmax())
            raise InputError(f"{self._sheet.where(row)}: {self._names[place]!r} is infinite")
        marks = [number for number in self._blank_numbers if number is not None]
        return np.where(np.isin(values, marks), np.nan, values)

    def texts(self, place: int, blanks: frozenset[str]) -> tuple[Array, list[str]]:
        """Return a code for each row, -1 for no value, and the text of each code."""
        codes, raw = self._distinct(place)
        tidied = [cells.tidy(text) for text in raw]
        marks = blanks | self._own_blanks
        kept = np.array([text.casefold() not in marks for text in tidied])
        renumbered = np.where(kept, np.cumsum(kept) - 1, -1)
        return renumbered[codes], [text for text, keep in zip(tidied, kept, strict=True) if keep]

    def names(self, place: int, blanks: frozenset[str]) -> tuple[Array, tuple[str, ...]]:
        """Like `texts`, in natural order, and with near spellings merged into the commonest."""
        codes, texts = self.texts(place, blanks)
        if not texts:
            return codes, ()
        counts = np.bincount(codes[codes >= 0], minlength=len(texts))
        spelling = {loosely(texts[at]): texts[at] for at in np.argsort(counts, kind="stable")}
        if merged := sorted({text for text in texts if spelling[loosely(text)] != text}):
            warn(f"{self._sheet.source}: read {listing(merged)} as other spellings of a name")
        distinct, names = encode_names([spelling[loosely(text)] for text in texts])
        return np.where(codes < 0, -1, distinct[codes]), names

    def _distinct(self, place: int) -> tuple[Array, list[str]]:
        if place not in self._factorised:
            codes, values = pd.factorize(self._sheet.columns[place], use_na_sentinel=False)
            texts = [v if isinstance(v, str) else "" if np.isnan(v) else str(v) for v in values]
            self._factorised[place] = codes, texts
        return self._factorised[place]

    def _parse(self, place: int) -> Array | None:
        codes, texts = self._distinct(place)
        marks = cells.BLANKS | self._own_blanks
        decimal = self._decimal(place)
        parsed = [np.nan if t.casefold() in marks else cells.to_number(t, decimal) for t in texts]
        values = np.array(parsed, dtype=np.float64)[codes]
        is_text = np.array([number is None for number in parsed])[codes]
        if not is_text.any():
            return values
        row = int(is_text.argmax())
        misread = cells.is_number(texts[codes[row]])
        if not misread and is_text.sum() >= np.isfinite(values).sum():
            return None
        fix = (
            "set decimal"
            if misread
            else "list it in missing-values, or the column in categorical-columns"
        )
        raise InputError(
            f"{self._sheet.where(row)}: {texts[codes[row]]!r} stands among the numbers of column "
            f"{self._names[place]!r}; correct it, or {fix}"
        )

    def _decimal(self, place: int) -> str:
        """Go by the column's own values, then by the other columns', and never by a guess."""
        if self._options.decimal:
            return self._options.decimal
        if self._is_plain:
            return "."
        own = self._clues[place]
        for marks in ({*own} - {"?"}, {mark for c in self._clues.values() for mark in c} - {"?"}):
            if len(marks) == 1:
                return marks.pop()
        if "?" in own and "." not in own:
            raise InputError(
                f"{self._sheet.source}: {own['?']!r} in column {self._names[place]!r} may have a "
                "decimal or a thousands mark; set decimal=. or decimal=,"
            )
        return "."

    @cached_property
    def _is_plain(self) -> bool:
        """Without semicolons between cells or commas in them, the point is the decimal mark."""
        texts = (text for place in self._textual for text in self._distinct(place)[1])
        return self._sheet.delimiter != ";" and not any(
            "," in t and cells.is_number(t) for t in texts
        )

    @cached_property
    def _clues(self) -> dict[int, dict[str, str]]:
        return {place: cells.decimal_clues(self._distinct(place)[1]) for place in self._textual}

    @property
    def _textual(self) -> list[int]:
        return [place for place in self._numeric if self._sheet.columns[place].dtype.kind != "f"]


def warn(text: str) -> None:
    logging.getLogger("fedcond").warning("warning: %s", text)
