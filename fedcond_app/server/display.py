"""How a measure is named and written for people."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Measure:
    key: str
    title: str
    form: str = ".3f"
    factor: float = 1.0
    is_error: bool = False  # lower is better, and it has the label's units

    @property
    def axis(self) -> str:
        return f"{self.title} (%)" if self.factor == 100 else self.title

    def show(self, value: float, sign: str = "") -> str:
        if self.is_error and abs(value) >= 1000:
            return f"{value:{sign}z,.0f}"
        return f"{self.factor * value:{sign}z{self.form}}".removesuffix(".")

    def with_deviation(self, mean: float, deviation: float | None, gap: str = " ") -> str:
        """The deviation gets as many decimals as the mean."""
        if deviation is None:
            return self.show(mean)
        shown = self.show(mean)
        form = ".2g" if "e" in shown else f",.{len(shown.partition('.')[2])}f"
        return f"{shown} ±{gap}{self.factor * deviation:{form}}"


MEASURES = {
    measure.key: measure
    for measure in (
        Measure("accuracy", "accuracy", ".1f", 100),
        Measure("majority_accuracy", "majority class", ".1f", 100),
        Measure("balanced_accuracy", "balanced accuracy", ".1f", 100),
        Measure("auroc", "AUROC"),
        Measure("auprc", "AUPRC"),
        Measure("macro_f1", "macro F1"),
        Measure("brier", "Brier", ".4f"),
        Measure("mae", "MAE", "#.3g", is_error=True),
        Measure("own_mean_mae", "MAE of own mean", "#.3g", is_error=True),
        Measure("rmse", "RMSE", "#.3g", is_error=True),
        Measure("r2", "R²", ".2f"),
    )
}


def lead_of(results: Iterable[Mapping[str, Any]]) -> Measure:
    """Return the measure that runs on the same data lead with. Format 1 named none."""
    leads = {result.get("lead") for result in results}
    return MEASURES[next((key for key in ("mae", "auroc") if key in leads), "accuracy")]


def bytes_moved(summary: Mapping[str, Any]) -> int:
    return int(
        summary["bytes"] if "bytes" in summary else summary["bytes_up"] + summary["bytes_down"]
    )


def missing_clients(result: Mapping[str, Any]) -> int:
    return sum("steps" not in client for client in result.get("clients", ()))
