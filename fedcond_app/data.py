"""From settings to a data set, and to the population of a simulation."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from fedcond.errors import InputError
from fedcond.partitions.dataset import Dataset
from fedcond.partitions.population import Population
from fedcond.partitions.scenarios.dealing import Request
from fedcond.partitions.scenarios.partitioners import by_partitioner
from fedcond.partitions.sources.joining import join_domains, map_labels
from fedcond.partitions.sources.named import NAMES, read_named
from fedcond.partitions.sources.options import ReadOptions
from fedcond.partitions.sources.reading import read_source, require_classes
from fedcond_app.config import plugins
from fedcond_app.config.base import read_list, read_table
from fedcond_app.config.settings import DataSettings, Settings

_PARTNERS = {"mnist": "fashion-mnist", "fashion-mnist": "mnist"}


def read_options(settings: DataSettings) -> ReadOptions:
    return ReadOptions(
        numeric_label=settings.numeric_label,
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


def load_dataset(
    source: str, settings: DataSettings, options: ReadOptions | None = None
) -> Dataset:
    if source in NAMES:
        dataset = _named(source, settings.cache, settings.seed if source == "fedcal" else 0)
    else:
        dataset = read_source(source, options or read_options(settings))
    return map_labels(dataset, read_table(settings.label_map, "label-map"))


@lru_cache(maxsize=2)
def _named(name: str, cache: Path, seed: int) -> Dataset:
    return read_named(name, cache, seed)


def simulate(settings: Settings) -> tuple[Settings, Population]:
    """Build the population, and return it with the settings that the data has decided."""
    dataset = load_dataset(settings.dataset, settings)
    require_classes(dataset, settings.dataset)
    shift = settings.shift
    if shift == "auto":
        shift = "label" if dataset.owners is None else "natural"
    if shift == "domain" and (other := settings.second_dataset or _PARTNERS.get(settings.dataset)):
        dataset = join_domains(dataset, load_dataset(other, settings))
    population = _scenario(shift, settings)(dataset, request_for(settings, shift))
    _require_sound(population, shift)
    seen = sum(share.seen for share in population.shares)
    # Where a scenario has no clusters, the number given still tells IFCA how many to look for.
    given = settings.clusters if population.clusters == 1 else "auto"
    decided = settings.replacing(
        shift=shift,
        clusters=population.clusters if given == "auto" else given,
        clients=seen,
        unseen_clients=len(population.shares) - seen,
    )
    if (smallest := min(len(share.train) for share in population.shares)) < 2 * settings.tasks:
        raise InputError(f"a client's {smallest} samples cannot fill tasks={settings.tasks}")
    return decided, population


def _scenario(shift: str, settings: Settings) -> Callable[[Dataset, Request], Population]:
    found = plugins.load("shift", shift)
    if hasattr(found, "load_partition"):
        return partial(by_partitioner, found, read_table(settings.shift_args, "shift-args"))
    return plugins.bound("shift", shift, settings.shift_args, positional=2)


def request_for(settings: Settings, shift: str) -> Request:
    embed = None
    if settings.embedding:
        from fedcond_app.learning.embedding import embed_images

        embed = partial(embed_images, settings=settings)
    usual_clusters = 4 if shift == "combined" else 2
    return replace(
        settings.own_split(),
        clients=settings.clients,
        clusters=usual_clusters if settings.clusters == "auto" else settings.clusters,
        unseen_clients=None if settings.unseen_clients == "auto" else settings.unseen_clients,
        embed=embed,
    )


def _require_sound(population: object, shift: str) -> None:
    if not isinstance(population, Population):
        raise InputError(f"shift={shift} returned {type(population).__name__}, not a Population")
    if {share.cluster for share in population.shares} != set(range(population.clusters)):
        raise InputError(f"shift={shift} must number its clusters from 0, without gaps")
    for share in population.shares:
        if not len(share.train) or not len(share.test):
            raise InputError(f"shift={shift} leaves client {share.name} without training or tests")
