"""A table's named columns, found among titles, notes and padding."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from fedcond.errors import InputError
from fedcond.partitions.dataset import Array
from fedcond.partitions.names import composed
from fedcond.partitions.sources.limits import MOST_COLUMNS, require_within_memory_limit
from fedcond.partitions.sources.options import ReadOptions
from fedcond.partitions.tables.cells import is_number, is_word
from fedcond.partitions.tables.lines import Row, read_rows

_LONGEST_PREAMBLE = 30
_LOOKAHEAD = 200
_TOTALS = re.compile(r"(grand )?totals?:?|sum|summe|gesamt", re.IGNORECASE)


@dataclass(frozen=True)
class Sheet:
    """Each column holds texts, or numbers where the format has types."""

    source: str
    names: list[str] | None  # None: there is no header
    columns: list[Array]
    lines: Array
    delimiter: str = ""

    def where(self, row: int) -> str:
        return f"{self.source}, {'line' if self.delimiter else 'row'} {self.lines[row]}"


def key_of(name: str) -> str:
    """Return what two spellings of one column's name have in common."""
    return re.sub(r"[\s_-]+", " ", composed(name).casefold()).strip()


def read_sheet(path: Path, options: ReadOptions, likely_names: Collection[str]) -> Sheet:
    with path.open("rb") as file:
        if file.read(4) == b"PAR1" or path.suffix.lower() in (".parquet", ".pq"):
            return _read_parquet(path)
    rows, delimiter = read_rows(path, options.encoding)
    width = _usual_width(rows)
    if width > MOST_COLUMNS:
        raise InputError(f"{path} has {width} columns, over the limit of {MOST_COLUMNS}")
    likely = {key_of(name) for name in likely_names if not is_number(name)}
    rows = _without_footer(rows[_preamble(rows, width, likely) :], width)
    header = _has_header(rows, likely, path) if options.header is None else options.header
    names = None
    if header:
        names, rows = rows[0].cells, [row for row in rows[1:] if row.cells != rows[0].cells]
        if len(names) == width - 1 and all(row.cells[-1] for row in rows):
            names = ["", *names]  # R leaves its column of row names without a heading
        width = max(width, len(np.trim_zeros(np.array([bool(name) for name in names]), "b")))
        names = (names + [""] * width)[:width]
    if not rows:
        raise InputError(f"{path} has a header but no rows")
    cells = np.array([_fitted(row, width, names, path) for row in rows], dtype=object)
    return Sheet(str(path), names, list(cells.T), np.array([row.line for row in rows]), delimiter)


def from_frame(frame: pd.DataFrame, source: str) -> Sheet:
    frame = frame.dropna(how="all")
    if frame.empty:
        raise InputError(f"{source} is empty")
    if frame.shape[1] > MOST_COLUMNS:
        raise InputError(f"{source} has {frame.shape[1]} columns, over the limit of {MOST_COLUMNS}")
    columns = []
    for _, series in frame.items():
        if pd.api.types.is_float_dtype(series):
            columns.append(series.to_numpy(dtype=np.float64, na_value=np.nan))
        else:  # whole numbers too, because an id may have more digits than a float keeps
            texts = [
                "" if gap else str(v).strip() for v, gap in zip(series, series.isna(), strict=True)
            ]
            columns.append(np.array(texts, dtype=object))
    return Sheet(source, [str(name) for name in frame.columns], columns, np.arange(len(frame)) + 1)


def _read_parquet(path: Path) -> Sheet:
    import pyarrow as pa
    from pyarrow import parquet

    try:
        metadata = parquet.read_metadata(path)
        require_within_memory_limit(8 * metadata.num_rows * metadata.num_columns, path)
        frame = pd.read_parquet(path)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from None
    return from_frame(frame.reset_index(drop=not any(frame.index.names)), str(path))


def _usual_width(rows: list[Row]) -> int:
    sample = rows[:_LOOKAHEAD] + rows[-_LOOKAHEAD:]
    counts = Counter(len(row.cells) for row in sample if row.filled > 1)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _preamble(rows: list[Row], width: int, likely: set[str]) -> int:
    """Count the rows of titles and notes above the table."""
    top = rows[:_LONGEST_PREAMBLE]
    fullest = max(row.filled for row in rows[:_LOOKAHEAD])
    for place, row in enumerate(top):
        named = likely & set(map(key_of, row.cells))
        if named and row.filled >= fullest - 1 and not any(map(is_number, row.cells)):
            return place
    for place, row in enumerate(top):
        first = next(filter(None, row.cells))
        sparse = row.filled == 1 < fullest or (
            2 * row.filled <= fullest and not _looks_like_data(row)
        )
        comment = first.startswith("#") and len(row.cells) != width
        if not (is_word(first) and (sparse or comment or len(row.cells) < width - 1)):
            return place
    return 0


def _looks_like_data(row: Row) -> bool:
    return bool(row.cells[-1]) and any(map(is_number, row.cells))


def _without_footer(rows: list[Row], width: int) -> list[Row]:
    end = len(rows)
    while end > 2 and width > 1:
        row = rows[end - 1]
        first = next(filter(None, row.cells))
        above = rows[max(1, end - _LOOKAHEAD) : end - 1]
        is_new = all(first not in other.cells for other in above)
        note = row.filled == 1 and first == row.cells[0] and is_word(first) and is_new
        if not (note or (_TOTALS.fullmatch(first) and is_new)):
            break
        end -= 1
    return rows[:end]


def _has_header(rows: list[Row], likely: set[str], path: Path) -> bool:
    first, below = rows[0].cells, [row.cells for row in rows[1:_LOOKAHEAD]]
    columns = [[cells[at] for cells in below if at < len(cells)] for at in range(len(first))]
    once = [cell for cell, column in zip(first, columns, strict=True) if cell not in column]
    counting = ([str(n) for n in range(start, start + len(first))] for start in (0, 1))
    if likely & set(map(key_of, once)) or (len(first) > 3 and first in counting):
        return True
    numeric = [sum(map(is_number, column)) > sum(map(is_word, column)) for column in columns]
    heads = [cell for cell, is_numeric in zip(first, numeric, strict=True) if is_numeric]
    words, numbers = sum(map(is_word, heads)), sum(map(is_number, heads))
    if words > numbers or (not heads and len(once) == len(first)):
        return True
    if (heads and not words) or (not heads and 2 * len(once) < len(first)):
        return False
    raise InputError(
        f"{path}, line {rows[0].line}: cannot tell whether this is a header or data; "
        "set header=yes or header=no"
    )


def _fitted(row: Row, width: int, names: list[str] | None, path: Path) -> list[str]:
    """Pad or trim a row, if no more than empty cells at its end are at stake."""
    cells = row.cells
    if len(cells) == width:
        return cells
    needed = width if names is None else max(at + 1 for at, name in enumerate(names) if name)
    if any(cells[width:]) or len(cells) < needed:
        raise InputError(f"{path}, line {row.line} has {len(cells)} cells, but the table {width}")
    return (cells + [""] * width)[:width]
