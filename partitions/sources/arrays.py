"""Data sets held as arrays: `.npz` files and folders of IDX files."""

import gzip
import math
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcond.errors import InputError, NoLabelsError, listing
from fedcond.partitions.dataset import Array, Column, Dataset
from fedcond.partitions.names import encode_names
from fedcond.partitions.sources.limits import require_within_memory_limit

_IDX_PARTS = {
    "x_train": (("train",), "images"),
    "y_train": (("train",), "labels"),
    "x_test": (("t10k", "test"), "images"),
    "y_test": (("t10k", "test"), "labels"),
}


def read_npz(path: Path, *, labelled: bool = True) -> Dataset:
    try:
        with zipfile.ZipFile(path) as archive:
            require_within_memory_limit(sum(item.file_size for item in archive.infolist()), path)
        with np.load(path, allow_pickle=False) as stored:
            arrays = {name: stored[name] for name in stored.files}
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a readable .npz file without pickle: {error}") from None
    if not labelled:
        x = arrays.get("x", arrays.get("x_test"))
        if x is None and len(arrays) != 1:
            raise InputError(f"{path} needs an array named x; it has {listing(arrays)}")
        x = next(iter(arrays.values())) if x is None else x
        arrays = {"x": x, "y": np.zeros(x.shape[:1], dtype=int)}
    return from_arrays(arrays, path)


def holds_idx(folder: Path) -> bool:
    return any(folder.glob("*images*idx3*"))


def read_idx_folder(folder: Path) -> Dataset:
    arrays = {}
    for key, (splits, kind) in _IDX_PARTS.items():
        found = {file for split in splits for file in folder.glob(f"*{split}-{kind}*idx*")}
        files = sorted(file for file in found if file.is_file())
        if len({file.name.removesuffix(".gz") for file in files}) > 1:
            raise InputError(f"{folder} holds several data sets: {listing(f.name for f in files)}")
        if files:
            arrays[key] = _read_idx(files[0])
        elif key.endswith("train"):
            raise InputError(f"{folder} has no IDX file named like train-{kind}-idx*-ubyte")
    return from_arrays(arrays, folder)


def _read_idx(path: Path) -> Array:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            magic = file.read(4)
            if len(magic) < 4 or magic[:3] != b"\x00\x00\x08":
                raise ValueError("it does not start like an IDX file of bytes")
            shape = [int.from_bytes(file.read(4), "big") for _ in range(magic[3])]
            require_within_memory_limit(math.prod(shape), path)
            return np.frombuffer(file.read(), dtype=np.uint8).reshape(shape)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def from_arrays(arrays: Mapping[str, Array], source: object) -> Dataset:
    """Build a data set from `x` and `y`, or from `x_train`, `y_train`, `x_test` and `y_test`."""
    suffixes = [suffix for suffix in ("_train", "_test") if f"x{suffix}" in arrays]
    suffixes = suffixes if "x_train" in arrays else [""]
    for key in (f"{name}{suffix}" for suffix in suffixes for name in "xy"):
        if key not in arrays or arrays[key].ndim == 0 or not len(arrays[key]):
            raise (InputError if any(name[:1] == "y" for name in arrays) else NoLabelsError)(
                f"{source} has no samples in an array {key}: it needs x and y, or x_train and "
                f"y_train (with x_test and y_test if split); it has {listing(arrays)}"
            )
    sizes = [len(arrays[f"x{suffix}"]) for suffix in suffixes]

    def joined(name: str) -> Array:
        parts = [arrays.get(f"{name}{suffix}", np.empty(0)) for suffix in suffixes]
        if [len(np.atleast_1d(part)) for part in parts] != sizes:
            raise InputError(f"{source}: {name} does not have one entry for each sample in x")
        if len({part.shape[1:] for part in parts}) > 1:
            raise InputError(f"{source}: {name}_train and {name}_test differ in shape")
        return np.concatenate(parts)

    x = _as_samples(joined("x"), source)
    y, classes = _as_labels(joined("y"), arrays.get("class_names"), source)
    dataset = Dataset(x, y, classes)
    if x.ndim == 2:
        dataset = replace(dataset, columns=tuple(Column(str(n + 1)) for n in range(x.shape[1])))
    if len(suffixes) == 2:
        dataset = replace(dataset, is_test=np.arange(len(x)) >= sizes[0])
    if f"client{suffixes[0]}" in arrays:
        owners, names = encode_names(joined("client"))
        dataset = replace(dataset, owners=owners, owner_names=names)
    if f"group{suffixes[0]}" in arrays:
        dataset = replace(dataset, groups=encode_names(joined("group"))[0])
    if "fine_to_coarse" in arrays:
        coarse, names = _as_labels(
            arrays["fine_to_coarse"], arrays.get("coarse_class_names"), source
        )
        if len(coarse) != len(classes):
            raise InputError(f"{source}: fine_to_coarse does not have one entry for each class")
        dataset = replace(dataset, superclass_of=tuple(coarse.tolist()), superclasses=names)
    return dataset


def _as_samples(x: Array, source: object) -> Array:
    if x.dtype.kind not in "biuf" or x.ndim not in (2, 3, 4) or 0 in x.shape:
        raise InputError(f"{source}: x must be rows or images of numbers, not {x.dtype} {x.shape}")
    if x.ndim == 2:
        if np.isinf(x).any():
            raise InputError(f"{source}: x holds infinite values")
        return x.astype(np.float64)
    if x.ndim == 3:
        x = x[..., None]
    elif x.shape[1] <= 4 < x.shape[3]:
        x = x.transpose(0, 2, 3, 1)
    if x.dtype == np.uint8:
        return np.ascontiguousarray(x)
    low, high = x.min(), x.max()
    if not (low >= 0 and high <= 255):
        raise InputError(f"{source}: pixels must lie in 0 to 1 or 0 to 255, not {low} to {high}")
    return np.ascontiguousarray(np.rint(x * (255.0 if high <= 1 else 1.0)), dtype=np.uint8)


def _as_labels(y: Array, names: Array | None, source: object) -> tuple[Array, tuple[str, ...]]:
    if y.size != len(y):
        raise InputError(f"{source}: y must hold one label for each sample, not shape {y.shape}")
    y = y.reshape(-1)
    if y.dtype.kind == "f":
        if not (np.isfinite(y) & (y == np.rint(y))).all():
            raise InputError(f"{source}: y must hold classes, but has fractions or NaN")
        y = y.astype(np.int64)
    if y.dtype.kind == "S":
        y = np.char.decode(y, "utf-8")
    if names is None or y.dtype.kind not in "iu":
        return encode_names(y)
    classes = tuple(str(name) for name in names.astype(str))
    if y.min() < 0 or y.max() >= len(classes) or len(set(classes)) < len(classes):
        raise InputError(f"{source}: class_names must name each of {y.min()} to {y.max()} once")
    return y.astype(np.int64), classes
