"""A run from introductions to its result, on whichever engine carries the messages."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from fedcond.errors import RunError, one_line
from fedcond.strategies.core.weights import digest
from fedcond_app.config.settings import Settings
from fedcond_app.hosting.parcels import Briefing, Transport, allow_messages
from fedcond_app.learning.machine import one_thread_each
from fedcond_app.learning.recipe import Recipe
from fedcond_app.learning.schema import Description
from fedcond_app.server import results
from fedcond_app.server.loop import RoundLoop
from fedcond_app.server.observers import Observer, Several, TensorBoard
from fedcond_app.server.roster import settle
from fedcond_app.storage.card import Card, Entry
from fedcond_app.storage.checkpoints import Progress
from fedcond_app.storage.files import read_json, write_arrays, write_json
from fedcond_app.storage.run_folder import RunFolder

Meeting = Callable[[Briefing], list[Description]]


class Session(Observer):
    """Keeps `result.json` true at every moment: running, interrupted, failed or completed."""

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        token: str,
        observer: Observer,
        scenario_facts: Mapping[str, Any] | None = None,
    ) -> None:
        self._settings, self._folder, self._observer = settings, folder, observer
        shared = "" if settings.deployed else str(folder.path)
        self._briefing = Briefing(token=token, folder=shared)
        self._scenario_facts = dict(scenario_facts or {})
        self._earlier = read_json(folder.result) if folder.result.exists() else {}
        self._progress = Progress()
        self._roster: Sequence[Description] = ()

    def run(
        self,
        transport: Transport,
        meet: Meeting,
        device: str | None = None,
        seat: Callable[[Sequence[Description]], None] = lambda _: None,
    ) -> dict[str, Any]:
        """`meet` finds out who is there; `seat` is told the order that the run gives them."""
        # A deployed run that is complete may be resumed to serve sites that have joined since.
        if self._earlier.get("status") == "completed" and not self._settings.deployed:
            return self._earlier
        allow_messages()
        try:
            with one_thread_each():
                self._write_status("running")
                self._roster, schema = settle(meet(self._briefing), self._settings, self._folder)
                seat(self._roster)
                return self._conduct(transport, Recipe(self._settings, schema, device))
        except BaseException as error:
            with suppress(RunError):  # on a full disk, the first error is the one to report
                if isinstance(error, Exception):
                    self._write_status("failed", error=one_line(error))
                else:
                    self._write_status("interrupted")
            raise

    def advanced(self, progress: Progress) -> None:
        self._progress = progress
        self._write_status("running")
        if progress.scores and progress.scores[-1].round >= progress.round - 1:
            results.write_metrics(self._folder, self._roster, progress)

    def _conduct(self, transport: Transport, recipe: Recipe) -> dict[str, Any]:
        settings, folder = self._settings, self._folder
        recipe.draws_randomly  # noqa: B018 - tries the model, before any client has to
        if settings.embedding and recipe.statistic and not settings.deployed:
            from fedcond_app.learning.embedding import backbone

            backbone(settings)  # a missing one is bad input, not every client's failure
        observers = [self._observer, self]
        if settings.tensorboard:
            observers.append(
                TensorBoard(folder.path / "tensorboard", [c.seen for c in self._roster])
            )
        briefing = self._briefing.model_copy(update={"data_schema": recipe.schema})
        loop = RoundLoop(recipe, self._roster, transport, folder, briefing, Several(*observers))
        self._progress = loop.progress
        loop.run()
        return self._complete(recipe, loop)

    def _complete(self, recipe: Recipe, loop: RoundLoop) -> dict[str, Any]:
        folder, roster, progress = self._folder, self._roster, loop.progress
        final = results.final_scores(progress)
        if not any(roster[client].seen for client in final):
            raise RunError("no training client answered the last evaluation")
        optimizer = recipe.choice.server_optimizer
        config = self._settings.replacing(
            model=recipe.model_name,
            statistic=recipe.choice.statistic,
            server_optimizer=optimizer or self._settings.server_optimizer,
        ).as_config()
        write_arrays(folder.weights, loop.weights, durable=True)
        entries = {
            roster[index].name: Entry(index=index, model_sha256=score.model_sha256)
            for index, score in final.items()
        }
        Card(
            settings=config, data_schema=recipe.schema, scaling=progress.scaling, clients=entries
        ).write(folder)
        notes = []
        if optimizer is None:
            notes.append(f"{config['method']} has no server step, so it ignores server-optimizer")
        if config["method"] == "oracle" and len({client.cluster for client in roster}) == 1:
            notes.append("the scenario has no true clusters, so oracle is fedavg")
        if config["method"] == "pooled":
            notes.append("pooled is not federated: the clients' data goes to the server")
        result = {
            "status": "completed",
            "config": config,
            "versions": results.versions(),
            "model_sha256": digest(loop.weights),
            "server_optimizer": optimizer,
            "notes": notes,
            "summary": results.summarise(
                self._settings, roster, progress, loop.method.latest_peers()
            ),
            "scenario": self._scenario_facts,
            "curve": results.curve(roster, progress),
            "clients": results.client_entries(roster, progress),
            "failures": [failure.model_dump() for failure in progress.failures],
        }
        write_json(folder.result, result, durable=True)
        return read_json(folder.result)

    def _write_status(self, status: str, **details: str) -> None:
        if self._earlier.get("status") == "completed":
            return
        entries = {
            "status": status,
            **details,
            "round": self._progress.round,
            "config": self._settings.as_config(),
            "failures": [failure.model_dump() for failure in self._progress.failures],
        }
        write_json(self._folder.result, entries)
