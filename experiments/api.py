"""For notebooks: settings in, data frames out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fedcond.errors import InputError
from fedcond.experiments.engines import run_on
from fedcond.experiments.studies.comparison import Comparison
from fedcond.experiments.studies.measures import Study
from fedcond_app.config.base import kebab
from fedcond_app.config.check import check_settings
from fedcond_app.server.observers import Observer
from fedcond_app.storage.files import as_cell, read_json
from fedcond_app.storage.run_folder import out_path

if TYPE_CHECKING:
    from fedcond_app.serving.saved import ClientModel


class Result:
    """A finished run, read from its folder."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._result = read_json(self.folder / "result.json")
        if self._result["status"] != "completed":
            raise InputError(f"the run in {folder} is {self._result['status']}, not completed")
        self.config: dict[str, Any] = self._result["config"]
        self.summary: dict[str, Any] = self._result["summary"]
        self.model_sha256: str = self._result["model_sha256"]

    @property
    def clients(self) -> pd.DataFrame:
        """A row for each client, after the last round."""
        return pd.DataFrame(self._result["clients"])

    @property
    def metrics(self) -> pd.DataFrame:
        """A row for each evaluation and client."""
        frame = pd.read_csv(self.folder / "metrics.csv", converters={"client": str})
        names = {as_cell(entry["client"]): entry["client"] for entry in self._result["clients"]}
        return frame.assign(client=frame["client"].map(names))

    def model(
        self, client: str | int | None = None, *, reference: str | Path | None = None
    ) -> "ClientModel":
        """Return a client's model, or a new site's from its labelled `reference` data."""
        from fedcond_app.serving.saved import SavedRun

        if (client is None) == (reference is None):
            raise InputError("give either a client or a reference")
        saved = SavedRun(self.folder)
        return saved.client(str(client)) if reference is None else saved.new_site(reference)

    def __repr__(self) -> str:
        return f"<Result of {self.config['method']}: accuracy {self.summary['accuracy']:.3f}>"


def run(
    settings: Mapping[str, Any] | None = None,
    /,
    *,
    engine: str = "inprocess",
    workers: int | None = None,
    **more: Any,
) -> Result:
    """Train one method. Settings come as a mapping, as keywords with underscores, or both."""
    checked = check_settings(merged(settings, more))
    folder = out_path(checked.out)
    run_on(engine, checked.replacing(out=str(folder)), Observer(), workers)
    return Result(folder)


def compare(
    settings: Mapping[str, Any] | None = None,
    /,
    *,
    methods: Sequence[str] = (),
    seeds: int = 1,
    engine: str = "inprocess",
    workers: int | None = None,
    **more: Any,
) -> pd.DataFrame:
    """Train several methods fairly, and return a row for each method and seed."""
    comparison = Comparison(merged(settings, more), methods, seeds)
    comparison.run(engine, workers, Observer())
    return Study.read(comparison.folder.path).trials.drop(columns="case")


def merged(settings: Mapping[str, Any] | None, more: Mapping[str, Any]) -> dict[str, Any]:
    """A class or function may stand for its `module:name`."""
    values = {kebab(key): value for key, value in {**(settings or {}), **more}.items()}
    return {k: f"{v.__module__}:{v.__qualname__}" if callable(v) else v for k, v in values.items()}
