"""Folders of images: by class, and above that by client, by split, or by both."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedcond.errors import InputError
from fedcond.partitions.dataset import Array, Dataset
from fedcond.partitions.names import composed, encode_names, loose_positions, merge_names
from fedcond.partitions.sources.limits import require_within_memory_limit
from fedcond.partitions.sources.listing import is_test_split, visible
from fedcond.partitions.sources.options import ReadOptions

if TYPE_CHECKING:
    from PIL.Image import Image

_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_DEEPEST = 4
_LARGEST_KEPT_SIDE = 64
_USUAL_SIDE = 32
_MOST_PIXELS = 100_000_000


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def image_files(folder: Path, depth: int = _DEEPEST) -> Iterator[Path]:
    for entry in visible(folder):
        if entry.is_dir():
            yield from image_files(entry, depth - 1) if depth else ()
        elif is_image(entry):
            yield entry


def holds_classes(folder: Path) -> bool:
    """Tell a folder of images from a folder of tables that has a subfolder of pictures."""
    holders = [sub for sub in visible(folder) if sub.is_dir() and next(image_files(sub), None)]
    tables = any(f.suffix.lower() in (".csv", ".tsv", ".parquet", ".npz") for f in visible(folder))
    return len(holders) > tables


def read_image_folder(folder: Path, options: ReadOptions) -> Dataset:
    places = {file: _place(file.relative_to(folder)) for file in image_files(folder)}
    depths = [len(names) for names, _ in places.values()]
    depth = max(set(depths) - {0}, key=depths.count, default=0)
    if not 1 <= depth <= (1 if options.one_client else 2):
        layouts = "CLASS/" if options.one_client else "CLASS/ or CLIENT/CLASS/"
        raise InputError(f"{folder} should hold images under {layouts}, like {next(iter(places))}")
    # A logo beside the folders is a stray file, but a folder at the wrong depth is lost data.
    inner = {
        parent for file, (n, _) in places.items() if len(n) == depth for parent in file.parents
    }
    for file, (names, _) in places.items():
        if len(names) != depth and file.parent not in inner:
            raise InputError(f"{file} lies at another depth than most images in {folder}")
    files = [file for file, (names, _) in places.items() if len(names) == depth]
    labels = [places[file][0][-1] for file in files]
    holders = [places[file][0][0] if depth == 2 else "" for file in files]
    owners, owner_names = encode_names(holders)
    by_owner: dict[int, list[str]] = {}
    for owner, label in zip(owners.tolist(), labels, strict=True):
        by_owner.setdefault(owner, []).append(label)
    classes = merge_names([encode_names(by_owner[owner])[1] for owner in sorted(by_owner)])
    dataset = Dataset(read_images(files, options), loose_positions(labels, classes), classes)
    if (tests := np.array([places[file][1] for file in files])).any():
        dataset = replace(dataset, is_test=tests)
    return replace(dataset, owners=owners, owner_names=owner_names) if depth == 2 else dataset


def _place(relative: Path) -> tuple[list[str], bool]:
    """Return an image's folders, less the one that names its split, and whether it is a test."""
    *above, own = map(composed, relative.parts[:-1] or ("",))
    names = [name for name in above if is_test_split(name) is None]
    return [*names, own] if own else [], any(is_test_split(name) for name in above)


def read_images(files: Sequence[Path], options: ReadOptions) -> Array:
    """Decode files to one size and mode: their own if they agree and are small."""
    size, channels = options.image_size, options.image_channels
    if size is None or channels is None:
        headers = set()
        for file in files:
            with _opened(file) as image:
                headers.add((image.height, image.width, is_grey(image)))
        size, channels = common_form(headers, options)
    require_within_memory_limit(len(files) * size[0] * size[1] * channels, "these images")
    pixels = np.empty((len(files), *size, channels), dtype=np.uint8)
    for place, file in enumerate(files):
        with _opened(file) as image:
            pixels[place] = to_pixels(image, size, channels)
    return pixels


def common_form(
    headers: set[tuple[int, int, bool]], options: ReadOptions
) -> tuple[tuple[int, int], int]:
    if options.image_channels == 2:
        raise InputError("image-channels must be 1 or 3")
    sizes = {(height, width) for height, width, _ in headers}
    keep = len(sizes) == 1 and max(min(sizes)) <= _LARGEST_KEPT_SIDE
    size = options.image_size or (min(sizes) if keep else (_USUAL_SIDE, _USUAL_SIDE))
    return size, options.image_channels or (1 if all(grey for *_, grey in headers) else 3)


def is_grey(image: "Image") -> bool:
    return image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")


def to_pixels(image: "Image", size: tuple[int, int], channels: int) -> Array:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # converting would clip at 255
        values = np.asarray(image, dtype=np.float64)
        top = 65535 if "16" in image.mode or values.max() > 255 else 255 if values.max() > 1 else 1
        image = Image.fromarray(np.rint(values * 255 / top).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR)).reshape(*size, channels)


@contextmanager
def _opened(file: Path) -> Iterator["Image"]:
    from PIL import Image

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(file) as image:
                if image.width * image.height > _MOST_PIXELS:
                    raise ValueError(f"it has over {_MOST_PIXELS:,} pixels")
                yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {file}: {error}") from None
