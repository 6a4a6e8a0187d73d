"""The closing table of a run or a comparison."""

import io
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedcond_app.server.display import MEASURES, Measure, bytes_moved, lead_of, missing_clients

_HEADINGS = {"accuracy": "accuracy in %", "auroc": "AUROC, and accuracies in %", "mae": "MAE"}
_BESIDE = {
    "accuracy": {},
    "auroc": {
        "AUPRC": "auprc",
        "balanced": "balanced_accuracy",
        "accuracy": "accuracy",
        "majority": "majority_accuracy",
    },
    "mae": {"own mean": "own_mean_mae", "RMSE": "rmse"},
}


def result_table(results: Mapping[str, Sequence[Mapping[str, Any]]], title: str = "") -> Table:
    """Show each method's results, with the standard deviation where there are several seeds."""
    lead = lead_of(run for runs in results.values() for run in runs)
    done = {
        m: [r["summary"] for r in runs if r["status"] == "completed"] for m, runs in results.items()
    }
    parts = {"mean": "", "worst": "worst_", "unseen": "unseen_"}
    columns = {name: (prefix + lead.key, lead) for name, prefix in parts.items()}
    columns |= {name: (key, MEASURES[key]) for name, key in _BESIDE[lead.key].items()}
    costs = ("bytes", "seconds") if lead.key == "accuracy" else ()  # the others need the room
    if not costs and all(s.get(columns["unseen"][0]) is None for own in done.values() for s in own):
        del columns["unseen"]
    heading = Text(": ".join(filter(None, [title, _HEADINGS[lead.key]])))
    table = Table(
        title=heading, box=box.SIMPLE_HEAD, title_justify="left", collapse_padding=not costs
    )
    table.add_column("method", overflow="fold")
    for name in (*columns, *costs):
        table.add_column(name, justify="right", no_wrap=True)
    for method, summaries in done.items():
        if not summaries:
            table.add_row(Text(method), results[method][0]["status"])
            continue
        cells = [
            _cell(measure, [summary.get(key) for summary in summaries], measure is lead)
            for key, measure in columns.values()
        ]
        if costs:
            cells.append(filesize.decimal(round(fmean(map(bytes_moved, summaries)))))
            cells.append(f"{fmean(summary['seconds'] for summary in summaries):.1f}")
        table.add_row(Text(method), *cells)
    gaps = {method: sum(map(missing_clients, runs)) for method, runs in results.items()}
    lost = {m: sum(run["status"] != "completed" for run in runs) for m, runs in results.items()}
    lines = [
        f"{m}: {count} client(s) missing from its figures" for m, count in gaps.items() if count
    ]
    lines += [f"{m}: {n} of {len(results[m])} runs have no result" for m, n in lost.items() if n]
    table.caption, table.caption_justify = Text("\n".join(lines)) if lines else None, "left"
    return table


def as_text(table: Table) -> str:
    text = io.StringIO()
    Console(file=text, width=100, color_system=None).print(table)
    return text.getvalue().rstrip()


def _cell(measure: Measure, values: list[float | None], with_spread: bool) -> str:
    if not (known := [value for value in values if value is not None]):
        return "-"
    spread = stdev(known) if with_spread and len(known) > 1 else None
    return measure.with_deviation(fmean(known), spread, gap="")
