"""A comparison: methods and seeds on one setting, each kept as a whole run folder."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedcond.errors import InputError, RunError
from fedcond.experiments.studies.folder import StudyFolder
from fedcond.experiments.studies.plan import Sweep, Trial, plan
from fedcond_app.config.base import read_table
from fedcond_app.config.check import check_settings, whole_settings
from fedcond_app.config.settings import Settings, as_stored, out_path
from fedcond_app.data.simulation import simulate
from fedcond_app.launch.launchers import Launcher
from fedcond_app.server.observers import Observer

USUAL_METHODS = ("local", "fedavg", "finetune", "oracle", "conditional", "conditional-sketch")
_SINCE_REVISION_2 = ("conditional-adaptive",)


class Comparison:
    def __init__(self, values: Mapping[str, Any], methods: Sequence[str], seeds: int) -> None:
        given = Settings.parse(values)
        if "method" in given.model_fields_set:
            raise InputError("a comparison takes --methods, not method")
        self.folder, self._resume = StudyFolder(out_path(given.out)), given.resume
        if given.resume and set(values) == {"out", "resume"} and not methods and seeds == 1:
            self._take_stored()
        else:
            self._plan(given, methods, seeds)

    def _take_stored(self) -> None:
        if not self.folder.index.exists():
            raise InputError(f"{self.folder.path} holds no comparison to go on with")
        self.folder.admit("comparison", resume=True)
        stored = self.folder.trials()
        self.trials = [t.model_copy(update={"settings": as_stored(t.settings)}) for t in stored]
        networks = [trial.settings for trial in self.trials if "trees" not in trial.settings]
        self.settings = Settings.parse(networks[0] if networks else {})
        self.optimizer = self.settings.server_optimizer

    def _plan(self, given: Settings, methods: Sequence[str], seeds: int) -> None:
        given = given.replacing(**self.folder.kept_settings()) if given.resume else given
        self.optimizer = "adam" if given.server_optimizer == "auto" else given.server_optimizer
        shared = given.replacing(
            out="", resume=False, method_args="", server_optimizer=self.optimizer
        )
        check_settings(shared.changed())
        usual = USUAL_METHODS + _SINCE_REVISION_2 if given.revision > 1 else USUAL_METHODS
        names = list(dict.fromkeys(methods or usual))
        arguments = read_table(given.method_args, "method-args")
        if not all(name in names and isinstance(own, dict) for name, own in arguments.items()):
            raise InputError("a comparison's method-args go by method, like {ditto = {lam = 2}}")
        entries: list[Any] = [
            {"label": name, "method": name, "method-args": arguments.get(name, "")}
            for name in names
        ]
        self.trials = plan(Sweep(methods=entries, seeds=seeds, settings=shared.changed()))
        self.folder.admit("comparison", resume=self._resume)
        self.settings, population = simulate(shared)
        if not methods and population.clusters == 1:  # the Oracle would be FedAvg again
            self.trials = [trial for trial in self.trials if trial.method != "oracle"]

    def run(
        self,
        launcher: Launcher,
        observer: Observer,
        on_trial: Callable[[int, Trial], None] = lambda *_: None,
    ) -> dict[str, list[dict[str, Any]]]:
        """Return each method's results. A trial that fails is recorded and stops no other."""
        folder = self.folder
        description = f"Server optimiser: {self.optimizer}, for every method with a server step."
        with folder.claimed("comparison", description, self.trials, resume=self._resume):
            for place, trial in enumerate(self.trials):
                on_trial(place, trial)
                if folder.result(trial)["status"] == "completed":
                    continue
                where = {"out": str(folder.folder_of(trial)), "resume": True}
                try:
                    launcher.run(whole_settings(trial.settings | where), observer)
                except (InputError, RunError) as error:
                    folder.record_failure(trial, str(error))
                    observer.warn(f"{trial.method}, seed {trial.seed}, failed: {error}")
        return folder.by_method(self.trials)
