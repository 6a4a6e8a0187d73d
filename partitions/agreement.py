"""How the clients' descriptions become one schema."""

import math
from collections import Counter
from collections.abc import Sequence

from fedcond.errors import InputError, listing, suggestion
from fedcond.partitions.dataset import form_of
from fedcond.partitions.description import Description, Summary, describe
from fedcond.partitions.names import loose_positions, merge_names, natural_order, only_marks
from fedcond.partitions.pixels import Range, widest
from fedcond.partitions.population import Population
from fedcond.partitions.schema import Feature, Schema
from fedcond.partitions.sources.limits import (
    MOST_INPUTS,
    require_at_most,
    require_within_memory_limit,
)


def agreed_schema(population: Population, *, standardize: bool) -> Schema:
    """Return the schema that a run over these clients would agree on."""
    descriptions = [describe(population, index) for index in range(len(population.shares))]
    return agree(descriptions, standardize=standardize)


def agree(descriptions: Sequence[Description], *, standardize: bool, positive: str = "") -> Schema:
    """Merge the training clients' descriptions, or name those that do not fit."""
    require_same_form(descriptions)
    training = [d for d in descriptions if d.seen]
    if not training:
        raise InputError("every client is unseen, so none is left to train")
    span = widest(d.pixel_range for d in training)
    by_name = [{s.name.casefold(): _within(span, d, s) for s in d.summaries} for d in training]
    features = tuple(
        _feature(first.name, [own[first.name.casefold()] for own in by_name], standardize)
        for first in training[0].summaries
    )
    classes = merge_names([d.classes for d in descriptions])
    if len(classes) == 1:
        raise InputError(f"all clients together have only the class {listing(classes)}")
    targets = [d.target for d in training if d.target]
    schema = Schema(
        classes=classes,
        image_shape=training[0].image_shape,
        features=features,
        pixel_range=span,
        target=_feature("label", targets, standardize=True) if targets else None,
        positive=_positive(classes, training, positive),
    )
    if not schema.image_shape:
        (inputs,), source = schema.input_shape, "the table, with a column for each category,"
        require_at_most(inputs, MOST_INPUTS, "columns", source)
        require_within_memory_limit(8 * inputs * max(d.train_examples for d in training), source)
    return schema


def _within(span: Range | None, description: Description, summary: Summary) -> Summary:
    """Give a channel's moments as shares of the agreed range, as those of bytes already are."""
    if span is None or description.pixel_range is None:
        return summary
    low, width = span[0], span[1] - span[0]
    moments = {"mean": (summary.mean - low) / width, "variance": summary.variance / width**2}
    return summary.model_copy(update=moments)


def _positive(classes: tuple[str, ...], training: list[Description], named: str) -> int | None:
    """Of two classes it is the last, unless that dominates at clients that hold most rows."""
    if len(classes) != 2:
        if named:
            raise InputError(f"positive-class needs two classes, but there are {len(classes)}")
        return None
    if named:
        if (place := int(loose_positions([named], classes)[0])) < 0:
            raise InputError(f"positive-class={named} is no class; {suggestion(named, classes)}")
        return place
    last = loose_positions([d.dominant_class or "" for d in training], classes) == 1
    sizes = [d.train_examples for d in training]
    return int(2 * (last @ sizes) <= sum(sizes))


def require_same_form(descriptions: Sequence[Description]) -> None:
    """Name the clients whose images, columns or classes do not fit the majority's."""
    forms = [_form(description) for description in descriptions]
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
            if summary.count and not only_marks(summary.categories):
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
    categories = natural_order(name for s in summaries for name in s.categories or ())
    has_gaps = any(summary.missing or summary.categories for summary in summaries)
    summaries = [summary for summary in summaries if summary.categories is None]
    if categories and not (only_marks(categories) and any(s.count for s in summaries)):
        return Feature(name=name, categories=categories)
    count = sum(summary.count for summary in summaries)
    if not count or not standardize:
        return Feature(name=name, has_gaps=has_gaps)
    mean = sum(s.count * s.mean for s in summaries) / count
    spread = math.sqrt(
        sum(s.count * (s.variance + (s.mean - mean) ** 2) for s in summaries) / count
    )
    constant = spread <= 1e-12 * abs(mean)
    return Feature(name=name, mean=mean, scale=1.0 if constant else spread, has_gaps=has_gaps)


def _form(description: Description) -> str:
    labels = " whose labels are quantities (see task)" if description.target else ""
    return form_of(description.image_shape or ()) + labels
