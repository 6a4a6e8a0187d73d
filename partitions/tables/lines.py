"""From a text file's bytes to rows of cells: its encoding and its delimiter."""

import codecs
import csv
import io
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fedcond.errors import InputError
from fedcond.partitions.sources.limits import MOST_TEXT_BYTES, require_within_memory_limit

# The comma comes late, because beside any of the others it is likelier a decimal mark.
_DELIMITERS = ("\t", ";", "|", ",")
_SAMPLE_CHARACTERS = 2**20
_SAMPLE_ROWS = 200
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or an archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed",
    b"%PDF": "a PDF",
}


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def read_rows(path: Path, encoding: str | None) -> tuple[list[Row], str]:
    """Return the rows that hold anything, and the delimiter."""
    require_within_memory_limit(path.stat().st_size, path, MOST_TEXT_BYTES)
    text = _decode(path.read_bytes(), encoding, path).replace("\ufeff", "").rstrip("\x1a")
    if "\0" in text:
        raise InputError(f"{path} is not a text table")
    if hint := re.match(r'"?sep=(.)"?[;,]*(?=[\r\n])', text, re.IGNORECASE):  # Excel's
        text, delimiter = text[hint.end() :], hint[1]
    else:
        delimiter = _delimiter(text[:_SAMPLE_CHARACTERS])
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if reader.line_num - line > 1 and any(c.count(delimiter) > 3 * len(raw) for c in cells):
                raise csv.Error("a quote opens here and swallows the rows below")
            if any(cells):
                rows.append(Row(line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}") from None
    if not rows:
        raise InputError(f"{path} is empty")
    return rows, delimiter


def _decode(data: bytes, encoding: str | None, path: Path) -> str:
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise InputError(f"{path} is {kind}: save it as CSV or Parquet")
    encoding = encoding or next((name for bom, name in _BOMS if data.startswith(bom)), None)
    if encoding is None and data[:400].count(0) > len(data[:400]) // 3:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    for candidate in [encoding] if encoding else ["utf-8", "cp1252"]:
        try:
            return data.decode(candidate)
        except LookupError:
            raise InputError(f"encoding={candidate} is not a known encoding") from None
        except UnicodeDecodeError:
            continue
    raise InputError(f"{path} is not in {encoding or 'UTF-8 or Windows-1252'}: set encoding")


def _delimiter(sample: str) -> str:
    """Return the delimiter under which most rows have the same number of cells."""

    def agreeing_share(delimiter: str) -> float:
        lines = io.StringIO(sample, newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [row for row in islice(reader, _SAMPLE_ROWS) if "".join(row).strip(" ,;|\t")]
        except csv.Error:
            return 0.0
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(widths.values(), default=0) / max(len(rows), 1)

    best = max(_DELIMITERS, key=agreeing_share)
    return " " if agreeing_share(best) < 0.2 and agreeing_share(" ") > 0.8 else best
