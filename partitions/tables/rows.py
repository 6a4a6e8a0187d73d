"""A file's rows of cells, held in one Arrow array, so that a million cost little memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
from pyarrow import compute

from fedcond.partitions.dataset import Array
from fedcond.partitions.tables.numbers import Texts

_AT_ONCE = 500


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def first(self) -> str:
        return next(filter(None, self.cells))


@dataclass(frozen=True)
class Rows:
    cells: Texts  # row after row, and then one empty cell
    lines: Array
    starts: Array
    widths: Array
    reaches: Array  # each row's width without the empty cells at its end

    @classmethod
    def of(cls, numbered: Iterable[tuple[int, list[str]]]) -> "Rows":
        """Take rows with their line numbers. Each has a cell, and no cell has a NUL."""
        waiting, parts, counts = iter(numbered), [], [np.zeros((3, 0), np.int64)]
        while chunk := list(islice(waiting, _AT_ONCE)):
            lines, rows = zip(*chunk, strict=True)
            # Arrow cuts one long text several times as fast as it takes many short ones.
            joined = pa.array(["\0".join(map("\0".join, rows))], pa.large_string())
            texts = compute.split_pattern(joined, "\0").flatten()
            parts.append(compute.utf8_trim_whitespace(texts))
            widths = np.array(list(map(len, rows)))
            starts = np.cumsum(widths) - widths
            ends = np.arange(1, len(texts) + 1) * (np.asarray(compute.binary_length(parts[-1])) > 0)
            counts.append(np.array([lines, widths, np.maximum.reduceat(ends, starts) - starts]))
        numbers, widths, reaches = np.hstack(counts)
        cells = pa.concat_arrays([*parts, pa.array([""], pa.large_string())])
        return cls(cells, numbers, np.cumsum(widths) - widths, widths, reaches.clip(min=0))

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, chosen: slice | Array) -> "Rows":
        parts = (self.lines, self.starts, self.widths, self.reaches)
        return Rows(self.cells, *(part[chosen] for part in parts))

    def row(self, at: int) -> Row:
        start = self.starts[at]
        return Row(int(self.lines[at]), self.cells[start : start + self.widths[at]].to_pylist())

    def listed(self) -> list[Row]:
        return list(map(self.row, range(len(self))))

    def column(self, at: int) -> Texts:
        """A row that is too short has an empty cell in it."""
        return self.cells.take(np.where(at < self.widths, self.starts + at, len(self.cells) - 1))

    def equal_to(self, cells: list[str]) -> Array:
        same: Array = self.widths == len(cells)
        for at, cell in enumerate(cells):
            if same.any():
                same[same] = np.asarray(compute.equal(self[same].column(at), cell))
        return same
