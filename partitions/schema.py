"""How clients agree on classes, columns and scaling without sharing a row."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from fedcond.errors import InputError, listing
from fedcond.partitions.dataset import Array, Samples
from fedcond.partitions.names import loose_positions, merge_names, natural_order, recode
from fedcond.partitions.population import Population


class Summary(BaseModel, frozen=True, allow_inf_nan=False):
    """One column or colour channel of one client's training data."""

    name: str
    count: int
    missing: int = 0
    mean: float = 0.0
    variance: float = 0.0
    categories: tuple[str, ...] | None = None


class Description(BaseModel, frozen=True):
    """All that a client says about its data before round 1, under every method."""

    name: str
    cluster: int = 0
    seen: bool = True
    train_examples: int
    test_examples: int
    fingerprint: str
    classes: tuple[str, ...]
    image_shape: tuple[int, ...] | None
    summaries: tuple[Summary, ...]


class Feature(BaseModel, frozen=True):
    name: str
    mean: float = 0.0
    scale: float = 1.0
    has_gaps: bool = False
    categories: tuple[str, ...] | None = None


class Schema(BaseModel, frozen=True):
    """The agreed form of the data. `features` are a table's columns or an image's channels."""

    classes: tuple[str, ...]
    image_shape: tuple[int, ...] | None  # height, width, channels
    features: tuple[Feature, ...]

    @property
    def input_shape(self) -> tuple[int, ...]:
        """What a model takes: (channels, height, width), or (features,)."""
        if self.image_shape:
            return (self.image_shape[2], *self.image_shape[:2])
        widths = (
            1 + f.has_gaps if f.categories is None else len(f.categories) for f in self.features
        )
        return (sum(widths),)

    def inputs(self, samples: Samples) -> Array:
        """Put columns in the agreed order, and categories under the agreed codes."""
        if samples.x.shape[1:] == self.image_shape:
            return samples.x
        if self.image_shape or samples.x.ndim != 2:
            mine, agreed = _form(samples.x.shape[1:]), _form(self.image_shape or ())
            raise InputError(f"the data is {mine}, but the model takes {agreed}")
        places = loose_positions([f.name for f in self.features], [c.name for c in samples.columns])
        if lacking := [f.name for f, place in zip(self.features, places, strict=True) if place < 0]:
            raise InputError(f"the data lacks the column(s) {listing(lacking)}")
        x: Array = samples.x[:, places]
        for at, (feature, place) in enumerate(zip(self.features, places, strict=True)):
            own = samples.columns[place].categories
            if own is not None and feature.categories is not None:
                x[:, at] = recode(x[:, at], loose_positions(own, feature.categories))
            elif (own is None) != (feature.categories is None) and not np.isnan(x[:, at]).all():
                wanted = "numbers" if feature.categories is None else "categories"
                raise InputError(f"column {feature.name!r} should hold {wanted}")
        return x

    def labels(self, samples: Samples) -> Array:
        """Return positions among the agreed classes."""
        labels: Array = loose_positions(samples.classes, self.classes)[samples.y]
        if (labels < 0).any():
            strange = samples.classes[samples.y[labels.argmin()]]
            raise InputError(
                f"class {strange!r} is not one of the model's: {listing(self.classes)}"
            )
        return labels


def describe(population: Population, index: int, fingerprint: str = "") -> Description:
    share, train = population.shares[index], population.train(index)
    return Description(
        name=share.name,
        cluster=share.cluster,
        seen=share.seen,
        train_examples=len(train),
        test_examples=len(share.test),
        fingerprint=fingerprint,
        classes=train.classes,
        image_shape=train.x.shape[1:] if train.x.ndim == 4 else None,
        summaries=summarise(train),
    )


def agreed_schema(population: Population, *, standardize: bool) -> Schema:
    """Return the schema that a run over these clients would agree on."""
    descriptions = [describe(population, index) for index in range(len(population.shares))]
    return agree(descriptions, standardize=standardize)


def summarise(samples: Samples) -> tuple[Summary, ...]:
    if samples.x.ndim == 4:
        return tuple(_channel(samples.x[..., c], str(c)) for c in range(samples.x.shape[3]))
    summaries = []
    for column, values in zip(samples.columns, samples.x.T, strict=True):
        present = values[~np.isnan(values)]
        summary = Summary(name=column.name, count=len(present), missing=len(values) - len(present))
        if column.categories is not None:
            met = natural_order(column.categories[int(code)] for code in np.unique(present))
            summary = summary.model_copy(update={"categories": met})
        elif len(present):
            moments = {"mean": float(present.mean()), "variance": float(present.var())}
            summary = summary.model_copy(update=moments)
        summaries.append(summary)
    return tuple(summaries)


def _channel(pixels: Array, name: str) -> Summary:
    total = int(pixels.sum(dtype=np.uint64))
    squares = int(np.square(pixels, dtype=np.uint16).sum(dtype=np.uint64))
    variance = (squares * pixels.size - total**2) / (255 * pixels.size) ** 2
    return Summary(name=name, count=pixels.size, mean=total / pixels.size / 255, variance=variance)


def agree(descriptions: Sequence[Description], *, standardize: bool) -> Schema:
    """Merge the training clients' descriptions, or name those that do not fit."""
    require_same_form(descriptions)
    training = [d for d in descriptions if d.seen]
    if not training:
        raise InputError("every client is unseen, so none is left to train")
    by_name = [{s.name.casefold(): s for s in d.summaries} for d in training]
    features = tuple(
        _feature(first.name, [own[first.name.casefold()] for own in by_name], standardize)
        for first in training[0].summaries
    )
    classes = merge_names([d.classes for d in descriptions])
    if len(classes) == 1:
        raise InputError(f"all clients together have only the class {listing(classes)}")
    return Schema(classes=classes, image_shape=training[0].image_shape, features=features)


def require_same_form(descriptions: Sequence[Description]) -> None:
    """Name the clients whose images, columns or classes do not fit the majority's."""
    forms = [_form(d.image_shape or ()) for d in descriptions]
    usual_form = Counter(forms).most_common(1)[0][0]
    columns = [frozenset(s.name.casefold() for s in d.summaries) for d in descriptions]
    usual_columns = Counter(columns).most_common(1)[0][0]
    misfits = []
    for description, form, own in zip(descriptions, forms, columns, strict=True):
        if form != usual_form:
            misfits.append(f"{description.name} has {form}, not {usual_form}")
            continue
        for verb, odd in (("lacks", usual_columns - own), ("alone has", own - usual_columns)):
            if odd:
                misfits.append(f"{description.name} {verb} the column(s) {listing(sorted(odd))}")
    misfits = misfits or _kind_conflicts(descriptions) + _class_conflicts(descriptions)
    if misfits:
        raise InputError(f"the clients' data do not fit together: {'; '.join(misfits[:6])}")


def _kind_conflicts(descriptions: Sequence[Description]) -> list[str]:
    holders: dict[tuple[str, bool], str] = {}
    for description in descriptions:
        for summary in description.summaries:
            if summary.count:
                key = (summary.name.casefold(), summary.categories is None)
                holders.setdefault(key, description.name)
    return [
        f"column {column!r} holds numbers at {holder} but text at {holders[column, False]}"
        for (column, numeric), holder in holders.items()
        if numeric and (column, False) in holders
    ]


def _class_conflicts(descriptions: Sequence[Description]) -> list[str]:
    """Find a client that seems to name its classes another way: the rest share theirs."""
    sets = [frozenset(name.casefold() for name in d.classes) for d in descriptions]
    usual, holders = Counter(sets).most_common(1)[0]
    if len(usual) < 2 or (holders < 2 and len(sets) > 2):
        return []
    return [
        f"{d.name} has the classes {listing(d.classes)}, and none of {listing(sorted(usual))}"
        for d, own in zip(descriptions, sets, strict=True)
        if not own & usual
    ]


def _feature(name: str, summaries: list[Summary], standardize: bool) -> Feature:
    if any(summary.categories for summary in summaries):
        return Feature(name=name, categories=merge_names([s.categories or () for s in summaries]))
    has_gaps = any(summary.missing for summary in summaries)
    count = sum(summary.count for summary in summaries)
    if not count or not standardize:
        return Feature(name=name, has_gaps=has_gaps)
    mean = sum(s.count * s.mean for s in summaries) / count
    spread = math.sqrt(
        sum(s.count * (s.variance + (s.mean - mean) ** 2) for s in summaries) / count
    )
    constant = spread <= 1e-12 * abs(mean)
    return Feature(name=name, mean=mean, scale=1.0 if constant else spread, has_gaps=has_gaps)


def _form(shape: tuple[int, ...]) -> str:
    return f"images of {'x'.join(map(str, shape))}" if len(shape) == 3 else "a table"
