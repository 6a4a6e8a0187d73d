"""From a table to a data set: which column is the label, the client, the group or a feature."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcond.errors import InputError, NoLabelsError, listing, suggestion
from fedcond.partitions.dataset import Array, Dataset
from fedcond.partitions.names import composed
from fedcond.partitions.sources.options import ReadOptions
from fedcond.partitions.tables import cells
from fedcond.partitions.tables.columns import ColumnReader, warn
from fedcond.partitions.tables.sheet import Sheet, key_of, read_sheet

USUAL_LABELS = ("label", "labels", "class", "target", "y")
_MOST_FRACTIONAL_CLASSES = 20


def read_table(path: Path, options: ReadOptions) -> Dataset:
    given = (options.label_column, options.client_column, options.group_column)
    likely = [*filter(None, given), *options.model_columns]
    likely += () if options.label_column else USUAL_LABELS
    return from_sheet(read_sheet(path, options, likely), options)


def from_sheet(sheet: Sheet, options: ReadOptions) -> Dataset:
    names = _column_names(sheet, options)
    finder = _Finder(sheet, names)
    label = finder.label(options.label_column) if options.labelled else None
    if options.model_columns:
        client = group = None
        features = [finder.place(name, "the model's column") for name in options.model_columns]
        if label in features:
            raise NoLabelsError(f"{sheet.source} has the model's columns, and none for the label")
    else:
        lenient = options.one_client  # a site's own file need not say whose it is
        client = finder.optional(options.client_column, "client-column", lenient=lenient)
        group = finder.optional(options.group_column, "group-column")
        ignored = {finder.place(name, "ignore-columns") for name in options.ignore_columns}
        taken = {label, client, group, *ignored}
        features = [at for at, name in enumerate(names) if name and at not in taken]
    if not features:
        raise InputError(f"{sheet.source} has no column left to learn from")
    categorical = {finder.place(n, "categorical-columns") for n in options.categorical_columns}
    numeric = [*features, *([label] if label is not None and options.numeric_label else [])]
    reader = ColumnReader(sheet, names, [at for at in numeric if at not in categorical], options)
    values, columns = zip(
        *(reader.feature(at, categorical=at in categorical) for at in features), strict=True
    )
    if options.model_columns:
        pairs = zip(columns, options.model_columns, strict=True)
        columns = tuple(replace(column, name=name) for column, name in pairs)
    y, classes, rows = _labels(reader, sheet, label, names, options)
    dataset = Dataset(np.stack(values, axis=1)[rows], y[rows], classes, columns)
    if client is not None:
        owners, owner_names = _keys(reader, sheet, client, names[client], rows)
        dataset = replace(dataset, owners=owners, owner_names=owner_names)
    if group is not None:
        dataset = replace(dataset, groups=_keys(reader, sheet, group, names[group], rows)[0])
    return dataset


class _Finder:
    def __init__(self, sheet: Sheet, names: list[str]) -> None:
        self._sheet, self._names = sheet, names

    def find(self, name: str) -> int | None:
        for spell in (str.casefold, key_of):
            spellings = [spell(own) for own in self._names]
            if spell(name) in spellings:
                return spellings.index(spell(name))
        return None

    def place(self, name: str, role: str) -> int:
        if (found := self.find(name)) is not None:
            return found
        by_number = re.fullmatch(r"-?[1-9]\d*", name) and not role.startswith("the model")
        if by_number and abs(int(name)) <= len(self._names):
            return int(name) - 1 if int(name) > 0 else len(self._names) + int(name)
        hint = suggestion(name, filter(None, self._names))
        if self._sheet.names is None:
            hint = f"without a header, its columns go by number, from 1 to {len(self._names)}"
        raise InputError(f"{self._sheet.source} has no column {name!r} ({role}); {hint}")

    def optional(self, name: str, role: str, *, lenient: bool = False) -> int | None:
        return None if not name else self.find(name) if lenient else self.place(name, role)

    def label(self, name: str) -> int:
        if name:
            try:
                return self.place(name, "label-column")
            except InputError as error:
                raise NoLabelsError(str(error)) from None
        if self._sheet.names is None:
            return max(at for at, own in enumerate(self._names) if own)
        found = [at for usual in USUAL_LABELS if (at := self.find(usual)) is not None]
        if len(found) > 1 and self._names[found[-1]].casefold() == "y":  # likelier a coordinate
            found.pop()
        if len(found) != 1:
            columns = listing(filter(None, self._names), most=20)
            kind = InputError if found else NoLabelsError
            raise kind(f"{self._sheet.source}: set label-column to one of {columns}")
        return found[0]


def _column_names(sheet: Sheet, options: ReadOptions) -> list[str]:
    """Name every column. Padding, and an index that has no heading, get "" and are left out."""
    if sheet.names is None:
        used = [bool((column != "").any()) for column in sheet.columns]
        first, count = used.index(True), len(used) - used[::-1].index(True)
        if len(used) == len(options.model_columns) and not options.labelled:
            return list(options.model_columns)
        if options.model_columns:  # gaps in a few new rows say nothing about padding
            first, count = 0, len(used)
        return [str(at + 1 - first) if first <= at < count else "" for at in range(len(used))]
    names = []
    for at, (heading, column) in enumerate(zip(sheet.names, sheet.columns, strict=True)):
        name = " ".join(composed(heading).split()).removeprefix("# ")
        if not name or re.fullmatch(r"Unnamed: \d+|__index_level_\d+__", name):
            name = "" if at == 0 or name or not any(column) else str(at + 1)
        names.append(name)
    twice = [name for name, n in Counter(map(str.casefold, names)).items() if name and n > 1]
    if twice:
        raise InputError(f"{sheet.source} has two columns named {twice[0]!r}")
    return names


def _labels(
    reader: ColumnReader, sheet: Sheet, place: int | None, names: list[str], options: ReadOptions
) -> tuple[Array, tuple[str, ...], Array]:
    """Return labels, classes, and the rows that have a label."""
    if place is None:
        return np.zeros(len(sheet.lines), dtype=np.int64), (), np.arange(len(sheet.lines))
    where = f"{sheet.source}: label column {names[place]!r}"
    classes: tuple[str, ...] = ()
    if options.numeric_label:
        if (y := reader.numbers(place)) is None:
            raise InputError(f"{where} must hold numbers")
        known = ~np.isnan(y)
    else:
        y, classes = reader.names(place, cells.BLANK_LABELS)
        known = y >= 0
        fractions = sum(
            cells.is_number(name) and not name.lstrip("+-").isdigit() for name in classes
        )
        if fractions > _MOST_FRACTIONAL_CLASSES:
            raise InputError(f"{where} holds quantities, not classes: see `fedcond ensemble`")
    if not known.any():
        raise NoLabelsError(f"{where} is empty")
    if not known.all():
        first = sheet.where(int(known.argmin()))
        warn(f"left out {(~known).sum()} row(s) without a label, the first at {first}")
    return y, classes, np.flatnonzero(known)


def _keys(
    reader: ColumnReader, sheet: Sheet, place: int, name: str, rows: Array
) -> tuple[Array, tuple[str, ...]]:
    codes, keys = reader.names(place, frozenset({""}))  # "NA" may well be a site
    if (gaps := rows[codes[rows] < 0]).size:
        raise InputError(f"{sheet.where(gaps[0])}: column {name!r} is empty")
    used, renumbered = np.unique(codes[rows], return_inverse=True)
    return renumbered, tuple(keys[code] for code in used)
