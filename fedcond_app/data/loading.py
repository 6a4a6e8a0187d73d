"""From settings to a data set."""

from dataclasses import replace
from functools import lru_cache

from fedcond.errors import InputError
from fedcond.partitions.dataset import Dataset
from fedcond.partitions.sources.joining import map_labels
from fedcond.partitions.sources.named import NAMES, read_named
from fedcond.partitions.sources.options import ReadOptions
from fedcond.partitions.sources.reading import read_source
from fedcond_app.config.base import read_list, read_table
from fedcond_app.config.given_schema import given_schema
from fedcond_app.config.settings import DataSettings


def read_options(settings: DataSettings) -> ReadOptions:
    options = ReadOptions(
        columns=settings.columns,
        regression={"regression": True, "classification": False}.get(
            "classification" if settings.label_map else settings.task
        ),
        prefers_quantities=settings.prefers_quantities,
        revision=settings.revision,
        order_column=settings.order_column,
        text_column=settings.text_column,
        image_column=settings.image_column,
        has_backbone=bool(settings.backbone),
        sheet=settings.sheet,
        bounds=settings.censored == "bound",
        signals={"yes": True, "no": False}.get(settings.signals),
        label_column=settings.label_column,
        client_column=settings.client_column,
        group_column=settings.group_column,
        ignore_columns=read_list(settings.ignore_columns, "ignore-columns"),
        categorical_columns=read_list(settings.categorical_columns, "categorical-columns"),
        missing_values=read_list(settings.missing_values, "missing-values"),
        header={"yes": True, "no": False}.get(settings.header),
        decimal=None if settings.decimal == "auto" else settings.decimal,
        encoding=None if settings.encoding == "auto" else settings.encoding,
        image_size=None if settings.image_size == "auto" else (settings.image_size,) * 2,
        image_channels=None if settings.image_channels == "auto" else settings.image_channels,
    )
    if settings.backbone:
        from fedcond_app.data.backbone import image_side  # imports torch

        options = replace(options, usual_side=image_side(settings) or options.usual_side)
    if (schema := given_schema(settings)) is None:
        return options
    columns = () if schema.image_shape else schema.features
    return replace(
        options,
        regression=schema.regression,
        only_columns=tuple(feature.name for feature in columns),
        categorical_columns=tuple(f.name for f in columns if f.categories is not None),
    )


def load_dataset(
    source: str,
    settings: DataSettings,
    options: ReadOptions | None = None,
    *,
    with_pixels: bool = False,
) -> Dataset:
    """`with_pixels` leaves images for a backbone to encode once a scenario has shifted them."""
    options = options or read_options(settings)
    if source not in NAMES:
        dataset = read_source(source, options)
    elif options.regression or options.order_column:
        raise InputError(f"{source} holds classes, without any quantity or order")
    else:
        seed = settings.seed if source == "fedcal" else 0
        dataset = _named(source, settings.cache, seed, settings.revision)
    mapped = map_labels(dataset, read_table(settings.label_map, "label-map"))
    if not (with_pixels and mapped.is_images):
        mapped = encoded(mapped, settings, options)
    return replace(mapped, notes=tuple(options.notes))


def encoded(dataset: Dataset, settings: DataSettings, options: ReadOptions) -> Dataset:
    if not settings.backbone:
        return dataset
    from fedcond_app.data.backbone import encode

    return encode(dataset, settings, options)


_named = lru_cache(maxsize=2)(read_named)
