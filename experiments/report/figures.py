"""A study's figures."""

import json
from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from fedcond.experiments.report.curves import draw_curves
from fedcond.experiments.report.style import add_legend, literal, looks, panels
from fedcond.experiments.studies.measures import Study

_MOST_PANELS = 24
_FOLLOWS_THE_AXIS = {"seed", "unseen-clients", "eval-every", "test-samples-per-client", "data-dir"}


def learning_curves(study: Study) -> Figure:
    cases, look = _cases(study), _looks(study)
    figure, axes = panels(cases)
    for panel, case in zip(axes, cases, strict=True):
        results: dict[str, list[dict[str, Any]]] = {}
        for trial, result in study.completed:
            if trial.case == case:
                results.setdefault(trial.method, []).append(result)
        draw_curves(panel, results, look)
    add_legend(figure)
    return figure


def against_clusters(study: Study) -> Figure | None:
    return _against(study, {"clusters"}, "true clusters, K", lambda r: r["config"]["clusters"])


def against_sparsity(study: Study) -> Figure | None:
    def size(result: Mapping[str, Any]) -> float:
        return round(fmean(c["train_examples"] for c in result["clients"] if c["seen"]))

    return _against(study, {"clients", "samples-per-client"}, "samples per client", size)


def _against(
    study: Study, varied: set[str], axis: str, place: Callable[[Mapping[str, Any]], float]
) -> Figure | None:
    """Draw a panel for each family of cases that differ in the varied settings alone."""
    families = _families(study, varied)
    if not families:
        return None
    figure, axes = panels(list(families))
    for panel, cases in zip(axes, families.values(), strict=True):
        places = {
            t.case: place(result)
            for t, result in study.completed
            if t.case in cases and result["curve"]
        }
        trials = study.trials[study.trials["case"].isin(cases)]
        lead = study.leads[cases[0]]
        for method, group in trials.groupby("method", sort=False):
            by_place = (lead.factor * group[lead.key]).groupby(group["case"].map(places))
            mean, deviation = by_place.mean(), by_place.std().fillna(0)
            panel.errorbar(
                mean.index, mean, deviation, label=literal(method), **_looks(study)[method]
            )
        ticks = sorted(set(places.values()))
        panel.set(xscale="log", xlabel=axis, ylabel=lead.axis)
        panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        panel.xaxis.set_minor_locator(NullLocator())
    add_legend(figure)
    return figure


def _families(study: Study, varied: set[str]) -> dict[str, list[str]]:
    shared: dict[str, dict[str, Any]] = {}  # what all methods of a case have in common
    networks = [entry for entry in study.completed if entry[1].get("kind") != "ensemble"]
    for trial, _ in networks:
        known = shared.setdefault(trial.case, trial.settings)
        shared[trial.case] = {k: v for k, v in known.items() if trial.settings.get(k) == v}
    families: dict[str, list[str]] = {}
    for case, settings in shared.items():
        rest = {
            k: v for k, v in settings.items() if k not in varied | _FOLLOWS_THE_AXIS | {"method"}
        }
        families.setdefault(json.dumps(rest, sort_keys=True), []).append(case)
    configs = {trial.case: result["config"] for trial, result in networks}
    kept = {
        key: cases
        for key, cases in families.items()
        if len({tuple(configs[case][name] for name in varied) for case in cases}) > 1
    }
    settings_of = [json.loads(key) for key in kept]
    differing = {
        k for own in settings_of for k in own if any(o.get(k) != own[k] for o in settings_of)
    }
    titled = {}
    for cases in list(kept.values())[:_MOST_PANELS]:
        config = configs[cases[0]]
        words = (f"{k}={config[k]}" for k in sorted(differing | {"shift"}))
        titled[", ".join(words)] = cases
    return titled


def oracle_gaps(study: Study) -> Figure | None:
    trials = study.trials[study.trials["method"] != "oracle"]
    measures = {"training clients": "oracle_gap", "unseen clients": "unseen_oracle_gap"}
    tables = {
        title: 100 * trials.pivot_table(measure, "method", "case", sort=False)
        for title, measure in measures.items()
        if trials[measure].notna().any()
    }
    if not tables:
        return None
    rows, columns = next(iter(tables.values())).shape
    size = (2.6 + len(tables) * (0.6 * columns + 1), 0.3 * rows + 2.0)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(1, len(tables), squeeze=False)[0]
    for panel, (title, table) in zip(axes, tables.items(), strict=True):
        table = table.reindex_like(next(iter(tables.values())))
        panel.imshow(table, cmap="RdBu", vmin=-15, vmax=15, aspect="auto")
        panel.set_title(f"{title}:\npoints above the Oracle", fontsize=10)
        panel.set_xticks(range(columns), map(literal, table.columns), rotation=35, ha="right")
        panel.set_yticks(range(rows), [literal(m) if panel is axes[0] else "" for m in table.index])
        for (row, column), gap in np.ndenumerate(table.to_numpy(dtype=float)):
            if not np.isnan(gap):
                colour = "white" if abs(gap) > 9 else "black"
                panel.text(
                    column, row, f"{gap:+z.1f}", ha="center", va="center", size=8, color=colour
                )
    return figure


def client_spread(study: Study) -> Figure:
    cases = _cases(study)
    clients = study.clients[study.clients["seen"]]
    methods = list(dict.fromkeys(clients["method"]))
    figure, axes = panels(cases, height=0.8 + 0.22 * len(methods))
    for place, (panel, case) in enumerate(zip(axes, cases, strict=True)):
        lead = study.leads[case]
        own = clients[clients["case"] == case].dropna(subset=lead.key)
        values = [lead.factor * own.loc[own["method"] == method, lead.key] for method in methods]
        panel.boxplot(values, orientation="horizontal", whis=(0, 100), widths=0.6)
        names = [literal(method) if place % 3 == 0 else "" for method in methods]
        panel.set_yticks(range(1, len(methods) + 1), names, fontsize=8)
        panel.invert_yaxis()
        panel.set_xlabel(f"client {lead.axis}")
    return figure


def against_bytes(study: Study) -> Figure:
    cases, look = _cases(study), _looks(study)
    figure, axes = panels(cases)
    means: pd.DataFrame = study.trials.groupby(["case", "method"], sort=False).mean()
    for panel, case in zip(axes, cases, strict=True):
        lead = study.leads[case]
        for method, row in means.loc[case].iterrows():
            style: dict[str, Any] = look[method] | {"linestyle": "none", "markersize": 7}
            panel.plot(
                row["bytes"] / 1e6, lead.factor * row[lead.key], label=literal(method), **style
            )
        megabytes = means.loc[case]["bytes"] / 1e6
        least = megabytes[megabytes > 0].min() if megabytes.any() else 1
        panel.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(least)), linscale=0.4)
        panel.set(xlabel="MB moved in training", ylabel=lead.axis)
        panel.set_xlim(-0.3 * least / 10, 2 * max(megabytes.max(), least))
    add_legend(figure)
    return figure


def _cases(study: Study) -> list[str]:
    return list(dict.fromkeys(study.trials["case"]))[:_MOST_PANELS]


def _looks(study: Study) -> dict[str, dict[str, Any]]:
    return looks(study.trials["method"])
