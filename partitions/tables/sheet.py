"""A table's named columns, from a file of any format or from a data frame."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from fedcond.errors import InputError, listing
from fedcond.partitions.dataset import Array
from fedcond.partitions.sources.limits import (
    MOST_COLUMNS,
    require_at_most,
    require_within_memory_limit,
)
from fedcond.partitions.sources.listing import WORKBOOKS
from fedcond.partitions.sources.options import ReadOptions
from fedcond.partitions.tables.layout import find_table
from fedcond.partitions.tables.lines import read_rows
from fedcond.partitions.tables.numbers import Texts
from fedcond.partitions.tables.workbook import read_workbook


@dataclass(frozen=True)
class Sheet:
    """Each column holds texts, or numbers where the format has types."""

    source: str
    names: list[str] | None  # None: there is no header
    columns: list[Texts | Array]
    lines: Array
    delimiter: str = ""

    def where(self, row: int) -> str:
        return f"{self.source}, {'line' if self.delimiter else 'row'} {self.lines[row]}"

    def has_texts(self, place: int) -> bool:
        return not isinstance(self.columns[place], np.ndarray)

    def is_empty(self, place: int) -> bool:
        column = self.columns[place]
        return not np.any(compute.binary_length(column) if self.has_texts(place) else column)


def read_sheet(path: Path, options: ReadOptions, likely_names: Collection[str]) -> Sheet:
    with path.open("rb") as file:
        if file.read(4) == b"PAR1" or path.suffix.lower() in (".parquet", ".pq"):
            return _read_parquet(path, options)
    if path.suffix.lower() in WORKBOOKS:
        rows, delimiter = read_workbook(path, options), ""
    else:
        rows, delimiter = read_rows(path, options)
    names, rows, width = find_table(rows, path, options, likely_names)
    return Sheet(str(path), names, list(map(rows.column, range(width))), rows.lines, delimiter)


def from_frame(frame: pd.DataFrame, source: str, options: ReadOptions) -> Sheet:
    require_at_most(frame.shape[1], MOST_COLUMNS, "columns", source)
    lines, empty = np.arange(len(frame)) + 1, frame.isna().all(axis=1).to_numpy()
    if empty.any() and not options.keeps_empty_rows:
        options.note(f"{source}: passed over the empty row(s) {listing(lines[empty])}")
        frame, lines = frame[~empty], lines[~empty]
    if frame.empty:
        raise InputError(f"{source} is empty")
    columns = [_column(series) for _, series in frame.items()]
    return Sheet(source, [str(name) for name in frame.columns], columns, lines)


def _column(series: pd.Series) -> Texts | Array:
    if pd.api.types.is_float_dtype(series):
        return series.to_numpy(dtype=np.float64, na_value=np.nan)
    if pd.api.types.is_integer_dtype(series):  # an id may have more digits than a float keeps
        numbers = pa.chunked_array(pa.array(series)).combine_chunks()
        return numbers.cast(pa.large_string()).fill_null("")
    texts = ["" if gap else str(v).strip() for v, gap in zip(series, series.isna(), strict=True)]
    return pa.array(texts, pa.large_string())


def _read_parquet(path: Path, options: ReadOptions) -> Sheet:
    from pyarrow import parquet

    try:
        metadata = parquet.read_metadata(path)
        require_within_memory_limit(8 * metadata.num_rows * metadata.num_columns, path)
        frame = pd.read_parquet(path)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from None
    return from_frame(frame.reset_index(drop=not any(frame.index.names)), str(path), options)
