"""An ensemble's sites, and their rows as trees take them."""

from dataclasses import replace

import numpy as np

from fedcond.errors import InputError
from fedcond.partitions.dataset import Array, Column, Dataset
from fedcond.partitions.population import Population
from fedcond.partitions.randomness import generator
from fedcond.partitions.scenarios.natural import natural
from fedcond.partitions.schema import Schema
from fedcond.partitions.splits import hold_out
from fedcond_app.config.ensemble import EXAMPLE, EnsembleSettings
from fedcond_app.data.loading import load_dataset


def simulate_sites(settings: EnsembleSettings) -> Population:
    source = settings.dataset
    dataset = _machines(settings) if source == EXAMPLE else load_dataset(source, settings)
    if dataset.classes or dataset.is_images:
        raise InputError("an ensemble needs a CSV, TSV or Parquet table whose label is a number")
    if dataset.owners is None:
        dataset = _dealt(dataset, settings)
    population = natural(dataset, settings.own_split())
    for index in range(len(population.shares)):
        validation_split(population, index, settings)
    return population


def validation_split(
    population: Population, index: int, settings: EnsembleSettings
) -> tuple[Array, Array]:
    share, groups = population.shares[index], population.dataset.groups
    rng = generator(settings.seed, "validation", share.name)
    own = None if groups is None else np.asarray(groups[share.train])
    try:
        return hold_out(population.dataset.y[share.train], own, settings.validation_fraction, rng)
    except InputError:
        raise InputError(
            f"site {share.name!r} needs three groups, for training, validation and tests"
        ) from None


def tree_inputs(schema: Schema, x: Array) -> Array:
    """Standardise numbers and keep their gaps; give each category a column."""
    columns = [
        values[:, None] == np.arange(len(feature.categories))
        if feature.categories is not None
        else (values[:, None] - feature.mean) / feature.scale
        for feature, values in zip(schema.features, x.T, strict=True)
    ]
    return np.hstack(columns).astype(np.float32)


def _dealt(dataset: Dataset, settings: EnsembleSettings) -> Dataset:
    """Deal whole groups, or else rows, to the sites in turn."""
    units = np.arange(len(dataset.y)) if dataset.groups is None else dataset.groups
    count = int(units.max()) + 1
    if count < 3 * settings.clients:
        raise InputError(
            f"{count} groups or rows cannot give clients={settings.clients} three each"
        )
    owners = generator(settings.seed, "sites").permutation(count)[units] % settings.clients
    names = tuple(f"site{place}" for place in range(settings.clients))
    return replace(dataset, owners=owners, owner_names=names)


def _machines(settings: EnsembleSettings) -> Dataset:
    """Generated tool wear: each site runs fifteen tools at its own load."""
    tools, cuts = 15 * settings.clients, 50
    rng = generator(settings.seed, "machines")
    tool = np.repeat(np.arange(tools), cuts)
    site = tool % settings.clients
    load = rng.normal(1 + site / settings.clients, 0.15)
    wear = (
        0.05
        + 0.2 * np.tile(np.linspace(0, 1, cuts), tools) ** 1.5 * rng.uniform(0.7, 1.3, tools)[tool]
    )
    force = load * (100 + 400 * wear) + rng.normal(0, 6, len(tool))
    vibration = np.sqrt(wear) * (2 + load) + rng.normal(0, 0.15, len(tool))
    return Dataset(
        np.stack([load, force, vibration], axis=1),
        wear,
        (),
        (Column("load"), Column("force"), Column("vibration")),
        owners=site,
        owner_names=tuple(f"site{place}" for place in range(settings.clients)),
        groups=tool,
    )
