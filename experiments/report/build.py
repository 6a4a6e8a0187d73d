"""`fedcond report`: the page of a run, a comparison or a sweep."""

from pathlib import Path

import pandas as pd

from fedcond.errors import InputError, suggestion
from fedcond.experiments.report import figures
from fedcond.experiments.report.class_figures import add_class_figures
from fedcond.experiments.report.ensemble import write_ensemble_report
from fedcond.experiments.report.page import Page
from fedcond.experiments.report.tables import (
    for_a_paper,
    shown_clients,
    shown_differences,
    shown_summary,
    shown_tuning,
    without_empty,
)
from fedcond.experiments.studies.measures import TIE_MARGIN, Study
from fedcond_app.storage.files import read_json

_FIGURES = {
    "oracle-gaps": (figures.oracle_gaps, "Mean accuracy less the Oracle's on the same seed."),
    "curves": (figures.learning_curves, "Means over seeds, in bands from the worst to the best."),
    "clusters": (figures.against_clusters, "Against K, with standard deviations."),
    "sparsity": (figures.against_sparsity, "Against size, with standard deviations."),
    "spread": (figures.client_spread, "All training clients of all seeds: quartiles and range."),
    "bytes": (figures.against_bytes, "Against the bytes that training moved."),
}
_LEGENDS = {
    "accuracy": "Accuracy is in %. Self is a client's model on its own test data, Others on other "
    "clients'. A_AUC is the mean accuracy over five evenly spaced evaluations. Majority class is "
    "the accuracy of always naming the client's commonest class.",
    "auroc": "Where classes are unbalanced AUROC leads, and accuracy, in %, stands beside that of "
    "always naming the client's commonest class. A client whose tests hold one class has no AUROC, "
    "and is left out of that mean.",
    "mae": "MAE and RMSE are in the label's own units, and lower is better. Own mean is the error "
    "of always predicting the client's mean training label.",
}
_MOST_CLIENT_ROWS, _MOST_NOTES = 120, 20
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
    leads = study.leads
    page.text(
        "Figures are from the last round, as the mean over seeds ± their standard deviation.",
        *dict.fromkeys(_LEGENDS[lead.key] for lead in leads.values()),
    )
    page.files("trials", study.trials)
    _add_tables(page, "summary", study.summary, shown_summary(study.summary, leads))
    for name, prefix in (("paper", ""), ("paper-unseen", "unseen_")):
        if table := for_a_paper(study.summary, leads, prefix):
            page.latex_file(name, *table)
    if len(differences := study.differences(against, margin)):
        page.heading("Paired differences")
        page.text(
            f"Each method less {against}, seed by seed. A difference whose 95% interval holds zero "
            f"is a tie if that lies within ±{100 * margin:g} points (percent, for an error), "
            "and else inconclusive. "
            "One seed is no evidence. Intervals are not corrected for their number."
        )
        _add_tables(page, "differences", differences, shown_differences(differences, leads))
    if study.tuning:
        page.heading("Tuning")
        page.text(
            "Each candidate's leading measure over all clients, on validation data and on seeds "
            "that are not reported. A method that is not listed ran as it was given."
        )
        _add_tables(page, "tuning", tuning := pd.DataFrame(study.tuning), shown_tuning(tuning))
    page.heading("Figures")
    for name, (draw, caption) in _FIGURES.items():
        if figure := draw(study):
            page.figure(name, figure, caption)
    add_class_figures(page, study, against)
    _add_clients(page, study)
    if unfinished := [entry for entry in study.entries if entry[1]["status"] != "completed"]:
        page.heading("Trials without a result")
        rows = [(t.case, t.method, t.seed, r["status"], r.get("error", "")) for t, r in unfinished]
        page.table(pd.DataFrame(rows, columns=["case", "method", "seed", "status", "error"]))
    return page.write()


def _add_clients(page: Page, study: Study) -> None:
    page.heading("By client")
    if study.clients.groupby(["case", "method", "client"]).ngroups > _MOST_CLIENT_ROWS:
        page.text("Each client's figures are in tables/clients.csv.")
        page.files("clients", study.clients)
    else:
        _add_tables(page, "clients", study.clients, shown_clients(study.clients, study.leads))


def _add_tables(page: Page, name: str, numbers: pd.DataFrame, shown: pd.DataFrame) -> None:
    page.files(name, numbers, shown if shown["case"].any() else shown.drop(columns="case"))
    for case, rows in shown.groupby("case", sort=False):
        if case:
            page.heading(str(case), level=3)
        page.table(without_empty(rows.drop(columns="case")))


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
    if any(result["config"].get("method") == "pooled" for _, result in study.completed):
        caveats.append("Pooled training is not federated: its clients send their data.")
    if any(result.get("kind") == "ensemble" for _, result in study.completed):
        caveats.append("Trees have the same tests, and keep a part of the rest for validation.")
    read = dict.fromkeys(n for _, result in study.completed for n in result.get("data_notes", ()))
    return caveats + [f"Reading the data: {note}." for note in list(read)[:_MOST_NOTES]]
