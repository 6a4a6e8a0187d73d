"""New files, read into the form that a trained model has agreed on."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcond.errors import NoLabelsError
from fedcond.partitions.dataset import Array, Dataset, Samples
from fedcond.partitions.schema import Schema
from fedcond.partitions.sources import images
from fedcond.partitions.sources.options import ReadOptions
from fedcond.partitions.sources.reading import read_source
from fedcond_app.config.settings import DataSettings
from fedcond_app.data.loading import load_dataset, read_options


def read_inputs(path: Path, settings: DataSettings, schema: Schema) -> tuple[list[str], Array]:
    """Return a name for each sample (its file, or its row from 1) and the samples."""
    options = replace(_options(settings, schema), labelled=False)
    if schema.image_shape and path.exists():
        if path.is_file() and images.is_image(path):
            return [path.name], images.read_images([path], options)
        if path.is_dir() and (files := list(images.image_files(path))):
            names = [file.relative_to(path).as_posix() for file in files]
            return names, images.read_images(files, options)
    x = schema.inputs(_samples(read_source(str(path.absolute()), options)))
    return [str(row + 1) for row in range(len(x))], x


def read_reference(
    path: Path, settings: DataSettings, schema: Schema
) -> tuple[Array, Array | None]:
    """Return a new site's samples, and their labels if it has any."""
    loose = path.is_dir() and {file.parent for file in images.image_files(path)} == {path}
    try:
        if schema.image_shape and (loose or images.is_image(path)):
            raise NoLabelsError
        dataset = load_dataset(str(path.absolute()), settings, _options(settings, schema))
    except NoLabelsError:
        return read_inputs(path, settings, schema)[1], None
    samples = _samples(dataset)
    if dataset.is_test is not None and not dataset.is_test.all():
        samples = samples.take(np.flatnonzero(~dataset.is_test))
    return schema.inputs(samples), schema.labels(samples)


def _options(settings: DataSettings, schema: Schema) -> ReadOptions:
    options = replace(read_options(settings), one_client=True)
    if schema.image_shape:
        height, width, channels = schema.image_shape
        return replace(options, image_size=(height, width), image_channels=channels)
    return replace(
        options,
        model_columns=tuple(feature.name for feature in schema.features),
        categorical_columns=tuple(f.name for f in schema.features if f.categories is not None),
    )


def _samples(dataset: Dataset) -> Samples:
    return Samples(dataset.x, dataset.y, dataset.classes, dataset.columns)
