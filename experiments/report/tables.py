"""A study's numbers, formatted for people."""

import math
from collections.abc import Callable
from typing import Any

import pandas as pd
from rich import filesize


def _percent(row: Any) -> str:
    return f"{100 * row.mean_:.1f}"


def _with_deviation(row: Any) -> str:
    return _percent(row) + ("" if math.isnan(row.sd) else f" ± {100 * row.sd:.1f}")


def _interval(row: Any, sign: str = "") -> str:
    """An accuracy's interval is cut to what can be, and so is a difference's (`sign="+"`)."""
    if math.isnan(row.low):
        return "-"
    low, high = max(row.low, -1 if sign else 0), min(row.high, 1)
    return f"{100 * low:{sign}z.1f} to {100 * high:{sign}z.1f}"


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "seeds": ("accuracy", lambda row: str(row.seeds)),
    "mean (Self, A_last)": ("accuracy", _with_deviation),
    "95% interval": ("accuracy", _interval),
    "unseen": ("unseen_accuracy", _with_deviation),
    "unlabelled": ("unlabelled_accuracy", _with_deviation),
    "missing clients": ("missing_clients", lambda row: f"{row.mean_ * row.seeds:.0f}"),
    "gap to Oracle": ("oracle_gap", lambda row: f"{100 * row.mean_:+z.1f}"),
    "weighted": ("weighted_accuracy", _percent),
    "worst": ("worst_accuracy", _percent),
    "10th pct.": ("p10_accuracy", _percent),
    "Others": ("others_accuracy", _percent),
    "A_AUC": ("auc_accuracy", _percent),
    "Rand index": ("adjusted_rand_index", lambda row: f"{row.mean_:.2f}"),
    "steps if unseen": ("unseen_steps", lambda row: f"{row.mean_:.0f}"),
    "bytes": ("bytes", lambda row: filesize.decimal(round(row.mean_))),
    "seconds": ("seconds", lambda row: f"{row.mean_:.1f}"),
}
_MEASURE_NAMES = {"accuracy": "mean", "unseen_accuracy": "unseen", "worst_accuracy": "worst"}


def shown_summary(summary: pd.DataFrame) -> pd.DataFrame:
    rows = []
    renamed = summary.rename(columns={"mean": "mean_"})
    for (case, method), group in renamed.groupby(["case", "method"], sort=False):
        by_measure = {row.measure: row for row in group.itertuples()}
        cells = {
            title: show(by_measure[measure]) if measure in by_measure else "-"
            for title, (measure, show) in _COLUMNS.items()
        }
        rows.append({"case": case, "method": method, **cells})
    shown = pd.DataFrame(rows)
    return shown.loc[:, (shown != "-").any()]


def shown_differences(differences: pd.DataFrame) -> pd.DataFrame:
    rows: dict[tuple[str, str], dict[str, str]] = {}
    for row in differences.rename(columns={"mean": "mean_"}).itertuples():
        name = _MEASURE_NAMES[row.measure]
        cells = rows.setdefault((row.case, row.method), {"case": row.case, "method": row.method})
        cells[f"{name}: difference"] = f"{100 * row.mean_:+z.1f}"
        if row.measure == "accuracy":
            cells["95% interval"] = _interval(row, "+")
        elif row.measure == "unseen_accuracy":
            cells["unseen: 95% interval"] = _interval(row, "+")
        cells[f"{name}: wins-losses"] = f"{row.wins}-{row.losses}"
        cells[f"{name}: verdict"] = row.verdict
        if absent := getattr(row, "missing_clients", 0):
            cells["missing clients"] = str(absent)
    return pd.DataFrame(rows.values()).fillna("-")


def shown_tuning(tuning: pd.DataFrame) -> pd.DataFrame:
    scores = tuning["validation_accuracy"].map(
        lambda v: "failed" if pd.isna(v) else f"{100 * v:.1f}"
    )
    marks = tuning["chosen"].map({True: "chosen", False: ""})
    return tuning[["case", "method", "settings"]].assign(validation=scores, choice=marks)


def for_a_paper(summary: pd.DataFrame, measure: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a row for each method and a column for each case, and which cells are the best."""
    rows = summary[summary["measure"] == measure].rename(columns={"mean": "mean_"})
    rows = rows.assign(case=rows["case"].replace("", "accuracy"))
    rows["cell"] = [_with_deviation(row) for row in rows.itertuples()]
    rows["shown"] = [float(_percent(row)) for row in rows.itertuples()]
    rows["best"] = rows["shown"] == rows.groupby("case")["shown"].transform("max")
    order = {"index": rows["method"].unique(), "columns": rows["case"].unique()}
    cells, best = (
        rows.pivot(index="method", columns="case", values=name).reindex(**order)
        for name in ("cell", "best")
    )
    cells, best = cells.fillna("-"), best.eq(True)
    cells.insert(0, "method", cells.index, allow_duplicates=True)
    best.insert(0, "method", False, allow_duplicates=True)
    return cells, best
