"""Dates and times as people write them, as seconds that keep their order."""

import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from fedcond.errors import InputError
from fedcond.partitions.dataset import Array


def to_seconds(texts: list[str], where: str) -> Array:
    if not np.isnan(plain := _read(texts, "ISO8601")).any():
        return plain
    with warnings.catch_warnings(action="ignore"):  # that the other order fits too
        forms = [guess_datetime_format(texts[0], dayfirst=first) for first in (True, False)]
    readings = [_read(texts, form) for form in forms if form and not form.startswith("%Y-%d")]
    whole = [seconds for seconds in readings if not np.isnan(seconds).any()]
    if not whole:
        odd = texts[np.isnan(min([*readings, plain], key=lambda s: np.isnan(s).sum())).argmax()]
        raise InputError(f"{where} holds {odd!r}: give numbers, or dates like 2024-12-31")
    if (whole[0].argsort(kind="stable") != whole[-1].argsort(kind="stable")).any():
        raise InputError(
            f"{where} has dates such as {texts[0]!r}, whose order depends on whether the day or "
            "the month comes first: write them like 2024-12-31"
        )
    return whole[0]


def _read(texts: list[str], form: str) -> Array:
    times = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
    return np.asarray((times - pd.Timestamp(0, tz="UTC")).total_seconds())
