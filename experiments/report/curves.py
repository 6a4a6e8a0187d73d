"""Learning curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fedcond.experiments.report.style import add_legend, literal, looks, panels, save

Results = Mapping[str, Sequence[Mapping[str, Any]]]


def draw_curves(
    panel: Axes, results: Results, measure: str, look: Mapping[str, Mapping[str, Any]]
) -> None:
    """Draw each method's mean over seeds, in a band from the worst seed to the best."""
    for method, runs in results.items():
        by_round: dict[int, list[float]] = {}
        for point in (point for run in runs for point in run.get("curve", ())):
            if point[measure] is not None:
                by_round.setdefault(point["round"], []).append(100 * point[measure])
        if rounds := sorted(by_round):
            mean, low, high = np.array(
                [[f(by_round[r]) for r in rounds] for f in (np.mean, min, max)]
            )
            panel.plot(rounds, mean, label=literal(method), **look[method])
            panel.fill_between(rounds, low, high, color=look[method]["color"], alpha=0.12, lw=0)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.set(xlabel="round", ylabel="accuracy (%)")


def save_curves(results: Results, path: Path) -> None:
    measures = {"training clients": "accuracy"}
    summaries = (run.get("summary", {}) for runs in results.values() for run in runs)
    if any(summary.get("unseen_accuracy") is not None for summary in summaries):
        measures["unseen clients"] = "unseen_accuracy"
    figure, axes = panels(list(measures))
    for panel, measure in zip(axes, measures.values(), strict=True):
        draw_curves(panel, results, measure, looks(results))
    add_legend(figure)
    save(figure, path)
