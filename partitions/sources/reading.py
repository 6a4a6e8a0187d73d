"""From a path to a data set: telling what a file or folder holds."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcond.errors import InputError, listing, suggestion
from fedcond.partitions.dataset import Dataset
from fedcond.partitions.names import encode_names
from fedcond.partitions.sources import images
from fedcond.partitions.sources.arrays import holds_idx, read_idx_folder, read_npz
from fedcond.partitions.sources.joining import join, join_clients
from fedcond.partitions.sources.limits import MOST_CLASSES
from fedcond.partitions.sources.listing import is_test_split, visible
from fedcond.partitions.sources.named import NAMES
from fedcond.partitions.sources.options import ReadOptions

_TABLES = (".csv", ".tsv", ".tab", ".data", ".parquet", ".pq")
# Read as tables when named outright, or when a folder holds nothing likelier.
_PLAIN_TEXT = (".txt", ".dat")
_NOTES = ("readme", "license", "licence", "notes", "index")


def read_source(source: str, options: ReadOptions) -> Dataset:
    if source.startswith("hf:"):
        from fedcond.partitions.sources.hub import read_hub

        return read_hub(source.removeprefix("hf:"), options)
    path = Path(source).expanduser()
    try:
        if path.is_file():
            return _read_file(path, options)
        if path.is_dir():
            return _read_folder(path, options)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
    if len(path.parts) > 1 or path.suffix:
        raise InputError(f"there is no file or folder {source}")
    raise InputError(f"{source!r} is neither a path nor a data set; {suggestion(source, NAMES)}")


def require_classes(dataset: Dataset, source: str) -> None:
    count = len(dataset.classes)
    if count < 2:
        raise InputError(f"{source} has only the class {listing(dataset.classes)}")
    if count > MOST_CLASSES:
        raise InputError(f"{source} has {count} classes, over the limit of {MOST_CLASSES}")


def _read_file(path: Path, options: ReadOptions) -> Dataset:
    if path.suffix.lower() == ".npz":
        return read_npz(path, labelled=options.labelled)
    if images.is_image(path):
        raise InputError(f"{path} is one image; give a folder with a folder for each class")
    from fedcond.partitions.tables.table import read_table  # imports pandas

    return read_table(path, options)


def _read_folder(folder: Path, options: ReadOptions) -> Dataset:
    if holds_idx(folder):
        return read_idx_folder(folder)
    if images.holds_classes(folder):
        return images.read_image_folder(folder, options)
    files = data_files(folder)
    if not files:
        raise InputError(f"{folder} holds no folders of images, tables, .npz or IDX files")
    names = [file.stem for file in files]
    if len(set(names)) < len(names):
        twice = max(names, key=names.count)
        raise InputError(f"{folder} holds several files named {twice}: keep one for each client")
    if len(files) == 1:
        return _read_file(files[0], options)
    parts = {file.stem: _read_file(file, options) for file in files}
    splits = [is_test_split(name) for name in parts]
    if None not in splits:
        tests = np.repeat(np.array(splits, dtype=bool), [len(p.y) for p in parts.values()])
        return replace(_join_rows(parts), is_test=tests if tests.any() else None)
    return _join_rows(parts) if options.client_column or options.one_client else join_clients(parts)


def _join_rows(parts: dict[str, Dataset]) -> Dataset:
    """Join files whose names are not clients, though a column of theirs may be."""
    joined = join(parts)
    named = [np.array(p.owner_names)[p.owners] for p in parts.values() if p.owners is not None]
    if len(named) < len(parts):
        return joined
    owners, names = encode_names(np.concatenate(named))
    return replace(joined, owners=owners, owner_names=names)


def data_files(folder: Path) -> list[Path]:
    files = [f for f in visible(folder) if f.is_file() and f.stem.casefold() not in _NOTES]
    likely = [file for file in files if file.suffix.lower() in (*_TABLES, ".npz")]
    return likely or [file for file in files if file.suffix.lower() in _PLAIN_TEXT]
