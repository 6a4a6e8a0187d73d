"""The closing table of a run or a comparison."""

import io
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from rich import box, filesize
from rich.console import Console
from rich.table import Table
from rich.text import Text

_ACCURACIES = {"mean": "accuracy", "worst": "worst_accuracy", "unseen": "unseen_accuracy"}


def result_table(results: Mapping[str, Sequence[Mapping[str, Any]]], title: str = "") -> Table:
    """Show each method's results, with the standard deviation where there are several seeds."""
    table = Table(title=Text(title or "accuracy in %"), box=box.SIMPLE_HEAD, title_justify="left")
    table.add_column("method", overflow="fold")
    for name in (*_ACCURACIES, "bytes", "seconds"):
        table.add_column(name, justify="right", no_wrap=True)
    for method, runs in results.items():
        summaries = [run["summary"] for run in runs if run["status"] == "completed"]
        if not summaries:
            table.add_row(Text(method), runs[0]["status"])
            continue
        table.add_row(
            Text(method),
            *(_percent([summary[key] for summary in summaries]) for key in _ACCURACIES.values()),
            filesize.decimal(round(fmean(s["bytes_up"] + s["bytes_down"] for s in summaries))),
            f"{fmean(summary['seconds'] for summary in summaries):.1f}",
        )
    gaps = {method: sum(map(missing_clients, runs)) for method, runs in results.items()}
    lost = {m: sum(run["status"] != "completed" for run in runs) for m, runs in results.items()}
    lines = [
        f"{m}: {count} client(s) missing from its figures" for m, count in gaps.items() if count
    ]
    lines += [f"{m}: {n} of {len(results[m])} runs have no result" for m, n in lost.items() if n]
    table.caption, table.caption_justify = Text("\n".join(lines)) if lines else None, "left"
    return table


def missing_clients(result: Mapping[str, Any]) -> int:
    return sum(client["accuracy"] is None for client in result.get("clients", ()))


def as_text(table: Table) -> str:
    text = io.StringIO()
    Console(file=text, width=100, color_system=None).print(table)
    return text.getvalue().rstrip()


def _percent(values: list[float | None]) -> str:
    known = [100 * value for value in values if value is not None]
    if not known:
        return "-"
    return f"{fmean(known):.1f}" + (f" ±{stdev(known):.1f}" if len(known) > 1 else "")
