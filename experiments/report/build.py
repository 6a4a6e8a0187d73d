"""`fedcond report`: the page of a run, a comparison or a sweep."""

from pathlib import Path

import pandas as pd

from fedcond.errors import InputError, suggestion
from fedcond.experiments.report import figures
from fedcond.experiments.report.ensemble import write_ensemble_report
from fedcond.experiments.report.page import Page
from fedcond.experiments.report.tables import (
    for_a_paper,
    shown_differences,
    shown_summary,
    shown_tuning,
)
from fedcond.experiments.studies.measures import TIE_MARGIN, Study
from fedcond_app.storage.files import read_json

_FIGURES = {
    "oracle-gaps": (figures.oracle_gaps, "Mean accuracy less the Oracle's on the same seed."),
    "curves": (figures.learning_curves, "Means over seeds, in bands from the worst to the best."),
    "clusters": (figures.against_clusters, "Accuracy against K, with standard deviations."),
    "sparsity": (figures.against_sparsity, "Accuracy against size, with standard deviations."),
    "spread": (figures.client_spread, "All training clients of all seeds: quartiles and range."),
    "bytes": (figures.against_bytes, "Accuracy against the bytes that training moved."),
}
_PREFERRED_BASES = ("conditional-adaptive", "conditional-sketch", "conditional", "fedavg")


def write_report(
    folder: Path, out: Path | None = None, against: str | None = None, margin: float = TIE_MARGIN
) -> Path:
    result = read_json(file) if (file := folder / "result.json").exists() else {}
    if result.get("kind") == "ensemble":
        if result["status"] != "completed":
            raise InputError(f"the run in {folder} is {result['status']}, not completed")
        return write_ensemble_report(result, out or folder / "report")
    study = Study.read(folder)
    if not study.completed:
        raise InputError(f"no trial in {folder} has completed")
    methods = list(dict.fromkeys(study.trials["method"]))
    against = against or next((m for m in _PREFERRED_BASES if m in methods), methods[0])
    if against not in methods:
        raise InputError(f"--against: no method {against!r}; {suggestion(against, methods)}")
    page = Page(out or folder / "report", f"fedcond: {folder.absolute().name}")
    page.text(study.description, *_caveats(study))
    page.heading("Results")
    page.text(
        "Accuracy in %, after the last round, as the mean over seeds ± their standard deviation. "
        "Self is a client's model on its own test data, Others on other clients'. "
        "A_AUC is the mean over five evenly spaced evaluations."
    )
    page.files("trials", study.trials)
    _add_tables(page, "summary", study.summary, shown_summary(study.summary))
    for name, measure in (("paper", "accuracy"), ("paper-unseen", "unseen_accuracy")):
        if measure in set(study.summary["measure"]):
            page.latex_file(name, *for_a_paper(study.summary, measure))
    if len(differences := study.differences(against, margin)):
        page.heading("Paired differences")
        page.text(
            f"Each method less {against}, seed by seed. A difference whose 95% interval holds zero "
            f"is a tie if that lies within ±{100 * margin:g} points, and else inconclusive. "
            "One seed is no evidence. Intervals are not corrected for their number."
        )
        _add_tables(page, "differences", differences, shown_differences(differences))
    if study.tuning:
        page.heading("Tuning")
        page.text(
            "Each candidate's mean accuracy over all clients, on validation data and on seeds that "
            "are not reported. A method that is not listed ran as it was given."
        )
        _add_tables(page, "tuning", tuning := pd.DataFrame(study.tuning), shown_tuning(tuning))
    page.heading("Figures")
    for name, (draw, caption) in _FIGURES.items():
        if figure := draw(study):
            page.figure(name, figure, caption)
    if unfinished := [entry for entry in study.entries if entry[1]["status"] != "completed"]:
        page.heading("Trials without a result")
        rows = [(t.case, t.method, t.seed, r["status"], r.get("error", "")) for t, r in unfinished]
        page.table(pd.DataFrame(rows, columns=["case", "method", "seed", "status", "error"]))
    return page.write()


def _add_tables(page: Page, name: str, numbers: pd.DataFrame, shown: pd.DataFrame) -> None:
    page.files(name, numbers, shown if shown["case"].any() else shown.drop(columns="case"))
    for case, rows in shown.groupby("case", sort=False):
        if case:
            page.heading(str(case), level=3)
        page.table(rows.drop(columns="case"))


def _caveats(study: Study) -> list[str]:
    by_optimizer: dict[str | None, dict[str, None]] = {}
    for trial, result in study.completed:
        by_optimizer.setdefault(result["server_optimizer"], {})[trial.method] = None
    stepless = by_optimizer.pop(None, {})
    uses = [f"{name} for {', '.join(methods)}" for name, methods in by_optimizer.items()]
    caveats = [f"Server optimiser: {'; '.join(uses)}."] if uses else []
    if len(by_optimizer) > 1:
        caveats.append("The server optimisers differ, so differences are not the methods' alone.")
    if stepless:
        caveats.append(f"No server step: {', '.join(stepless)}.")
    if study.trials["seed"].nunique() == 1:
        caveats.append("There is one seed, which is no evidence of any difference.")
    if missing := len(study.entries) - len(study.completed):
        caveats.append(f"{missing} of {len(study.entries)} trials have no result; see the end.")
    if absent := int(study.trials["missing_clients"].sum()):
        caveats.append(f"{absent} client(s) failed their last evaluation, and no figure has them.")
    if failures := int(study.trials["failures"].sum()):
        caveats.append(f"{failures} replies were left out; each result lists its `failures`.")
    if any(result["config"]["method"] == "pooled" for _, result in study.completed):
        caveats.append("Pooled training is not federated: its clients send their data.")
    return caveats
